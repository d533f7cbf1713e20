"""Find subgraphs by pattern, explain near misses, and rewrite what was found."""

from onnxlab.patterns.matches import Match, Matches
from onnxlab.patterns.pattern import Pattern
from onnxlab.patterns.rewriter import Rewrite, rewrite

__all__ = ["Match", "Matches", "Pattern", "Rewrite", "rewrite"]

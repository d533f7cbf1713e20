"""Whether two models compute the same, and if not, which node is at fault."""

from onnxlab.comparing.comparison import compare, prepare
from onnxlab.comparing.optimizers import bisect_optimizers
from onnxlab.comparing.result import Comparison
from onnxlab.verdict.pair import is_reference

__all__ = ["Comparison", "bisect_optimizers", "compare", "is_reference", "prepare"]

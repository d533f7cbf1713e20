"""`diff`: what changed between two models, as tables, pictures and a report."""

from onnxlab.diffing.details import node_details
from onnxlab.diffing.pictures import around
from onnxlab.diffing.report import headline
from onnxlab.diffing.result import Diff, diff

__all__ = ["Diff", "around", "diff", "headline", "node_details"]

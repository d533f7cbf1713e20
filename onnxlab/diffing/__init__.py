"""`diff`: what changed between two models, as tables, pictures and a report."""

from onnxlab.diffing.details import node_details
from onnxlab.diffing.pictures import around
from onnxlab.diffing.result import Diff, diff

__all__ = ["Diff", "around", "diff", "node_details"]

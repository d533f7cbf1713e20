"""The structural diff: pair the nodes of two models, and explain what differs as regions."""

from onnxlab.structure.alignment import Alignment, align
from onnxlab.structure.details import node_details
from onnxlab.structure.pictures import around
from onnxlab.structure.report import headline
from onnxlab.structure.result import Diff, diff

__all__ = ["Alignment", "Diff", "align", "around", "diff", "headline", "node_details"]

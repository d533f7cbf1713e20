"""The verdict's last imports from here. New code asks `graph.analysis`."""

from onnxlab.graph.analysis.flow import callee
from onnxlab.graph.analysis.uses import constant, number, producer

__all__ = ["MEASURING", "PASSING", "callee", "constant", "number", "producer"]

MEASURING = {"Shape", "Size"}
PASSING = {
    "ReduceMax",
    "Transpose",
    "Compress",
    "GatherND",
    "Gather",
    "Imputer",
    "Concat",
    "Flatten",
    "Slice",
    "Tile",
    "ArrayFeatureExtractor",
    "Cast",
    "Unsqueeze",
    "Reshape",
    "Abs",
    "Squeeze",
    "Pad",
    "ReduceMin",
    "GatherElements",
    "Split",
    "OptionalGetElement",
    "Where",
    "Identity",
    "CastLike",
    "Expand",
}

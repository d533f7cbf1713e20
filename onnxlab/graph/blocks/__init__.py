"""Blocks: the modules that a model's nodes came from, as paths such as `encoder/layer.3/attention`.

The empty path is the whole model.
"""

from onnxlab.graph.blocks.assign import Blocks, assign, inherit, stated
from onnxlab.graph.blocks.hints import from_exporter
from onnxlab.graph.blocks.paths import common, layer_of, lineage
from onnxlab.graph.blocks.phrase import phrase

__all__ = [
    "Blocks",
    "assign",
    "common",
    "from_exporter",
    "inherit",
    "layer_of",
    "lineage",
    "phrase",
    "stated",
]

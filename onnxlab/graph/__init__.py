"""Load, index, edit and save models.

`Graph` is the public, editable face. The engines work on the immutable `Model` under it.
"""

from onnxlab.graph.graph import Graph, ModelLike, as_model
from onnxlab.graph.model import Model
from onnxlab.graph.scope import Node, Scope

__all__ = ["Graph", "Model", "ModelLike", "Node", "Scope", "as_model"]

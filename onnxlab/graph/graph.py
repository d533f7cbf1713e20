"""`Graph`: a model to look into, edit and save."""

import os
from copy import deepcopy
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto

from onnxlab.graph.load import load
from onnxlab.graph.model import Model

# A path, bytes, a ModelProto, a Graph, an onnx_ir.Model, or an object with `.model_proto`.
ModelLike = str | os.PathLike[str] | bytes | ModelProto | Any


def as_model(source: ModelLike) -> Model:
    """The model as it is now. Later edits to a `Graph` do not reach it."""
    if isinstance(source, Graph):
        return source._model
    return source if isinstance(source, Model) else load(source)


class Graph:
    """An indexed, editable model. Large weights stay on disk, and the argument is never changed."""

    def __init__(self, model: ModelLike | GraphProto | FunctionProto) -> None:
        self._model: Model = as_model(model)

    def to_onnx(self) -> ModelProto | GraphProto | FunctionProto:
        """A new protobuf of the type that was given, with all weights in it."""
        proto, shell = self._model.to_proto(), self._model.origin.shell
        if not isinstance(shell, FunctionProto):
            return proto if shell is None else proto.graph
        function = deepcopy(shell)
        for field, source in (("node", proto.graph), ("value_info", proto.graph), ("opset_import", proto)):
            function.ClearField(field)
            getattr(function, field).extend(getattr(source, field))
        return function

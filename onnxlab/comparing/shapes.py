"""The shapes that a model's tensors had in a run. Inference loses most of them at the first Reshape."""

from collections.abc import Mapping
from typing import Any

from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.editing.tapping import shape_of, tap
from onnxlab.graph.ops import types
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.pool import borrow


def measured_shapes(
    model: Model, feed: Mapping[str, Any], runtime: Runtime, timeout: float | None
) -> dict[str, tuple[int, ...]]:
    """For the main graph's tensors whose shapes are not known without a run. Empty if the run fails."""
    names = [name for name in model.main.producers if _lacks_shape(model, name)]
    if not names:
        return {}
    proto = tap(model, names, probe=shape_of)
    try:
        with borrow(timeout) as worker, ModelRunner(worker, proto, runtime, lean=True) as runner:
            found = runner.run(feed)
    except RunError:
        return {}
    return {name: tuple(shape.tolist()) for name, shape in zip(names, found.values(), strict=True)}


def _lacks_shape(model: Model, name: str) -> bool:
    type_ = model.type_of(name)
    if type_ is not None and type_.WhichOneof("value") not in (None, "tensor_type"):
        return False  # a sequence or a map has none
    shape = types.shape(type_)
    return shape is None or not all(isinstance(size, int) for size in shape)

"""Compute one node on constant inputs as ONNX Runtime would, in bounded time and memory."""

import math
import pkgutil
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from onnx import GraphProto, ModelProto, TypeProto, helper, numpy_helper

from onnxlab.errors import ModelError, RunError
from onnxlab.graph.model import Model
from onnxlab.graph.ops import checks, schemas, simple, types
from onnxlab.graph.scope import Node

MOST_ELEMENTS = 1 << 28  # in one tensor
MOST_BYTES = 1 << 30  # of one tensor, and of what the runtime needs beyond a node's inputs and outputs
MOST_SECONDS = 10.0

_SIZING = 4096  # elements; a larger input decides no size
# Running models is the job of a higher layer, which plugs in here by name.
_ENGINE = "onnxlab.runners.constants:evaluate"


class Engine(Protocol):
    """Runs a small model once, apart from this process. Raises `RunError` if it fails or exceeds a limit."""

    def __call__(
        self, model: Model, feed: dict[str, Any], seconds: float, most_bytes: int
    ) -> dict[str, Any]: ...


class TooLarge(ModelError):
    """A constant is within the limits, but larger than a smaller budget allows."""


@dataclass
class Budget:
    """What computing one constant may cost. The sizes are those of any one tensor on the way to it."""

    elements: int = MOST_ELEMENTS
    bytes: int = MOST_BYTES
    _spent: float = field(default=0.0, init=False)

    def check_size(self, name: str, elements: int, size: int) -> None:
        kind = ModelError if elements > MOST_ELEMENTS or size > MOST_BYTES else TooLarge
        if elements > self.elements:
            raise _refusal(
                name, f"it has {elements:,} elements, and at most {self.elements:,} are computed", kind
            )
        if size > self.bytes:
            raise _refusal(name, f"it takes {size:,} bytes, and at most {self.bytes:,} are computed", kind)

    def check_held(self, name: str, values: Iterable[Any]) -> None:
        """The tensors that wait for their consumers may take as much as two of the largest."""
        if sum(map(size_of, values)) > 2 * self.bytes:
            raise _refusal(name, f"it needs more than {2 * self.bytes:,} bytes at once")

    def spend(self, name: str, seconds: float) -> None:
        self._spent += seconds
        if self._spent > MOST_SECONDS:
            raise _refusal(name, f"it took longer than {MOST_SECONDS:g} s")


def compute(model: Model, node: Node, inputs: dict[str, Any], budget: Budget) -> dict[str, Any]:
    """A node's results by name, from the values that it needs. Raises `ModelError` if it cannot."""
    if node.label == "CastLike" and (like := node.input(1)) not in inputs:
        element_type = types.element_type(model.type_of(like, node.scope))
        inputs = inputs | {like: np.empty(0, helper.tensor_dtype_to_np_dtype(element_type))}
    inferred = _infer(node, inputs)
    shapes = {name: _fixed_shape(type_) for name, type_ in inferred.items()}
    expected = 0
    for name, shape in shapes.items():
        if shape is not None:
            dtype = helper.tensor_dtype_to_np_dtype(types.element_type(inferred[name]))
            budget.check_size(name, math.prod(shape), size := math.prod(shape) * dtype.itemsize)
            expected += size
    if (shape := shapes.get(node.id)) is not None:
        started = time.thread_time()
        if (result := simple.compute(node, shape, [inputs.get(name) for name in node.inputs])) is not None:
            budget.spend(node.id, time.thread_time() - started)
            return {node.id: result}
    # The runtime holds its own copy of what goes in and out.
    room = MOST_BYTES + 2 * (expected + sum(map(size_of, inputs.values())))
    engine: Engine = pkgutil.resolve_name(_ENGINE)
    started = time.monotonic()
    try:
        results = engine(_alone(model, node, inputs), inputs, MOST_SECONDS, room)
    except RunError as error:
        raise _refusal(node.id, f"{node.label} failed: {str(error).rstrip('.')}") from error
    budget.spend(node.id, time.monotonic() - started)
    for name, result in results.items():
        budget.check_size(name, np.size(result) if isinstance(result, np.ndarray) else 0, size_of(result))
    return results


def size_of(value: Any) -> int:
    """The bytes of an array, or of a sequence of them."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.nbytes + sum(map(len, value.flat))  # The array only points to its strings.
    return sum(map(size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def _infer(node: Node, inputs: dict[str, Any]) -> dict[str, TypeProto]:
    """The types of a node's results, as far as they can be told without running it."""
    schema = schemas.schema(node.domain, node.op, node.version)
    if schema is None or node.bodies:
        return {}
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    small = {name: array for name, array in arrays.items() if array.size <= _SIZING and array.dtype != object}
    data = {name: numpy_helper.from_array(array, name) for name, array in small.items()}
    known = {name: value_type(value) for name, value in inputs.items()}
    try:
        return checks.infer_node(schema, node.proto, known, data, node.scope.opsets)
    except checks.REFUSALS:
        return {}


def _fixed_shape(type_: TypeProto) -> tuple[int, ...] | None:
    shape = types.shape(type_)
    if shape is None or not types.element_type(type_):
        return None
    sizes = tuple(size for size in shape if isinstance(size, int))
    return sizes if len(sizes) == len(shape) else None


def value_type(value: Any) -> TypeProto:
    """The type of an array, or of a sequence of them."""
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
    dtype = value[0].dtype if value else np.dtype(np.float32)
    return helper.make_sequence_type_proto(
        helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)
    )


def _alone(model: Model, node: Node, inputs: dict[str, Any]) -> Model:
    """A model of this one node."""
    graph = GraphProto(name="constant", node=[node.proto])
    graph.node[0].domain = node.domain
    graph.input.extend(helper.make_value_info(name, value_type(value)) for name, value in inputs.items())
    for name in filter(None, node.outputs):
        graph.output.add(name=name)
        if (type_ := model.type_of(name, node.scope)) is not None and types.element_type(type_):
            graph.output[-1].type.tensor_type.elem_type = types.element_type(type_)
    proto = ModelProto(
        ir_version=min(max(model.proto.ir_version, 4), schemas.DEFAULT_IR_VERSION), graph=graph
    )
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in node.scope.opsets.items())
    if node.bodies or not schemas.schema(node.domain, node.op, node.version):
        proto.functions.extend(model.proto.functions)
    return model.derive(proto)


def _refusal(name: str, why: str, kind: type[ModelError] = ModelError) -> ModelError:
    return kind(f"Cannot compute the constant {name!r}: {why}. Extract that part of the model and run it.")

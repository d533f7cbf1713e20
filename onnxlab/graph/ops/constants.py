"""Tensors that are the same in every run: stored ones, and those computed only from stored ones."""

import math
import warnings
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from onnxlab.errors import ModelError
from onnxlab.graph.editing.upgrade import upgrade
from onnxlab.graph.model import Model
from onnxlab.graph.ops import checks, schemas, types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

LIMIT = 1 << 28  # elements in any tensor on the way to a computed value
SMALL = 4096  # elements; the same for `small_value`
_SHORT = 32  # nodes that `small_value` will run
# The reference implementation lacks the early versions of these, or gives them their later meaning.
_REDEFINED = {"BatchNormalization", "DequantizeLinear", "Hardmax", "LogSoftmax", "Softmax"}

_computed: WeakKeyDictionary[Scope, set[str]] = WeakKeyDictionary()
_small: WeakKeyDictionary[Scope, dict[str, np.ndarray | None]] = WeakKeyDictionary()


def is_constant(model: Model, name: str, scope: Scope) -> bool:
    if model.constant(name, scope) is not None:
        return True
    home = scope.home(name)
    if home is None or name not in home.producers:
        return False
    if home not in _computed:
        found: set[str] = set()
        for node in home.order:
            reads = (n in found if n in home.producers else is_constant(model, n, home) for n in node.reads)
            if all(reads) and _repeatable(model, node):
                found.update(node.outputs)
        _computed[home] = found
    return name in _computed[home]


def _repeatable(model: Model, node: Node) -> bool:
    """Whether the same inputs give the same outputs. An unknown operator may be random."""
    pending, seen = [node], set[Scope]()
    while pending:
        node = pending.pop()
        function = model.functions.get((node.domain, node.op, node.proto.overload))
        if not function and (
            node.op in schemas.RANDOM or not schemas.schema(node.domain, node.op, node.version)
        ):
            return False
        if not seen and any(attribute.ref_attr_name for attribute in node.proto.attribute):
            return False
        for body in {*node.bodies.values(), *filter(None, [function])} - seen:
            seen.add(body)
            pending += body.nodes
    return True


def value(model: Model, name: str, scope: Scope, limit: int = LIMIT) -> Any:
    """A constant's value, computed with onnx's reference implementation if it is not stored."""
    if (weight := model.constant(name, scope)) is not None:
        return weights.to_array(weight)
    if not is_constant(model, name, scope):
        raise ModelError(f"{name!r} is not constant: it depends on an input or on chance. Run the model.")
    values: dict[str, Any] = {}
    for node in _recipe(model, name, scope):
        for read in node.reads:
            if (weight := model.constant(read, node.scope)) is not None:
                _check_size(read, math.prod(weight.dims), limit)
                values[read] = weights.to_array(weight)
        values |= _run(model, node, {read: values[read] for read in node.reads}, limit)
    return values[name]


def small_value(model: Model, name: str, scope: Scope) -> np.ndarray | None:
    """A constant's value if it is small and quick to get. The array is shared: do not change it."""
    known = _small.setdefault(scope, {})
    if name not in known:
        known[name] = _try_small(model, name, scope)
    return known[name]


def _try_small(model: Model, name: str, scope: Scope) -> np.ndarray | None:
    if (weight := model.constant(name, scope)) is not None:
        return None if math.prod(weight.dims) > SMALL or weights.unread(weight) else weights.to_array(weight)
    if not is_constant(model, name, scope):
        return None
    recipe = list(_recipe(model, name, scope))
    plain = (schemas.schema(node.domain, node.op, node.version) and not node.bodies for node in recipe)
    if len(recipe) > _SHORT or not all(plain):  # a body or a function may run for ever
        return None
    try:
        found = value(model, name, scope, SMALL)
    except ModelError:
        return None
    return found if isinstance(found, np.ndarray) else None


def _recipe(model: Model, name: str, scope: Scope) -> Iterator[Node]:
    """The nodes that compute a constant, producers first."""

    def producer(name: str, scope: Scope) -> Node | None:
        home = scope.home(name)
        return home.producers.get(name) if home and model.constant(name, home) is None else None

    pending, seen = [(producer(name, scope), False)], set()
    while pending:
        node, ready = pending.pop()
        if node and ready:
            yield node
        elif node and node not in seen:
            seen.add(node)
            pending += [(node, True), *((producer(read, node.scope), False) for read in node.reads)]


def _run(model: Model, node: Node, feeds: dict[str, Any], limit: int) -> dict[str, Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import

    outputs = list(filter(None, node.outputs))
    alone = _alone(model, node, feeds)
    inferred = checks.infer_types(alone.copy_proto()).graph
    for info in inferred.value_info:
        sizes = types.shape(info.type) or ()
        _check_size(info.name, math.prod(size for size in sizes if isinstance(size, int)), limit)
    if node.label in _REDEFINED and (node.version or 0) < schemas.DEFAULT_OPSET:
        alone = upgrade(alone, schemas.DEFAULT_OPSET)
    try:
        with warnings.catch_warnings(action="ignore"):
            results: Any = ReferenceEvaluator(alone.to_proto()).run(outputs, feeds)
    except Exception as error:  # the reference operators raise whatever NumPy does
        raise ModelError(f"Cannot compute the constant {node.id!r} ({node.label}): {error}") from error
    arrays = (np.asarray(result) if isinstance(result, np.generic) else result for result in results)
    return dict(zip(outputs, arrays, strict=True))


def _alone(model: Model, node: Node, feeds: dict[str, Any]) -> Model:
    """A model of this one node. Small inputs are stored in it, since they may decide its output's size."""
    graph = GraphProto(name="constant", node=[node.proto])
    graph.node[0].domain = node.domain
    for name, array in feeds.items():
        if not isinstance(array, np.ndarray):
            graph.input.append(helper.make_tensor_sequence_value_info(name, 0, None))
        elif array.size <= SMALL and array.dtype != object:
            graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element_type, array.shape))
    proto = ModelProto(ir_version=max(model.proto.ir_version, 4), graph=graph)
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in node.scope.opsets.items())
    if node.bodies or not schemas.schema(node.domain, node.op, node.version):
        proto.functions.extend(model.proto.functions)
    return model.derive(proto)


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(
            f"The constant {name!r} has {size:,} elements, and at most {limit:,} are computed. "
            "Extract that part of the model and run it."
        )

"""One pass over a model, node by node, that carries the inputs' dimension names as far as they are sure."""

import math
from collections.abc import Sequence
from itertools import count, islice

import numpy as np
from onnx import TensorProto, TypeProto, helper

from onnxlab.errors import ModelError
from onnxlab.graph.analysis.dimensions import rules, runtime_rules, sizes
from onnxlab.graph.analysis.dimensions.rules import Dims, Known
from onnxlab.graph.analysis.dimensions.sizes import Size
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.model import Model
from onnxlab.graph.ops import checks, schemas, types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

_MOST_NODES = 20_000  # keeps the first picture of a huge model waiting for seconds at most
_MOST_VALUES = 64  # of a tensor whose values are followed, and so the largest rank
# The types whose values are followed, with their bits but the sign.
_BITS: dict[int, int] = {TensorProto.INT64: 63, TensorProto.INT32: 31, TensorProto.BOOL: 1}
_FAILURES = (*rules.FAILURES, *checks.REFUSALS, ModelError)


@once_per_model
def shapes(model: Model) -> dict[tuple[str, str], types.Shape]:
    """The shapes of computed tensors by scope path and name, in the main graph and its subgraphs."""
    follower = _Follower(model)
    for node in islice((node for scope in model.main.walk() for node in scope.order), _MOST_NODES):
        follower.follow(node)
    return {
        key: tuple(map(sizes.shown, known.dims))
        for key, known in follower.known.items()
        if known.dims is not None
    }


class _Follower:
    """What is known of each tensor so far. A size without a name gets a hidden one, so that it can cancel."""

    def __init__(self, model: Model) -> None:
        self.known: dict[tuple[str, str], Known] = {}
        self._model = model
        self._hidden = (sizes.named(f"unk__{number}") for number in count())

    def follow(self, node: Node) -> None:
        if node.id in node.scope.weights:
            return
        inputs = [self._read(name, node.scope) for name in node.inputs]
        try:
            found = self._infer(node, inputs)
        except _FAILURES:
            found = {}
        for name in filter(None, node.outputs):
            known = self._completed(found.get(name, Known()), name, node.scope)
            self.known[node.scope.path, name] = _with_values(known, node, inputs)

    def _read(self, name: str, scope: Scope) -> Known:
        if not name or (home := scope.home(name)) is None:
            return Known()
        if (home.path, name) not in self.known:
            known = self._completed(Known(), name, home)
            if known.element_type in _BITS and (stored := self._stored(name, home)) is not None:
                values = weights.to_array(stored).astype(np.int64).astype(object)
                known = Known(known.element_type, known.dims, values)
            self.known[home.path, name] = known
        return self.known[home.path, name]

    def _stored(self, name: str, scope: Scope) -> TensorProto | None:
        """A small constant that is in memory."""
        weight = self._model.constant(name, scope)
        if not isinstance(weight, TensorProto) or weights.is_external(weight):
            return None
        is_small = len(weight.dims) <= 2 and math.prod(max(size, 1) for size in weight.dims) <= _MOST_VALUES
        return weight if is_small and not weights.unread(weight) else None

    def _completed(self, found: Known, name: str, scope: Scope) -> Known:
        """With the gaps filled from the declared or inferred type, or else with hidden names."""
        type_ = self._model.type_of(name, scope)
        element_type, stated = types.element_type(type_) or found.element_type, types.shape(type_)
        dims = found.dims if found.dims is not None else None if stated is None else (None,) * len(stated)
        if dims is None or len(dims) > _MOST_VALUES:
            return Known(element_type)
        if stated is None or len(stated) != len(dims):
            stated = (None,) * len(dims)
        return Known(element_type, tuple(map(self._best, dims, stated)))

    def _best(self, found: Size, stated: int | str | None) -> Size:
        found = found if sizes.is_count(found) else None
        if sizes.shown(found) is None and not types.is_nameless(stated):
            return sizes.named(stated) if isinstance(stated, str) else stated
        return next(self._hidden) if found is None else found

    def _infer(self, node: Node, inputs: Sequence[Known]) -> dict[str, Known]:
        schema = schemas.schema(node.domain, node.op, node.version)
        if node.bodies or not node.input(0):
            return {}
        if schema is None:
            return {node.outputs[0]: runtime_rules.first_output(node, inputs)}
        if not node.domain and (dims := rules.shape(node, inputs)) is not None:
            return {node.id: Known(rules.element_type(node, inputs), dims)}
        # onnx carries a name through unchanged, so each formula travels under a number.
        numbers: dict[Size, str] = {}
        named = {name: known for name, known in zip(node.inputs, inputs, strict=True) if name}
        given = {name: _as_type(known, numbers) for name, known in named.items()}
        data = {name: t for name in named if (t := self._stored(name, node.scope) or _as_tensor(named[name]))}
        found = checks.infer_node(schema, node.proto, given, data, node.scope.opsets)
        formulas = {number: size for size, number in numbers.items()}
        return {name: _from_type(type_, formulas) for name, type_ in found.items()}


def _as_type(known: Known, numbers: dict[Size, str]) -> TypeProto | None:
    if not known.element_type:
        return None
    if known.dims is None:
        return helper.make_tensor_type_proto(known.element_type, None)
    dims = [
        size if isinstance(size, int) else numbers.setdefault(size, str(len(numbers))) for size in known.dims
    ]
    return helper.make_tensor_type_proto(known.element_type, dims)


def _from_type(type_: TypeProto, formulas: dict[str, Size]) -> Known:
    shape = types.shape(type_)
    dims: Dims | None = None
    if shape is not None:
        dims = tuple(formulas.get(size) if isinstance(size, str) else size for size in shape)
    return Known(types.element_type(type_), dims)


def _as_tensor(known: Known) -> TensorProto | None:
    if known.values is None or not all(isinstance(value, int) for value in known.values.flat):
        return None
    return helper.make_tensor("", known.element_type, known.values.shape, list(known.values.flat))


def _with_values(known: Known, node: Node, inputs: Sequence[Known]) -> Known:
    dims = tuple(size for size in known.dims or () if isinstance(size, int))
    bits = _BITS.get(known.element_type)
    if not bits or node.domain or dims != known.dims or math.prod(max(n, 1) for n in dims) > _MOST_VALUES:
        return known
    try:
        found = rules.values(node, inputs, dims)
        values = np.array(found, object).reshape(dims) if found is not None else np.full(dims, None)
    except _FAILURES:
        return known
    for place, value in np.ndenumerate(values):
        if not _fits(value, bits):
            values[place] = None
    return Known(known.element_type, dims, values)


def _fits(value: Size, bits: int) -> bool:
    """Whether the type holds the value unchanged. A named size is taken to fit any integer."""
    if bits == 1:
        return value in (0, 1)
    return not isinstance(value, int) or -(2**bits) <= value < 2**bits

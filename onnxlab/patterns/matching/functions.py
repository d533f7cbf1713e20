"""The functions that conditions can call. Each returns None for what cannot be told."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from onnxlab.errors import ModelError
from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.analysis.shapes import named_shape
from onnxlab.graph.ops import constants, types
from onnxlab.patterns.language import spelling

_CODES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4)


class Tensor(NamedTuple):
    """What a variable stands for."""

    model: Model
    scope: Scope
    name: str

    @property
    def shape(self) -> types.Shape | None:
        """What onnx infers, with the gaps filled that following the model's shape arithmetic can fill."""
        inferred, followed = self._inferred, named_shape(self.model, self.name, self.scope)
        if inferred is None or followed is None:
            return followed
        # A name that inference made up stays, since two tensors may share it.
        pairs = zip(inferred, followed, strict=True)
        return tuple(new if types.is_nameless(old) and new is not None else old for old, new in pairs)

    @property
    def rank(self) -> int | None:
        shape = self.shape if self._inferred is None else self._inferred
        return None if shape is None else len(shape)

    def size(self, axis: Any) -> int | str | None:
        """The number or the name that an axis has as its size."""
        rank = self.rank
        if rank is None or not isinstance(axis, int) or not -rank <= axis < rank:
            return None
        is_inferred = self._inferred and not types.is_nameless(self._inferred[axis])
        shape = self._inferred if is_inferred else self.shape
        return None if shape is None or types.is_nameless(shape[axis]) else shape[axis]

    @property
    def _inferred(self) -> types.Shape | None:
        """It is asked first where it may do, because following costs a pass over the model."""
        return types.shape(self.model.type_of(self.name, self.scope))

    @property
    def producer(self) -> Node | None:
        return self.scope.producer(self.name)

    @property
    def element_type(self) -> int | None:
        return types.element_type(self.model.type_of(self.name, self.scope)) or None


class Function(NamedTuple):
    """A test, which has `verdicts`, or else a measure, which is compared with something."""

    evaluate: Callable[..., Any]
    usage: str  # a name is a tensor, `$name` is a capture or a literal, and `...` is more of those
    verdicts: tuple[str, ...] = ()  # what is said of the tensor when the test is false, and when it is true


def _single_use(x: Tensor) -> bool:
    home = x.scope.home(x.name) or x.scope
    return _consumers(home, x.name) == 1 and x.name not in home.outputs


def _consumers(scope: Scope, name: str) -> int:
    """How many nodes read a tensor, here and in the bodies."""
    nodes = scope.consumers.get(name, [])
    inner = [body for node in nodes for body in node.bodies.values() if name in body.captures]
    direct = sum(name in node.inputs for node in nodes)
    return direct + sum(_consumers(body, name) + (name in body.outputs) for body in inner)


def _floating(x: Tensor) -> bool | None:
    return "float" in types.dtype_name(x.element_type) if x.element_type else None


def _quantized(x: Tensor) -> bool:
    """Whether a constant is decoded from integers, by a DequantizeLinear or by a Cast of 8 or 4 bits."""
    if not constants.is_constant(x.model, x.name, x.scope):
        return False
    for node in constants.recipe(x.model, x.name, x.scope):
        is_cast = node.op in ("Cast", "CastLike")
        if node.op == "DequantizeLinear" or (
            is_cast and Tensor(x.model, node.scope, node.input(0)).element_type in _CODES
        ):
            return True
    return False


def _lossless(x: Tensor, y: Tensor) -> bool | None:
    """Whether the type of `y` holds every value of the type of `x`."""
    if x == y:
        return True
    if not (x.element_type and y.element_type):
        return None
    narrow, wide = (helper.tensor_dtype_to_np_dtype(each) for each in (x.element_type, y.element_type))
    if narrow == wide:
        return True
    if narrow.kind in "iu" and wide.kind == "f":  # NumPy calls int64 to float64 safe, which it is not.
        return 8 * narrow.itemsize <= np.finfo(wide).nmant + 1
    are_numbers = {narrow.kind, wide.kind} <= set("biuf") and narrow.isbuiltin == wide.isbuiltin == 1
    if narrow == ml_dtypes.bfloat16:
        return wide in (np.float32, np.float64)
    return are_numbers and bool(np.can_cast(narrow, wide))


def _from_the_end(x: Tensor, axes: Any) -> list[int] | None:
    """Captured axes as negative numbers."""
    array = spelling.as_array(axes)
    if array is None or array.dtype.kind != "i" or not array.size:
        return None
    given = array.ravel().tolist()
    if max(given) < 0:
        return given
    return None if (rank := x.rank) is None else [axis - rank if axis >= 0 else axis for axis in given]


def _last_axes(x: Tensor, axes: Any) -> bool | None:
    """Whether a norm can run over these axes. Older runtimes refuse one over a single element."""
    if (places := _from_the_end(x, axes)) is None:
        return None
    return places == list(range(-len(places), 0)) and any(x.size(axis) != 1 for axis in places)


def _along(x: Tensor, axes: Any, w: Tensor) -> bool | None:
    """Whether `w` has one value for each place along these axes of `x`, and is broadcast along the others."""
    places, sizes = _from_the_end(x, axes), w.shape
    if places is None or sizes is None:
        return None
    rank = x.rank or -min(places)
    if len(sizes) > rank or min(places) < -rank or max(places) >= 0:
        return False
    for axis, size in zip(range(-rank, 0), (1,) * (rank - len(sizes)) + sizes, strict=True):
        wanted = x.size(axis) if axis in places else 1
        # A size that is no number is taken to be that of `w`, unless `w` would fit any.
        fits = size == wanted if isinstance(wanted, int) else isinstance(size, int) and size > 1
        if not fits:
            return False
    return True


def _scalar(x: Tensor, value: Any) -> bool:
    """Whether a captured constant is one number, and adds no axis to `x`."""
    array = spelling.as_array(value)
    if array is None or array.size != 1:
        return False
    return not array.ndim or array.ndim <= (1 if x.rank is None else x.rank)


def _filled(x: Tensor, number: Any) -> bool | None:
    """Whether each element is that number, however many there are."""
    source = x.producer.input(0) if x.producer and x.producer.label == "Expand" else x.name
    try:
        values = constants.value(x.model, source, x.scope)
    except ModelError:
        return None
    is_number = isinstance(number, int | float) and isinstance(values, np.ndarray)
    return is_number and spelling.equals(number, np.unique(values))


def _unmoved(x: Tensor, *permutations: Any) -> bool | None:
    """Whether these transpositions, one after the other, leave each axis in its place."""
    given = [None if each is None else np.ravel(each).tolist() for each in permutations]
    ranks = {len(each) for each in given if each is not None} or ({x.rank} if x.rank is not None else set())
    if not ranks:  # An absent `perm` reverses the axes, so two of those undo each other at any rank.
        return True if len(given) % 2 == 0 else None
    axes = start = list(range(max(ranks)))
    for order in given:
        if order is not None and sorted(order) != start:
            return None
        axes = axes[::-1] if order is None else [axes[place] for place in order]
    return axes == start


FUNCTIONS = {
    "const": Function(
        lambda x: constants.is_constant(x.model, x.name, x.scope), "x", ("is not constant", "is constant")
    ),
    "single_use": Function(_single_use, "x", ("has other uses, or is an output", "has no other use")),
    "floating": Function(_floating, "x", ("holds no floats", "holds floats")),
    "quantized": Function(_quantized, "w", ("is no quantized constant", "is a quantized constant")),
    "lossless": Function(_lossless, "x, y", ("would lose values in that type", "fits that type")),
    "known_double": Function(
        lambda x: x.element_type == TensorProto.DOUBLE, "x", ("is not known to be float64", "is float64")
    ),
    "filled": Function(_filled, "x, $number", ("holds other values", "holds only that value")),
    "scalar": Function(
        _scalar, "x, $value", ("would not take that as one number", "takes that as one number")
    ),
    "along": Function(_along, "x, $axes, w", ("has other sizes", "has those sizes")),
    "last_axes": Function(_last_axes, "x, $axes", ("has other last axes", "has those last axes")),
    "unmoved": Function(_unmoved, "x, $perm, ...", ("has its axes moved", "keeps its axes in place")),
    "rank": Function(lambda x: x.rank, "x"),
    "dtype": Function(lambda x: x.element_type, "x"),
    "shape": Function(lambda x: x.shape, "x"),
    "dim": Function(Tensor.size, "x, $axis"),
    "op": Function(lambda x: x.producer.label if x.producer else "", "x"),
}

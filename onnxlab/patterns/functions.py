"""The functions that conditions can call. Each returns None for what cannot be told."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import helper

from onnxlab.graph import Model, Scope
from onnxlab.graph.ops import constants, types
from onnxlab.patterns import spelling


class Tensor(NamedTuple):
    """What a variable stands for."""

    model: Model
    scope: Scope
    name: str

    @property
    def shape(self) -> types.Shape | None:
        return types.shape(self.model.type_of(self.name, self.scope))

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
    return _readers(home, x.name) == 1 and x.name not in home.outputs


def _readers(scope: Scope, name: str) -> int:
    """How many nodes read a tensor, here and in the bodies."""
    nodes = scope.consumers.get(name, [])
    inner = [body for node in nodes for body in node.bodies.values() if name in body.captures]
    direct = sum(name in node.inputs for node in nodes)
    return direct + sum(_readers(body, name) + (name in body.outputs) for body in inner)


def _floating(x: Tensor) -> bool | None:
    return "float" in types.dtype_name(x.element_type) if x.element_type else None


def _lossless(x: Tensor, y: Tensor) -> bool | None:
    """Whether the type of `y` holds every value of the type of `x`."""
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


def _last_axis(x: Tensor, axes: Any) -> bool | None:
    array = spelling.as_array(axes)
    if array is None or array.size != 1:
        return False
    if array.item() == -1:
        return True
    return None if x.shape is None else array.item() == len(x.shape) - 1


def _unmoved(x: Tensor, *permutations: Any) -> bool | None:
    """Whether these transpositions, one after the other, leave each axis in its place."""
    given = [None if each is None else np.ravel(each).tolist() for each in permutations]
    ranks = {len(each) for each in given if each is not None} or (
        {len(x.shape)} if x.shape is not None else set()
    )
    if not ranks:  # An absent `perm` reverses the axes, so two of those undo each other at any rank.
        return True if len(given) % 2 == 0 else None
    axes = start = list(range(max(ranks)))
    for order in given:
        if order is not None and sorted(order) != start:
            return None
        axes = axes[::-1] if order is None else [axes[place] for place in order]
    return axes == start


def _dim(x: Tensor, axis: Any) -> int | str | None:
    shape = x.shape
    if shape is None or not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        return None
    return None if types.is_nameless(shape[axis]) else shape[axis]


def _op(x: Tensor) -> str:
    home = x.scope.home(x.name)
    return home.producers[x.name].label if home and x.name in home.producers else ""


FUNCTIONS = {
    "const": Function(
        lambda x: constants.is_constant(x.model, x.name, x.scope), "x", ("is not constant", "is constant")
    ),
    "single_use": Function(_single_use, "x", ("has other uses, or is an output", "has no other use")),
    "floating": Function(_floating, "x", ("holds no floats", "holds floats")),
    "lossless": Function(_lossless, "x, y", ("would lose values in that type", "fits that type")),
    "last_axis": Function(_last_axis, "x, $axes", ("has another last axis", "has that last axis")),
    "unmoved": Function(_unmoved, "x, $perm, ...", ("has its axes moved", "keeps its axes in place")),
    "rank": Function(lambda x: None if x.shape is None else len(x.shape), "x"),
    "dtype": Function(lambda x: x.element_type, "x"),
    "shape": Function(lambda x: x.shape, "x"),
    "dim": Function(_dim, "x, $axis"),
    "op": Function(_op, "x"),
}

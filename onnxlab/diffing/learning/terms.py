"""Explain an attribute or a constant of B as a simple function of A's."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from onnxlab.diffing.learning.excerpts import Excerpt, NoRule, is_light
from onnxlab.graph import Node
from onnxlab.patterns.language import spelling

Values = Callable[[str], Any]

_LONGEST_LITERAL = 16  # items
_MOST_OPERANDS = 8  # constants that are combined with each other
_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "MatMul": np.matmul,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Gather": np.take,
    "Expand": lambda x, shape: np.full(shape, x),
    "Cast": lambda x, to: x.astype(helper.tensor_dtype_to_np_dtype(to)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Reshape": np.reshape,
    "Squeeze": lambda x, axes: np.squeeze(x, tuple(axes)),
    "Transpose": lambda x, perm: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}


@dataclass(frozen=True, eq=False)
class Fixed:
    """A value that owes nothing to A."""

    value: Any


@dataclass(frozen=True, eq=False)
class Apply:
    """An ONNX operator on other terms."""

    op: str
    operands: tuple["Term", ...]
    attributes: Mapping[str, Any]


Term = str | Fixed | Apply  # a string is the key of one of A's values


def _apply(op: str, *operands: Term, **attributes: Any) -> Apply:
    return Apply(op, operands, attributes)


def leaves(term: Term) -> list[str]:
    """The keys that a term depends on."""
    if isinstance(term, Apply):
        return [key for operand in term.operands for key in leaves(operand)]
    return [term] if isinstance(term, str) else []


def evaluate(term: Term, values: Values) -> Any:
    """Raises `ValueError` if the values do not fit the term."""
    if not isinstance(term, Apply):
        return values(term) if isinstance(term, str) else term.value
    operands = [spelling.as_array(evaluate(operand, values)) for operand in term.operands]
    if term.op == "Add" and operands[0] is not None and operands[1] is not None:
        operands[1] = operands[1].astype(operands[0].dtype)  # An epsilon takes the type of its place.
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_OPERATIONS[term.op](*operands, **term.attributes))
    except (TypeError, IndexError, AttributeError) as error:
        raise ValueError(str(error)) from error


def is_float(array: np.ndarray) -> bool:
    return _is_float_type(array.dtype)


@cache
def _is_float_type(dtype: np.dtype) -> bool:
    """NumPy spells a type's name anew each time."""
    return "float" in dtype.name


def is_spellable(value: Any) -> bool:
    """Whether a literal can say it."""
    array = spelling.as_array(value)
    if array is None:
        return value is None
    return array.dtype.kind != "c" and (
        array.size == 1 or (array.ndim == 1 and array.size <= _LONGEST_LITERAL)
    )


def is_uniform(value: Any) -> bool:
    """Whether it is an array that holds one number throughout."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "Oc" or not value.size:
        return False
    return bool((value == value.flat[0]).all())


def equal(a: Any, b: Any) -> bool:
    first, second = spelling.as_array(a), spelling.as_array(b)
    if first is None or second is None:
        return first is second and a == b
    return first.dtype == second.dtype and np.array_equal(first, second)


def explain(excerpt: Excerpt) -> dict[str, Term]:
    """A term for each of B's values. Raises `NoRule` if a weight has none."""
    found: dict[str, Term] = {}
    values = cache(excerpt.value)
    for key in excerpt.keys("bk"):
        candidates = _candidates(excerpt, key, values, set(map(str, found.values())))
        if (term := next((each for each in candidates if fits(each, key, excerpt, values)), None)) is None:
            term = _written(key, values(key))
        found[key] = term
    return found


def _written(key: str, value: Any) -> Term:
    if is_spellable(value):
        return Fixed(value)
    if key[0] == "k" and is_uniform(value):
        return _apply("Expand", Fixed(np.asarray(value.flat[0])), Fixed(np.array(value.shape, np.int64)))
    raise NoRule("a constant of B is no simple function of A's")


def fits(term: Term, key: str, excerpt: Excerpt, values: Values) -> bool:
    """Whether a term gives B's value: exactly, or but for rounding where it computes."""
    tensors = excerpt.tensors
    if key in tensors and term in tensors and tensors[key].value == tensors[str(term)].value > 0:
        return True  # The aligner has compared them, so they need not be read.
    try:
        given, wanted = evaluate(term, values), values(key)
    except ValueError:
        return False
    got, array = spelling.as_array(given), spelling.as_array(wanted)
    if got is None or array is None or isinstance(term, Fixed):
        return equal(given, wanted)
    if key[0] == "b" and got.size == array.size == 1 and is_float(got) == is_float(array):
        got = got.reshape(array.shape).astype(array.dtype) if got.dtype.kind != "O" else got
    if got.shape != array.shape or got.dtype != array.dtype:
        return False
    if isinstance(term, str) or not is_float(array):
        return bool(np.array_equal(got, array))
    slack = 8 * float(ml_dtypes.finfo(array.dtype).eps)
    got, array = got.reshape(-1), array.reshape(-1)
    # A sum may cancel, so its rounding is in proportion to the largest element. A glance rejects most terms.
    floor = slack * float(np.abs(array).max(initial=0, where=np.isfinite(array)))
    return all(np.allclose(got[part], array[part], slack, floor) for part in (slice(64), slice(None)))


def ancestor(excerpt: Excerpt, node: Node) -> int | None:
    """The place on the left side of the node that one of B's carries on, as FusedConv does Conv."""
    kin = [place for place, old in enumerate(excerpt.left) if node.op in (old.op, f"Fused{old.op}")]
    alike = [each for each in excerpt.right if each.op == node.op]
    return kin[alike.index(node)] if len(kin) == len(alike) else kin[0] if len(kin) == 1 else None


def _candidates(excerpt: Excerpt, key: str, values: Values, taken: set[str]) -> Iterator[Term]:
    """The likeliest first. A term that fits by chance fails the trials, and its values stay literals."""
    node, place = excerpt.reader(key)
    if key[0] == "b" and (old := ancestor(excerpt, node)) is not None:
        yield from filter(excerpt.settings.__contains__, [f"a{old}_{place}"])
    if (wanted := spelling.as_array(values(key))) is None:
        return
    if key[0] == "b" and not is_float(wanted) and wanted.size == 1:
        # A flag or an axis equals many another by chance, so only one of a like name counts.
        stem = str(place)[:2]
        yield from (each for each in excerpt.keys("a") if str(excerpt.reader(each)[1]).startswith(stem))
        return
    keys = [each for each in excerpt.keys("ca") if each[0] == "c" or values(each) is not None]
    if key[0] == "b":  # An attribute is computed from captures, and a weight is none.
        keys = [each for each in keys if each[0] == "a" or is_light(excerpt.tensors[each])]
    elif wanted.size > 1:
        yield from _folded_norms(excerpt, wanted.ndim)

    def unlikelihood(each: str) -> tuple[bool, ...]:
        old, old_place = excerpt.reader(each)
        return each in taken, old.op not in node.op, old_place != place

    yield from sorted(keys, key=unlikelihood)
    arrays = {each: spelling.as_array(values(each)) for each in keys}
    numbers = {each: x for each, x in arrays.items() if x is not None and x.dtype.kind != "O"}
    for each, array in numbers.items():
        if array.size == wanted.size and each[0] == "c":
            yield from _rearranged(each, array, wanted)
    alike = {
        each: x
        for each, x in numbers.items()
        if is_float(x) == is_float(wanted) and (x.ndim or each[0] == "c" or is_float(x))
    }
    if not (key[0] == "b" and wanted.size == 1 and wanted.item() in (0, 1)):
        yield from _combined(dict(itertools.islice(alike.items(), _MOST_OPERANDS)), wanted)


def _rearranged(key: str, array: np.ndarray, wanted: np.ndarray) -> Iterator[Term]:
    term: Term = key
    if array.dtype != wanted.dtype:
        yield (term := _apply("Cast", key, to=helper.np_dtype_to_tensor_dtype(wanted.dtype)))
    for order in itertools.islice(itertools.permutations(range(array.ndim)), 1, 120):
        if tuple(array.shape[axis] for axis in order) == wanted.shape:
            yield _apply("Transpose", term, perm=list(order))
    if array.shape == wanted.shape:
        return
    op, longer = ("Unsqueeze", wanted) if wanted.ndim > array.ndim else ("Squeeze", array)
    ones = [axis for axis, size in enumerate(longer.shape) if size == 1]
    for axes in itertools.combinations(ones, abs(wanted.ndim - array.ndim) or len(ones) + 1):
        yield _apply(op, term, axes=list(axes))
    yield _apply("Reshape", term, Fixed(np.array([-1] if wanted.ndim == 1 else wanted.shape, np.int64)))
    if array.ndim == 2:  # A matrix becomes the weight of a pointwise convolution.
        yield _apply("Unsqueeze", _apply("Transpose", term, perm=[1, 0]), axes=list(range(2, wanted.ndim)))


def _combined(arrays: dict[str, np.ndarray], wanted: np.ndarray) -> Iterator[Term]:
    def along_first(key: str) -> Term:
        return _apply("Reshape", key, Fixed(np.array([-1] + [1] * (wanted.ndim - 1), np.int64)))

    whole = [key for key, array in arrays.items() if array.size == wanted.size]
    if is_float(wanted):
        yield from (_apply(op, key) for key in whole for op in ("Reciprocal", "Neg", "Sqrt"))
        for first, second in ((x, y) for x in whole for y in arrays if x != y):
            sizes = zip(arrays[second].shape[::-1], arrays[first].shape[::-1], strict=False)
            # Other sizes would multiply the elements, and might fill the memory.
            operands: list[Term] = [second] if all(size in (1, other) for size, other in sizes) else []
            if (
                arrays[second].size > 1
                and wanted.shape[:1] == (arrays[second].size,)
                and arrays[first].shape == wanted.shape
            ):
                operands.append(along_first(second))
            yield from (_apply(op, first, each) for each in operands for op in ("Mul", "Div", "Add", "Sub"))
            if wanted.ndim == 2 and arrays[first].shape == wanted.shape[::-1]:
                yield _apply("Mul", _apply("Transpose", first, perm=[1, 0]), second)
    for first, second in itertools.permutations(arrays, 2):
        x, y = arrays[first], arrays[second]
        if not is_float(wanted) and first in whole:
            yield from (_apply(op, first, second) for op in ("Gather", "Add", "Mul"))
        elif y.ndim == 2 and (*x.shape[:-1], y.shape[1]) == wanted.shape:
            yield _apply("MatMul", first, second)
    parts = [key for key, array in arrays.items() if array.ndim == wanted.ndim and array.size < wanted.size]
    for count in range(2, 5):
        for chosen in itertools.permutations(parts, count):
            if sum(arrays[key].size for key in chosen) == wanted.size:
                axes = np.flatnonzero(np.not_equal(arrays[chosen[0]].shape, wanted.shape))
                yield _apply("Concat", *chosen, axis=int(axes[0]))


def _folded_norms(excerpt: Excerpt, rank: int) -> Iterator[Term]:
    """The weight and the bias of a layer that has absorbed a BatchNormalization."""
    makers = {step.outputs[0]: step for step in excerpt.form.left}
    for norm in (step for step in excerpt.form.left if step.label == "BatchNormalization"):
        layer = makers.get(norm.inputs[0])
        if (
            layer is None
            or len(layer.inputs) < 2
            or any(key[:1] != "c" for key in layer.inputs[1:] + norm.inputs[1:])
        ):
            continue
        scale, bias, mean, variance = norm.inputs[1:]
        epsilon = dict(norm.attributes)["epsilon"]
        factor = _apply("Div", scale, _apply("Sqrt", _apply("Add", variance, epsilon)))
        if rank > 1:
            for axis in (0, 1):
                axes = [each for each in range(rank) if each != axis]
                yield _apply("Mul", layer.inputs[1], _apply("Unsqueeze", factor, axes=axes))
        elif len(layer.inputs) > 2:
            yield _apply("Add", _apply("Mul", _apply("Sub", layer.inputs[2], mean), factor), bias)
        else:
            yield _apply("Sub", bias, _apply("Mul", mean, factor))

"""The cases that an excerpt is tried on: its own, and others that differ from it in one respect."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from onnxlab.diffing.learning import terms
from onnxlab.diffing.learning.excerpts import Excerpt, is_light
from onnxlab.diffing.learning.trials import Case
from onnxlab.graph.ops import schemas

Variation = Callable[[Case], Case]

_SMALL = 16  # A longer axis is shortened where that does no harm.
_MOST_ELEMENTS = 1 << 24
_FREE_SIZES = (2, 3, 5, 7, 11, 13)  # for dynamic dimensions
_TYPES = tuple(map(np.dtype, ("float32", "float16", "float64", "int64", "int32", "uint8", "bool")))
_WORDS = {
    "auto_pad": ("NOTSET", "SAME_UPPER", "VALID"),
    "mode": ("constant", "reflect", "edge", "nearest", "linear", "DCR", "CRD"),
    "approximate": ("none", "tanh"),
}


def own_cases(excerpt: Excerpt) -> Iterator[Case]:
    """The region's own case. Where its shapes are not fixed, these are guesses."""
    case = {key: excerpt.value(key) for key in excerpt.keys("ca")}
    known = {key: excerpt.known(key) for key in excerpt.keys("x")}
    floats = (x.dtype for x in map(case.get, excerpt.keys("c")) if x is not None and terms.is_float(x))
    usual = next(floats, _TYPES[0])
    dtypes = {
        key: helper.tensor_dtype_to_np_dtype(x.element_type) if x.element_type else usual
        for key, x in known.items()
    }
    widths = sorted(
        {size for key in excerpt.keys("c") if not is_light(excerpt.tensors[key]) for size in case[key].shape}
    )
    ranks = (3, 2, 4, 1, 0) if any(x.shape is None for x in known.values()) else (0,)
    seen = []
    for rank, guess in itertools.product(ranks, (None, 1, 4, *widths)):
        names: dict[Any, int] = {}
        shapes = {}
        for key, x in known.items():
            sizes = []
            for axis, size in enumerate((None,) * rank if x.shape is None else x.shape):
                if not isinstance(size, int):
                    name = size if x.size(axis) else axis - (x.rank or rank)
                    free = names.setdefault(name, _FREE_SIZES[len(names) % len(_FREE_SIZES)])
                    size = guess if guess and (guess <= 4 or not x.size(axis)) else free + 6 * (axis > 1)
                sizes.append(size)
            shapes[key] = sizes
        whole = case | {key: np.broadcast_to(np.zeros((), dtypes[key]), shapes[key]) for key in known}
        if (guessed := list(shapes.values())) not in seen:
            seen.append(guessed)
            yield whole


def shrunk(excerpt: Excerpt, case: Case) -> Case | None:
    """A case that is quick to run, if this one is not. Equal sizes stay equal, and unequal ones unequal."""
    keys = _shaped(excerpt)
    sizes = {size for key in keys for size in case[key].shape}
    spare = (size for size in itertools.count(6, 2) if size not in sizes)
    short = {size: min(size, next(spare)) for size in sorted(sizes) if size > _SMALL}
    if not short:
        return None
    return case | {key: _resized(case[key], [short.get(n, n) for n in case[key].shape]) for key in keys}


def is_huge(excerpt: Excerpt, case: Case) -> bool:
    return any(case[key].size > _MOST_ELEMENTS for key in _shaped(excerpt))


def variations(excerpt: Excerpt, case: Case) -> Iterator[Variation]:
    yield from _other_values(excerpt, case)
    yield from _other_shapes(excerpt, case)
    inputs = excerpt.keys("x") or excerpt.keys("c")
    for old in dict.fromkeys(case[key].dtype for key in inputs):
        together = [key for key in excerpt.keys("xc") if case[key].dtype == old]
        for keys in dict.fromkeys((tuple(together), tuple(key for key in together if key in inputs))):
            yield from (partial(_retyped, keys, new) for new in _TYPES if new != old)


def twins(excerpt: Excerpt, case: Case) -> list[list[str]]:
    """A's values in groups: those that are equal and have the same part in like nodes."""
    groups: list[list[str]] = []
    for key in excerpt.keys("ca"):
        node, place = excerpt.reader(key)
        for group in groups if key[0] == "a" or is_light(excerpt.tensors[key]) else ():
            other, other_place = excerpt.reader(group[0])
            if (other.op, other_place) == (node.op, place) and terms.equal(case[key], case[group[0]]):
                group.append(key)
                break
        else:
            groups.append([key])
    return groups


def _other_values(excerpt: Excerpt, case: Case) -> Iterator[Variation]:
    for group in twins(excerpt, case):
        first = group[0]
        others = (
            _other_constants(excerpt, case, first)
            if first[0] == "c"
            else _other_settings(excerpt, case, first)
        )
        for value in others:
            if not terms.equal(value, case[first]):
                for keys in [group, *([key] for key in group if len(group) > 1)]:
                    yield partial(_with, dict.fromkeys(keys, value))
        if first.endswith("_group") and first[0] == "a":  # More groups need more channels.
            source = excerpt.form.left[excerpt.left.index(excerpt.reader(first)[0])].inputs[0]
            if source in case and len(shape := case[source].shape) > 1:
                wider = _resized(case[source], [shape[0], 2 * shape[1], *shape[2:]])
                yield partial(_with, {first: 2 * case[first], source: wider})


def _other_constants(excerpt: Excerpt, case: Case, key: str) -> Iterator[np.ndarray]:
    array = case[key]
    random = np.random.default_rng(int(key[1:]))
    values: list[Any]
    if array.dtype.kind == "O":
        return
    if terms.is_float(array) and array.size == 1:
        values = [np.full(array.shape, each + int(key[1:]) / 64) for each in (0.7, 3, -1.3, 20)]
    elif terms.is_float(array):
        values = [random.uniform(0.5, 2, array.shape), random.standard_normal(array.shape)]
    elif array.ndim == 1 and array.size <= _SMALL:
        values = list(_other_lists(array.tolist()))
    else:
        values = [np.full(array.shape, each) for each in (-2, -1, 0, 1, 2, 3)] + [np.flip(array)]
    if array.size == 1 and is_light(excerpt.tensors[key]):  # A capture takes a constant of any shape.
        lasts = {n for each in excerpt.keys("x") for n in case[each].shape[-1:] if n > 1} or {3}
        values += [np.resize(array, (1,) * 6), *(array.ravel()[0] + np.arange(size) for size in lasts)]
    yield from (np.asarray(each).astype(array.dtype) for each in values)


def _other_settings(excerpt: Excerpt, case: Case, key: str) -> list[Any]:
    value, (node, name) = case[key], excerpt.reader(key)
    schema = schemas.schema(node.domain, node.op, node.version)
    if name == "to":
        return [
            TensorProto.FLOAT,
            TensorProto.FLOAT16,
            TensorProto.INT32,
            TensorProto.INT64,
            TensorProto.BOOL,
        ]
    if isinstance(value, str):
        return list(_WORDS.get(str(name), ()))
    if isinstance(value, float):
        return [0.7, 3.0, -1.3, 0.01]
    if isinstance(value, int):
        return [0, 1, 2, -1, -2] if "axis" in str(name) or value not in (0, 1) else [0, 1, 2]
    if isinstance(value, list):
        return list(_other_lists(value)) if all(isinstance(each, int) for each in value) else []
    declared: Any = schema.attributes.get(str(name)) if schema and value is None else None
    if declared and int(declared.type) == AttributeProto.INTS:
        return [[each] * length for length in (1, 2, 4) for each in (1, 2)]
    return [1, -1] if declared and int(declared.type) == AttributeProto.INT else []


def _other_lists(items: list[int]) -> Iterator[list[int]]:
    if len(items) == 1:
        yield from ([each] for each in (-2, -1, 0, 1, 2, 3))
        yield from ([-2, -1], [0, 1], [0, -1], [2, *items])
    elif items and sorted(items) == list(range(len(items))):
        orders = list(itertools.islice(itertools.permutations(items), 120))
        yield from map(list, orders[:: math.ceil(len(orders) / 8)])
    elif items:
        yield from (items[::-1], items[1:], [each + 1 for each in items if abs(each) < 1 << 30])
        yield from ([2, *items], [0, -1], [-1, 0])  # As a shape, the last two rest on that of the data.
        for place, new in itertools.product(range(min(len(items), 8)), (0, 2, -1)):
            yield [*items[:place], new, *items[place + 1 :]]


def _other_shapes(excerpt: Excerpt, case: Case) -> Iterator[Variation]:
    keys, inputs = _shaped(excerpt), excerpt.keys("x")
    for chosen in dict.fromkeys((tuple(inputs), tuple(keys), *((key,) for key in keys))):
        yield partial(_reshaped, chosen, lambda shape: [2, *shape])
        yield partial(_reshaped, chosen, lambda shape: [9, *shape])
        yield partial(_reshaped, chosen, lambda shape: [1, *shape])
        yield partial(_reshaped, chosen, lambda shape: [*shape, 1])
        yield partial(_reshaped, chosen, lambda shape: [*shape, *shape[-1:]])
        for count in range(1, max((case[key].ndim for key in chosen), default=0) + 1):
            yield partial(_reshaped, chosen, itemgetter(slice(count, None)))
    for key in keys:
        shape = case[key].shape
        for axis, size in enumerate(shape):
            for new in dict.fromkeys(
                (1, size + 2) if size > 1 else (3, *(n for each in inputs for n in case[each].shape))
            ):
                if new != size:
                    yield partial(_reshaped, (key,), partial(_with_axis, axis, new))
    for key in keys:  # One operand may be what gives the result its leading axes.
        others = [each for each in inputs if each != key]
        yield partial(_spread, key, others, lambda shape: [2, *shape])
        yield partial(_spread, key, others, lambda shape: [max(size, 2) for size in shape])
    # An integer may be a limit that only a long axis reaches, as the end of a Slice is.
    light = (key for key in excerpt.keys("ck") if is_light(excerpt.tensors[key]))
    values = map(excerpt.value, (*light, *excerpt.keys("ab")))
    numbers = (np.ravel(each) for each in values if isinstance(each, int | list | np.ndarray))
    limits = {
        abs(int(n))
        for each in numbers
        if each.dtype.kind == "i"
        for n in each
        if 2 < abs(int(n)) < _MOST_ELEMENTS
    }
    for key, limit in itertools.product(inputs, sorted(limits)[-2:]):
        for axis, new in itertools.product(range(case[key].ndim), (limit, limit + 1, limit + 2)):
            yield partial(_reshaped, (key,), partial(_with_axis, axis, new))
    for size in {size for key in keys for size in case[key].shape}:
        for new in {1, 2 * size + 2} - {size}:
            yield partial(_reshaped, keys, partial(_with_size, size, new))


def _shaped(excerpt: Excerpt) -> list[str]:
    """The inputs and the weights."""
    return [key for key in excerpt.keys("xc") if key[0] == "x" or not is_light(excerpt.tensors[key])]


def _with(changes: Case, case: Case) -> Case:
    return case | changes


def _spread(key: str, others: list[str], wider: Callable[[list[int]], list[int]], case: Case) -> Case:
    narrow = _reshaped(others, lambda shape: [1] * (len(shape) - 1) + shape[-1:], case)
    return _reshaped([key], wider, narrow)


def _with_axis(axis: int, new: int, shape: list[int]) -> list[int]:
    return [*shape[:axis], new, *shape[axis + 1 :]]


def _with_size(old: int, new: int, shape: list[int]) -> list[int]:
    return [new if size == old else size for size in shape]


def _reshaped(keys: Any, new_shape: Callable[[list[int]], list[int]], case: Case) -> Case:
    shapes = {key: new_shape(list(case[key].shape)) for key in keys}
    if any(math.prod(shape) > _MOST_ELEMENTS for shape in shapes.values()):
        return case
    return case | {key: _resized(case[key], shape) for key, shape in shapes.items()}


def _resized(array: np.ndarray, shape: list[int]) -> np.ndarray:
    return np.resize(array.flat[: math.prod(shape)], shape)


def _retyped(keys: tuple[str, ...], dtype: np.dtype, case: Case) -> Case:
    def converted(array: np.ndarray) -> np.ndarray:
        if terms.is_float(array) and dtype.kind != "f":  # A fraction must not become a divisor of 0.
            array = np.asarray(np.sign(array) * np.ceil(np.abs(array)))
        return array.astype(dtype)

    with np.errstate(all="ignore"):
        return case | {key: converted(case[key]) for key in keys if case[key].dtype.kind != "O"}

"""Replace a repro's weights and data with made-up numbers."""

import itertools
import math
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
from onnx import AttributeProto, NodeProto

from onnxlab.blame.minimizing.draft import Draft
from onnxlab.graph import walk
from onnxlab.graph.analysis import traits
from onnxlab.metrics import elements

_LONGEST_SETTING = 16  # numbers: the pads of a tensor with eight axes
_TRIES = 36  # for one array

# From an array and a generator to made-up values. Of the array it may use only the order of magnitude.
Recipe = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def settings_of(draft: Draft) -> set[str]:
    """The arrays that say what a node is to do, as attributes do: single numbers, sizes and axes."""
    sizing = {
        name
        for node in _nodes(draft)
        for position, name in enumerate(node.input)
        if position in traits.SIZE_OPERANDS.get(node.op_type, ())
        or (node.op_type in ("Resize", "Reshape") and position == 1)
    }
    weighted = {
        name
        for node in _nodes(draft)
        if traits.has(node.op_type, traits.Trait.WEIGHTED)
        for name in node.input
    }

    def is_setting(name: str, array: np.ndarray) -> bool:
        if array.ndim > 1 or array.size > _LONGEST_SETTING or elements.kind(array.dtype) == "string":
            return False
        if name in draft.inputs:
            return name in sizing
        return name in sizing or array.dtype == np.int64 or (array.size <= 1 and name not in weighted)

    return {name for name, array in draft.arrays.items() if is_setting(name, array)}


def made_up(
    draft: Draft, settings: Collection[str], keeps_fault: Callable[[Draft], bool]
) -> tuple[Draft, list[str]]:
    """The draft with as many arrays replaced as the fault allows, and the user's arrays that are left."""
    left, unshared = _private(draft, settings)
    for names in [list(left), *([name] for name in left)]:
        if set(names) <= set(left) and (
            found := next(filter(keeps_fault, _replacements(draft, names)), None)
        ):
            draft, left = found, [name for name in left if name not in names]
    return draft, [*unshared, *left]


def all_made_up(
    draft: Draft, settings: Collection[str], keeps_fault: Callable[[Draft], bool]
) -> Draft | None:
    """As `made_up`, but all arrays or none, and in the few tries that large ones allow."""
    names, unshared = _private(draft, settings)
    candidates = itertools.islice(_replacements(draft, names), _TRIES // 2)
    return None if unshared else next(filter(keeps_fault, candidates), None)


def _private(draft: Draft, settings: Collection[str]) -> tuple[list[str], list[str]]:
    """The user's arrays: those that may be replaced, and the weights that differ between the two models.

    Made-up values for those would be a difference of their own.
    """
    private = [name for name, array in draft.arrays.items() if name not in settings and array.size]
    in_a, in_b = draft.reads(0), draft.reads(-1)
    unshared = [name for name in private if name not in draft.inputs and name not in in_a & in_b]
    if len({name in in_a for name in unshared}) < 2:
        unshared = []  # One model has an extra weight, which stands for none of the other's.
    return [name for name in private if name not in unshared], unshared


def learnt_attributes(draft: Draft) -> list[str]:
    """Trees, linear models and vocabularies keep what they have learnt in attributes."""

    def is_learnt(node: NodeProto, attribute: AttributeProto) -> bool:
        length = max(
            len(attribute.floats), len(attribute.ints), len(attribute.strings), math.prod(attribute.t.dims)
        )
        has_text = bool(attribute.strings) and attribute.name != "activations"
        return has_text or length > (
            1 if node.domain == "ai.onnx.ml" or attribute.t.dims else _LONGEST_SETTING
        )

    return [
        f"{node.op_type}'s {each.name}"
        for node in _nodes(draft)
        for each in node.attribute
        if is_learnt(node, each)
    ]


def _nodes(draft: Draft) -> Iterator[NodeProto]:
    return (node for proto in draft.graphs for body in walk.bodies(proto) for node in body.node)


def _replacements(draft: Draft, names: Collection[str]) -> Iterator[Draft]:
    """The plainest numbers first, by one recipe for all arrays. Then each array draws its own recipe."""
    recipes = (_small, _positive, _of_like_size, _highest, _at_the_ends, _halves, _zeros, _uneven, _large)
    for attempt in range(_TRIES * min(len(names), 3)):
        arrays = dict(draft.arrays)
        for name in names:
            draw = np.random.default_rng([attempt, zlib.crc32(name.encode())])
            chosen = attempt if attempt < _TRIES else draw.integers(len(recipes))
            arrays[name] = _made(recipes[chosen % len(recipes)], arrays[name], draw)
        yield replace(draft, arrays=arrays)


def _made(recipe: Recipe, array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    kind = elements.kind(array.dtype)
    if kind == "string":
        return np.array(draw.choice(["a", "b", "A b", ""], array.shape), object)
    if kind == "bool":
        return np.asarray(draw.random(array.shape) < 0.5)
    values = np.asarray(recipe(array, draw), float)
    if kind == "int":
        least, greatest = elements.extremes(array.dtype)
        return np.asarray(np.ceil(values).clip(least, min(greatest, 2**62))).astype(array.dtype)
    # That a value is NaN or infinite is often the whole point, and tells nothing about the user.
    return np.where(np.isfinite(array), values.astype(array.dtype), array)


def _small(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    return _positive(array, draw) * draw.choice([-1, 1], array.shape)


def _positive(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    return draw.integers(1, 9, array.shape) / (8 if elements.kind(array.dtype) == "float" else 2)


def _halves(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    return draw.integers(-3, 4, array.shape) + 0.5


def _uneven(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    """The other recipes' numbers are exact in any float type, which hides a loss of precision."""
    return draw.standard_normal(array.shape)


def _large(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    return 1000 * _small(array, draw)


def _zeros(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return np.zeros(array.shape)


def _of_like_size(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    low, high = _reach(array)
    return low + (high - low) * draw.integers(0, 17, array.shape) / 16


def _highest(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    """Nearly all at one end, where sums overflow."""
    return _reach(array)[1] * draw.choice([1, 15 / 16], array.shape)


def _at_the_ends(array: np.ndarray, draw: np.random.Generator) -> np.ndarray:
    return draw.choice(_reach(array), array.shape)


def _reach(array: np.ndarray) -> tuple[float, float]:
    """Zero or a power of two, on either side of the values."""
    real = np.real(array).astype(float)
    real = real[np.isfinite(real)]
    ends = np.array([real.min(initial=0), real.max(initial=0)])
    with np.errstate(all="ignore"):
        rounded = np.sign(ends) * np.exp2(np.ceil(np.log2(np.abs(ends))))
    low, high = rounded.clip(*elements.extremes(array.dtype))
    return float(low), float(high)

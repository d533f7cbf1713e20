"""The inputs that an excerpt is fed: random ones of many sizes, and the values at which results jump."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from onnxlab.diffing.learning.terms import is_float

Feed = dict[str, np.ndarray]

# An epsilon shows among tiny values, and a limit among huge ones. 16-bit floats hold only the first two.
_SCALES = (1.0, 8.0, 1e-3, 1e3, 1e-6, 1e6, 1e-15)
_USUAL_SCALES = 4
# Integers may be sizes or indices, so several ranges are tried, of which A's side takes some.
_RANGES = ((1, 4), (0, 2), (1, 2), (0, 1), (-3, 4), (-1, 0))
_TIES = (0.0, 0.5, 1.0, -1.0, 2.5, -1.5)
_MOST_LANDMARKS = 24
_MOST_DRAWN = 1009  # Larger arrays repeat their values. It is a prime, so that rows of usual lengths differ.
_MOST_ALONE = 4  # inputs that each get special values while the others stay ordinary
_OFFSET, _HALF_OFFSET = 1e3, 16.0
ORDINARY = "ordinary values"


class Effort(Enum):
    """How many inputs a case gets."""

    GLANCE = 1
    USUAL = 2
    THOROUGH = 3


class Hints(NamedTuple):
    """What the nodes of an excerpt say about the inputs that are worth trying."""

    is_half: bool
    landmarks: tuple[float, ...]  # the numbers that either side names
    may_shift: bool  # whether both sides must cope with values far from zero
    may_be_empty: bool  # whether they must cope with an input without elements


def feeds(inputs: Mapping[str, np.ndarray], effort: Effort, hints: Hints) -> Iterator[tuple[str, Feed]]:
    """Arrays with the types and shapes of `inputs`, each set with a name. They are the same each time."""
    random, is_half = np.random.default_rng(0), hints.is_half

    def drawn(values: Callable[[np.ndarray], Any], arrays: Mapping[str, np.ndarray] = inputs) -> Feed:
        with np.errstate(all="ignore"):
            return {
                key: np.asarray(values(like)).astype(like.dtype, copy=False) for key, like in arrays.items()
            }

    def scaled(number: int) -> Feed:
        return drawn(lambda like: _random(like, number, is_half, random))

    def among(numbers: list[float]) -> Feed:
        return drawn(lambda like: _among(_fitting(numbers, like, is_half), like.shape, random))

    def floats(change: Callable[[np.ndarray], Any]) -> Feed:
        return drawn(lambda x: change(x) if is_float(x) else x, first)

    yield ORDINARY, (first := scaled(0))
    if effort is Effort.GLANCE or not inputs:
        return
    has_integers = any(like.dtype.kind in "iu" for like in inputs.values())
    for scale in range(1, len(_SCALES) if has_integers or effort is Effort.THOROUGH else _USUAL_SCALES):
        yield "values of other sizes", scaled(scale)
    named = hints.landmarks[-_MOST_LANDMARKS:]
    yield "ties and limits", among([*_TIES, *named])
    for _ in range(len(_RANGES) if hints.may_be_empty else 0):
        emptied = floats(lambda x: x[:0] if x.ndim else x)
        yield "an empty input", emptied | {key: x for key, x in among([0, 1]).items() if not is_float(x)}
    if effort is not Effort.THOROUGH:
        return
    yield "positive values", floats(abs)
    yield "negative values", floats(lambda x: -abs(x))
    if hints.may_shift:
        yield "values far from zero", floats(lambda x: x + (_HALF_OFFSET if is_half else _OFFSET))
    yield from (("equal values", among([number])) for number in _TIES)
    for number in named:
        for near in ([number], [number + 1], [2 * number], [number, number + 1, number - 1]):
            yield f"values around {number:g}", among(near)
    # If all inputs hold the same, it cannot show which of them a node has picked.
    for number in dict.fromkeys((0.0, *named)) if len(inputs) > 1 else ():
        for key, filled in itertools.islice(among([number]).items(), _MOST_ALONE):
            yield f"an input that is all {number:g}", first | {key: filled}
    yield "rows of zeros", floats(lambda x: x * random.integers(0, 2, (*x.shape[:-1], 1)[: x.ndim]))


def _among(numbers: list[float], shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    return np.resize(random.choice(numbers, min(math.prod(shape), _MOST_DRAWN)), shape)


def _random(like: np.ndarray, number: int, is_half: bool, random: np.random.Generator) -> Any:
    if is_float(like):
        values = (
            random.standard_normal(min(like.size, _MOST_DRAWN)) * _SCALES[number % 2 if is_half else number]
        )
        return np.resize(values.astype(like.dtype), like.shape)
    if like.dtype.kind == "b":
        return random.integers(0, 2, like.shape) if like.size > 1 else np.full(like.shape, number % 2)
    far = np.iinfo(like.dtype).min >> 20 if like.dtype.kind == "i" else 255  # for a Cast that narrows
    return random.integers(*(*_RANGES, (far - 200, far))[number], like.shape)


def _fitting(numbers: list[float], like: np.ndarray, is_half: bool) -> list[float]:
    """Huge numbers overflow a sum, and as sizes they would fill the memory."""
    limit = 1e5 if not is_float(like) else 1e2 if is_half else 1e12
    return [n for n in numbers if abs(n) <= limit or (is_float(like) and not np.isfinite(n))] or [0.0]

"""The inputs that an excerpt is fed: random ones of many sizes, and the values at which results jump."""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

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


class Effort(Enum):
    """How many inputs a case gets."""

    GLANCE = 1
    USUAL = 2
    THOROUGH = 3


def feeds(
    inputs: Mapping[str, np.ndarray], is_half: bool, effort: Effort, landmarks: Callable[[], list[float]]
) -> Iterator[Feed]:
    """Arrays with the types and shapes of `inputs`. They are the same each time."""
    random = np.random.default_rng(0)

    def drawn(values: Callable[[np.ndarray], Any]) -> Feed:
        with np.errstate(all="ignore"):
            return {key: np.asarray(values(like)).astype(like.dtype) for key, like in inputs.items()}

    def scaled(number: int) -> Feed:
        return drawn(lambda like: _random(like, number, is_half, random))

    def among(numbers: list[float]) -> Feed:
        return drawn(lambda like: random.choice(_fitting(numbers, like, is_half), like.shape))

    yield (first := scaled(0))
    if effort is Effort.GLANCE or not inputs:
        return
    has_integers = any(like.dtype.kind in "iu" for like in inputs.values())
    yield from map(
        scaled, range(1, len(_SCALES) if has_integers or effort is Effort.THOROUGH else _USUAL_SCALES)
    )
    named = landmarks()[-_MOST_LANDMARKS:]
    yield among([*_TIES, *named])
    if effort is Effort.THOROUGH:
        for sign in (1, -1):
            yield {key: np.asarray(sign * abs(x)) if is_float(x) else x for key, x in first.items()}
        yield from (among([number]) for number in _TIES)
        for number in named:
            yield from (among([each]) for each in (number, number + 1, 2 * number))
            yield among([number, number + 1, number - 1])


def _random(like: np.ndarray, number: int, is_half: bool, random: np.random.Generator) -> Any:
    if is_float(like):
        return random.standard_normal(like.shape) * _SCALES[number % 2 if is_half else number]
    if like.dtype.kind == "b":
        return random.integers(0, 2, like.shape) if like.size > 1 else np.full(like.shape, number % 2)
    far = np.iinfo(like.dtype).min >> 20 if like.dtype.kind == "i" else 255  # for a Cast that narrows
    return random.integers(*(*_RANGES, (far - 200, far))[number], like.shape)


def _fitting(numbers: list[float], like: np.ndarray, is_half: bool) -> list[float]:
    """Huge numbers overflow a sum, and as sizes they would fill the memory."""
    limit = 1e5 if not is_float(like) else 1e2 if is_half else 1e12
    return [n for n in numbers if abs(n) <= limit or (is_float(like) and not np.isfinite(n))] or [0.0]

"""Unusual numbers that any real data may hold."""

from collections.abc import Iterator

import numpy as np

from onnxlab.verdict.search.edge_cases import MOST_ALONE, EdgeCase, each, filled, first_row, scaled, sprinkled
from onnxlab.verdict.search.input_space import InputSpace


def edges(space: InputSpace) -> Iterator[EdgeCase]:
    free, numbers = space.free_ports("float"), space.ports("float", "integer")
    signed = each(numbers, "{0} {1} all negative", negative, is_whole=True)
    signed += each(numbers, "{0} {1} all positive", positive, is_whole=True)
    yield EdgeCase("one sign", "padding or a start value of zero can win a maximum or a minimum", signed)
    wider = each(free, "there are values a few times the usual size in {0}", scaled(4))
    yield EdgeCase("wider values", "data is seldom exactly standard normal", wider, is_extreme=True)
    yield from with_ties(space)
    yield _ends(space)


def with_ties(space: InputSpace) -> Iterator[EdgeCase]:
    floats, numbers = space.ports("float"), space.ports("float", "integer")
    tied = each(numbers, "there are equal values in {0}", _whole_but_not_zero, two_values)
    yield EdgeCase("ties", "equal values show which of them an operator prefers", tied)
    halves = each(floats, "there are exact halves in {0}", _halves)
    yield EdgeCase("halves", "they show which way an operator rounds", halves)
    zeros = each(numbers, "there are exact zeros in {0}", sprinkled(0))
    zeros += each(numbers, "a row of {0} is all zero", first_row(0), is_whole=True)
    zeros += each(numbers, "later rows of {0} are all zero", _later_rows_zero, is_whole=True)
    zeros += each(numbers, "{0} {1} all zero", filled(0), is_whole=True)
    yield EdgeCase("zeros", "padding, silence and missing features are exact zeros", zeros)


def _ends(space: InputSpace) -> EdgeCase:
    floats = space.ports("float")
    ends = [
        attempt
        for port, (low, high) in space.feeds.ranges.items()
        if port in floats
        for attempt in each(
            [port], "{0} reaches the ends of its range", sprinkled(low, high - 1e-6 * (high - low))
        )
    ]
    return EdgeCase("ends of the range", "ranges says that they occur", ends[:MOST_ALONE])


def redrawn(space: InputSpace) -> EdgeCase:
    def noise(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return random.normal(array.mean(), array.std() or 1, array.shape)

    floats = space.free_ports("float")
    attempts = each(floats, "there are other values of the usual size in {0}", noise, noise)
    return EdgeCase("more samples", "the recorded values may leave a channel asleep", attempts)


def positive(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return np.abs(array)


def negative(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return -np.abs(array)


def _whole_but_not_zero(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return (
        np.where(array < 0, np.floor(array), np.floor(array) + 1)
        if array.dtype.kind == "f"
        else array // 50 * 2 + 1
    )


def _halves(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Some stay close to the ordinary values, in case the user's range is narrow."""
    return np.floor(array * random.choice([1, 3], array.shape)) + 0.5


def two_values(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return random.choice(random.choice(array.reshape(-1), 2), array.shape)


def _later_rows_zero(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
    """Every other run of elements along the last axis. A recurrent layer then meets them with a state."""
    result = array.copy()
    if array.ndim > 1:
        result[..., 1::2, :] = 0
    return result

"""Unusual indices, positions and labels that any real data may hold."""

from collections.abc import Iterator

import numpy as np

from onnxlab.inputs.generate import integer_range
from onnxlab.verdict.search.edge_cases import EdgeCase, each, sprinkled
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies.values import two_values


def edges(space: InputSpace) -> Iterator[EdgeCase]:
    ways = (two_values, _one_value) if space.is_cheap else (two_values,)
    repeated = each(space.ports("index"), "an index is repeated in {0}", *ways)
    yield EdgeCase("repeated indices", "a scatter may add them up or overwrite them", repeated)
    late = []
    for port in space.ports("position"):
        if (spec := space.feeds.specs[port]).bounds:
            last = integer_range(spec, space.sizes)[1] - 1
            late += each([port], "{0} reaches the last position", lambda a, _, n=last: a - a.max() + n)  # type: ignore[misc]
        late += each([port], "the rows of {0} start at different positions", _staggered)
    yield EdgeCase("late positions", "generation goes on, and a batch holds texts of several lengths", late)
    unknown = each(space.ports("text"), "there is an empty or unknown string in {0}", _unknown_words)
    unknown += each(space.ports("category"), "there is an unknown category in {0}", _unknown_category)
    yield EdgeCase("unknown labels", "data holds labels that training never saw", unknown)


def _one_value(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return np.full(array.shape, random.choice(array.reshape(-1)))


def _staggered(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return array + random.integers(1, 20, (*array.shape[:-1], 1))


def _unknown_words(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    result = array.copy()
    places = random.choice(array.size, min(array.size, 3), replace=False)
    result.flat[places] = random.permutation(["", "Unheard of", str(array.flat[0]).swapcase()])[
        : len(places)
    ].tolist()
    return result


def _unknown_category(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return sprinkled(int(array.max()) + 97)(array, random)

"""What an edge is made of: attempts, each of which changes some sizes or values of an ordinary sample."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from onnxlab.graph.ports import Port

# Ordinary values in, unusual ones out. Numbers are float64 or int64 on both ends.
Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]

# What a difference on an edge case means: a mismatch on a `real` one, and a warning on a `doubtful` one.
# On an `undefined` one, such as a row with nothing to attend to, any finite answer is as good as another.
Standing = Literal["real", "undefined", "doubtful"]

MOST_ALONE = 4  # dimensions or inputs that an edge case tries one at a time


@dataclass(frozen=True)
class Attempt:
    """One sample of an edge."""

    when: str  # completes "they differ when …"; {0} stands for what was changed, and {1} for "is" or "are"
    changes: Mapping[Port, Change] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    replaced: Mapping[Port, Any] = field(default_factory=dict)  # values that are no tensors, such as None
    beside: Mapping[str, int] = field(default_factory=dict)  # sizes that only keep the sample small
    leaves_bounds: bool = False  # whether indices may go beyond what their consumers are known to take
    is_whole: bool = False  # whether `when` holds only if every changed element stays changed
    is_just_large: bool = False  # whether any smaller size that shows the difference would do as well

    def parts(self) -> list["Attempt"]:
        """The same change to one input or dimension at a time, if there are several."""
        if len(self.changes) + len(self.sizes) + len(self.replaced) < 2:
            return []
        bare = replace(self, changes={}, sizes={}, replaced={})
        return [
            *(replace(bare, changes={port: change}) for port, change in self.changes.items()),
            *(replace(bare, sizes={name: size}) for name, size in self.sizes.items()),
            *(replace(bare, replaced={port: value}) for port, value in self.replaced.items()),
        ]


ORDINARY = Attempt("other ordinary values are drawn")


@dataclass(frozen=True)
class EdgeCase:
    """A kind of unusual input, and a row of the `edges` table."""

    name: str
    why: str
    attempts: Sequence[Attempt]
    standing: Standing = "real"
    is_extreme: bool = False  # whether float16 or quantized models cannot be expected to follow it


def each(ports: Iterable[Port], when: str, *changes: Change, **flags: Any) -> list[Attempt]:
    """An attempt for each change, made to all of these inputs at once. `flags` are fields of `Attempt`."""
    ports = list(ports)
    return [Attempt(when, dict.fromkeys(ports, change), **flags) for change in changes if ports]


def filled(value: float) -> Change:
    return lambda array, _: np.full(array.shape, value)


def scaled(factor: float) -> Change:
    return lambda array, _: array * factor


def shifted(offset: float) -> Change:
    return lambda array, _: array + offset


def sprinkled(*values: float, share: float = 0.3) -> Change:
    """A share of the elements take these values in turn, at random places. Each is used if there is room."""

    def change(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
        result = array.astype(np.result_type(array, np.array(values)))
        count = min(array.size, max(len(values), round(share * array.size)))
        # Assigning to `flat` repeats the values as often as it takes.
        result.flat[random.choice(array.size, count, replace=False)] = random.permutation(values)
        return result

    return change


def first_row(value: float) -> Change:
    """The first run of elements along the last axis takes a value."""

    def change(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
        result = array.astype(np.result_type(array, value))
        result[(slice(0, 1),) * (array.ndim - 1)] = value
        return result

    return change


def literal(text: str) -> str:
    """Text that may stand in `Attempt.when` as it is."""
    return text.replace("{", "{{").replace("}", "}}")

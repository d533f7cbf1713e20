"""The options of `compare`, checked once."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.inputs.feeds import FILLS
from onnxlab.inputs.user import Inputs
from onnxlab.runners import Runtime
from onnxlab.wording import quoted

Tolerance = float | Mapping[str, float] | None
Metric = Callable[[np.ndarray, np.ndarray], float]

DEFAULT_SAMPLES = 3
DEFAULT_TIMEOUT = 600.0  # seconds for each load and each run
DEFAULT_BUDGET = 1 << 30  # bytes of inner tensors held at once


@dataclass(frozen=True)
class Tolerances:
    atol: Tolerance = None
    rtol: Tolerance = None
    max_rel_l2: Tolerance = None
    min_cosine: Tolerance = None

    def check(self, outputs: Collection[str]) -> "Tolerances":
        for option in (field.name for field in fields(self)):
            given = getattr(self, option)
            low, high = (-1, 1) if option == "min_cosine" else (0, math.inf)
            for name, limit in given.items() if isinstance(given, Mapping) else [(None, given)]:
                if name is not None and name not in outputs:
                    raise OptionError(
                        f"{option} names {name!r}, which is no output. Use {quoted([*outputs])}."
                    )
                if limit is not None and not (isinstance(limit, Real) and low <= float(limit) <= high):
                    raise OptionError(f"{option} is {limit!r}. Give a number from {low} to {high}.")
        return self

    def of(self, option: str, names: Sequence[str | None]) -> float | None:
        """One tolerance for an output, which a dict may call by either side's name."""
        given = getattr(self, option)
        if isinstance(given, Mapping):
            return next((given[name] for name in names if name in given), None)
        return given


@dataclass(frozen=True)
class Options:
    inputs: Inputs | None
    seed: int
    samples: int | None
    dims: Mapping[str, int]
    ranges: Mapping[str, tuple[float, float]]
    fill: str
    outputs: Sequence[str] | None
    names: Mapping[str, str]
    metrics: Mapping[str, Metric]
    timeout: float | None
    runtime_a: Runtime
    runtime_b: Runtime | None  # None: as A's default, and after a match also fully optimised
    memory_budget: int

    def __post_init__(self) -> None:
        self._need("seed", _whole(self.seed, 0), "a whole number from 0")
        self._need("samples", self.samples is None or _whole(self.samples, 1), "a whole number from 1")
        self._need("fill", self.fill in FILLS, f"one of {quoted(FILLS)}")
        self._need("timeout", self.timeout is None or _positive(self.timeout), "seconds above 0, or None")
        self._need("memory_budget", _positive(self.memory_budget), "a number of bytes above 0")
        self._need("outputs", self.outputs is None or len(self.outputs) > 0, "a list of output names")
        self._need("runtime_a", isinstance(self.runtime_a, Runtime), "an onnxlab.Runtime")
        self._need("runtime_b", isinstance(self.runtime_b, Runtime | None), "an onnxlab.Runtime")
        for option in ("dims", "ranges", "names", "metrics"):
            self._need(option, isinstance(getattr(self, option), Mapping), "a dict by name")
        self._need("metrics", all(map(callable, self.metrics.values())), "functions of two arrays, by name")

    def _need(self, option: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise OptionError(f"{option} is {getattr(self, option)!r}. Give {wanted}.")


def _whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def _positive(value: Any) -> bool:
    return isinstance(value, Real) and float(value) > 0

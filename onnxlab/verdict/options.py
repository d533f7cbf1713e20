"""The options of `compare`, checked once."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import FILLS
from onnxlab.inputs.prompts import check_tokenizer
from onnxlab.metrics.scores import BUILT_IN, DEFAULT_THRESHOLD, Score
from onnxlab.runners import Runtime
from onnxlab.runners.settings import as_runtime
from onnxlab.verdict.judging.requirements import Requirement
from onnxlab.wording import quoted, suggest

Tolerance = float | Mapping[str, float] | None
Metric = Callable[[np.ndarray, np.ndarray], float]
Metrics = Mapping[str, Metric] | Sequence[str | Mapping[str, Metric]] | str

DEFAULT_SAMPLES = 3
DEFAULT_TIMEOUT = 600.0  # seconds for each load and each run
DEFAULT_BUDGET = 1 << 30  # bytes of inner tensors held at once
MOST_STEPS = 100_000  # of one sample, each of which leaves its figures in memory


@dataclass(frozen=True)
class Tolerances:
    """The user's limits on the error. None leaves the default in force."""

    atol: Tolerance = None
    rtol: Tolerance = None
    max_rel_l2: Tolerance = None
    min_cosine: Tolerance = None

    def check(self, outputs: Sequence[Port] | None) -> "Tolerances":
        """`outputs` is None while their names are not known."""
        for option in (field.name for field in fields(self)):
            given = getattr(self, option)
            low, high = (-1, 1) if option == "min_cosine" else (0, math.inf)
            for name, limit in given.items() if isinstance(given, Mapping) else [(None, given)]:
                if name is not None and outputs is not None:
                    called(outputs, name, option)
                if limit is not None and not (isinstance(limit, Real) and low <= float(limit) <= high):
                    raise OptionError(f"{option} is {limit!r}. Give a number from {low} to {high}.")
        return self

    def of(self, option: str, port: Port) -> float | None:
        return look_up(getattr(self, option), port)


@dataclass(frozen=True)
class Options:
    """What to feed and how to run. It holds neither the user's data nor a client, so it can be pickled."""

    seed: int
    samples: int | None
    dims: Mapping[str, int]
    ranges: Mapping[str, tuple[float, float]]
    fill: str
    search: bool | int | None  # None: the user said nothing of it, but chose what is fed
    batch_size: int | None
    labels: str | None
    outputs: Sequence[str] | None
    names: Mapping[str, str]
    metrics: Mapping[str, Metric | Score]
    timeout: float | None
    runtime_a: Runtime | None
    runtime_b: Runtime | None
    memory_budget: int
    steps: int | bool | None  # how many tokens to generate; True for a stream
    state: Mapping[str, str] | None
    tokenizer: Any
    class_axis: int | Mapping[str, int] | None = None
    threshold: float = DEFAULT_THRESHOLD
    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for option in ("runtime_a", "runtime_b"):
            object.__setattr__(self, option, as_runtime(getattr(self, option)))
        self._need("seed", _whole(self.seed, 0), "a whole number from 0")
        self._need("samples", self.samples is None or _whole(self.samples, 1), "a whole number from 1")
        self._need("fill", self.fill in FILLS, f"one of {quoted(FILLS)}")
        self._need(
            "search", self.search is None or _whole(self.search, 0), "True, False, or the most samples to add"
        )
        self._need("batch_size", self.batch_size is None or _whole(self.batch_size, 1), "a number of rows")
        self._need("labels", isinstance(self.labels, str | None), "the name of an entry of inputs")
        self._need("timeout", self.timeout is None or _positive(self.timeout), "seconds above 0, or None")
        self._need("memory_budget", _positive(self.memory_budget), "a number of bytes above 0")
        self._need("outputs", self.outputs is None or len(self.outputs) > 0, "a list of output names")
        self._need(
            "runtime_a", isinstance(self.runtime_a, Runtime | None), "an onnxlab.Runtime or an engine's name"
        )
        self._need(
            "runtime_b", isinstance(self.runtime_b, Runtime | None), "an onnxlab.Runtime or an engine's name"
        )
        is_steps = self.steps is None or (_whole(self.steps, 1) and self.steps <= MOST_STEPS)
        self._need("steps", is_steps, f"a number of tokens from 1 to {MOST_STEPS:,}, or True for a stream")
        entries = [*self.state, *self.state.values()] if isinstance(self.state, Mapping) else [self.state]
        is_state = self.state is None or (
            isinstance(self.state, Mapping) and all(isinstance(each, str) for each in entries)
        )
        self._need("state", is_state, "a dict from each output's name to that of the input which it feeds")
        self._need(
            "labels", not (self.labels and self.generates), "none: A's tokens are the reference for steps"
        )
        if self.tokenizer is not None:
            check_tokenizer(self.tokenizer)
        axes = self.class_axis.values() if isinstance(self.class_axis, Mapping) else [self.class_axis]
        are_axes = all(each is None or (_whole(each, -32) and each != 0) for each in axes)
        self._need("class_axis", are_axes, "an axis after the rows', such as 1 or -1, or a dict by output")
        self._need(
            "threshold", isinstance(self.threshold, Real) and math.isfinite(self.threshold), "a number"
        )
        for option in ("preprocess", "postprocess"):
            self._need(option, (given := getattr(self, option)) is None or callable(given), "a function")
        for option in ("dims", "ranges", "names"):
            self._need(option, isinstance(getattr(self, option), Mapping), "a dict by name")

    @property
    def generates(self) -> bool:
        """Whether each sample is a prompt."""
        return self.steps is not None and self.steps is not True

    @property
    def as_deployed(self) -> bool:
        """Without a `Runtime`, both sides run as in a plain session, and are also checked unoptimized."""
        return self.runtime_a is None and self.runtime_b is None

    def _need(self, option: str, holds: bool, wanted: str) -> None:
        if not holds:
            shown = repr(getattr(self, option))[:200]
            raise OptionError(f"{option} is {shown}. Give {wanted}.")


def is_called(port: Port, name: str) -> bool:
    """Whether a name or a glob means this output, by either side's name for it."""
    return name in (port.a, port.b) or any(each and fnmatchcase(each, str(name)) for each in (port.a, port.b))


def called(ports: Sequence[Port], name: str, option: str, remedy: str = "") -> list[Port]:
    """The outputs that an option means. A name of A's wins over one of B's, and both over a glob."""
    for found in (
        [port for port in ports if port.a == name],
        [port for port in ports if port.b == name],
        [port for port in ports if is_called(port, name)],
    ):
        if found:
            return found
    known = quoted([port.name for port in ports])
    raise OptionError(f"{option} names {name!r}, which is no output. Use {known}{remedy}.")


def look_up(given: Any, port: Port) -> Any:
    """An option's value for one output. In a dict, its own name wins over a glob, and the first glob wins."""
    if not isinstance(given, Mapping):
        return given
    names = (name for name in (port.a, port.b, *given) if name and name in given and is_called(port, name))
    return next((given[name] for name in names), None)


def chosen_metrics(
    metrics: Metrics | None, required: Sequence[Requirement], has_labels: bool
) -> dict[str, Metric | Score]:
    """The metrics that were asked for, and those that the requirements and the labels call for."""
    chosen: dict[str, Metric | Score] = {}
    for item in metrics if isinstance(metrics, list | tuple) else [metrics or {}]:
        if isinstance(item, str):
            chosen[item] = _built_in(item, "metrics", has_labels, ())
        elif isinstance(item, Mapping) and all(map(callable, item.values())):
            chosen |= item
        else:
            raise OptionError(
                f"metrics is {metrics!r}. Give names from {quoted(list(BUILT_IN))}, or a dict by name of "
                "functions of two arrays."
            )
    for name in (each.metric for each in required if each.metric not in chosen):
        chosen[name] = _built_in(name, "require", has_labels, chosen)
    for each in required:
        if isinstance(score := chosen[each.metric], Score) and score.is_share and each.limit > 1:
            raise OptionError(
                f"require holds '{each}', but a share is at most 1. Write {each.limit:g}% for per cent."
            )
    if has_labels and not any(isinstance(each, Score) and each.needs_labels for each in chosen.values()):
        chosen |= {name: score for name, score in BUILT_IN.items() if score.needs_labels}
    return chosen


def _built_in(name: str, option: str, has_labels: bool, own: Collection[str]) -> Score:
    if name not in BUILT_IN:
        known = list(dict.fromkeys([*BUILT_IN, *own]))
        raise OptionError(
            f"{option} names {name!r}, which is no metric.{suggest(name, known)} Use {quoted(known, 20)}."
        )
    if BUILT_IN[name].needs_labels and not has_labels:
        raise OptionError(f"The metric {name!r} needs the right classes. Name their entry with labels=.")
    return BUILT_IN[name]


def _whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def _positive(value: Any) -> bool:
    return isinstance(value, Real) and float(value) > 0

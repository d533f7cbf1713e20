"""`profile`, and its result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from onnxlab import progress
from onnxlab.alignment import align
from onnxlab.comparing import is_reference, prepare
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import ModelLike, as_model
from onnxlab.profiling import measuring, tables
from onnxlab.profiling.measuring import RUNS_FOR_INTERVAL, Spread
from onnxlab.profiling.node_times import node_times
from onnxlab.runners import Run, Runtime
from onnxlab.runners.pool import borrow
from onnxlab.runners.settings import as_runtime
from onnxlab.views.report import Part, Picture, Remark, Reported, Section, Sentence, Table
from onnxlab.views.tables import frame
from onnxlab.wording import count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The options of `compare` that say what is fed, and so apply to a profile too.
FEEDING = (
    "inputs",
    "seed",
    "dims",
    "ranges",
    "fill",
    "names",
    "batch_size",
    "labels",
    "timeout",
    "preprocess",
    "tokenizer",
    "state",
)
_SHOWN = 10  # rows
_NOISE = 0.02  # Two loads of one model differ by about this much, whatever the interval says.


def profile(
    a: ModelLike, b: ModelLike | None = None, *, runs: int | None = None, **options: Any
) -> "Profile":
    """Time one model, or two in turns, and say where the time goes.

    Args:
        a: The model to time, or the reference.
        b: The model to hold against it.
        runs: How often to run each. By default, as often as fits into two seconds, and at least 11 times.
            Fewer than 6 runs give times, but no interval and no ratio.
        **options: Those of `compare` that choose the first sample and the runtime, such as `inputs`, `dims`
            and `runtime_b`. A runtime that is not given is fully optimized, as people deploy it.

    Raises:
        OptionError: An option does not fit, or one side is no ONNX model.
        RunError: A model does not run on the sample.
        ModelError: The temporary folder has no room for the optimized model.

    Example:
        >>> speed = profile("model.onnx", "int8.onnx", dims={"batch": 1, "sequence": 128})
        >>> speed.reason, speed.regions.head()
    """
    if is_reference(a) or is_reference(b):
        raise OptionError("profile reads ONNX Runtime's node times, so it needs ONNX models.")
    if runs is not None and not (isinstance(runs, Integral) and runs > 0):
        raise OptionError(f"runs is {runs!r}. Give a whole number from 1.")
    model_a = as_model(a)
    model_b = model_a if b is None else as_model(b)
    runtimes = {name: as_runtime(options.get(name)) or Runtime("all") for name in ("runtime_a", "runtime_b")}
    with progress.shown():
        target = prepare(
            model_a, model_b, **options | runtimes | {"samples": 1, "search": False, "client": None}
        )
        (trial,) = target.trials
        for letter, error in trial.sample.errors.items():
            raise RunError(f"{letter} cannot be timed, as it fails: {error}. Set dims, or pass inputs.")
        sides = [
            Run(model_a, runtimes["runtime_a"], trial.feed.a, {}),
            Run(model_b, runtimes["runtime_b"], trial.feed.b, {}),
        ]
        sides = sides[:1] if b is None else sides
        with borrow(target.pair.options.timeout) as worker:
            rounds = measuring.whole_runs(worker, sides, runs)
            spreads = [Spread.of(each) for each in rounds]
            times = [
                node_times(worker, side, spread.median) if side.runtime.is_built_in else {}
                for side, spread in zip(sides, spreads, strict=True)
            ]
        alignment = align(model_a, model_b)
        nodes = tables.nodes(alignment, times, [spread.median for spread in spreads])
    untimed = [letter for letter, side in zip("AB", sides, strict=False) if not side.runtime.is_built_in]
    nodes = nodes.assign(**{f"ms_{letter.lower()}": np.nan for letter in untimed})
    subject = Subject.of(model_a, model_b, options | {"runs": runs})
    sources = (subject.a, subject.b)[: len(sides)]
    summary = [
        (source.name, *spread, side.model.size)
        for source, spread, side in zip(sources, spreads, sides, strict=True)
    ]
    ratio = None if b is None else Spread.of(np.divide(rounds[0], rounds[1]).tolist())
    reason = _reason(spreads, ratio, len(rounds[0]), trial.sample.sizes)
    return Profile(
        frame(summary, tables.SUMMARY),
        nodes,
        tables.regions(nodes, alignment),
        tables.by_block(nodes),
        reason,
        math.inf if untimed else _noise(spreads, ratio),
        subject,
        untimed,
    )


def _is_clear(speed_up: Spread) -> bool:
    """Whether one model is the faster. Without an interval, neither is."""
    return speed_up.low - _NOISE > 1 or speed_up.high + _NOISE < 1


def _noise(spreads: list[Spread], speed_up: Spread | None) -> float:
    """A part of a model is timed on fewer runs than the whole, so it is known no better."""
    if speed_up is None or not _is_clear(speed_up):
        return math.inf
    return sum((each.high - each.low) / 2 + _NOISE * each.median for each in spreads)


def _reason(spreads: list[Spread], speed_up: Spread | None, runs: int, sizes: str) -> str:
    how = count(runs, "run") + (f" with {sizes}" if sizes else "")
    if runs < RUNS_FOR_INTERVAL:
        took = " against ".join(f"{each.median:.3g} ms" for each in reversed(spreads))
        lead, aim = ("A run", "give an interval") if speed_up is None else ("B", "tell which is faster")
        return f"{lead} took {took} ({how}). It takes at least {RUNS_FOR_INTERVAL} runs to {aim}."
    if speed_up is None:
        (time,) = spreads
        return f"A run takes {time.median:.3g} ms (95% interval {time.low:.3g} to {time.high:.3g}; {how})."
    times = f"{spreads[1].median:.3g} ms against {spreads[0].median:.3g} ms"
    if not _is_clear(speed_up):
        interval = f"B runs at {speed_up.low - _NOISE:.2f} to {speed_up.high + _NOISE:.2f} times A's speed"
        return f"Noise hides any difference: {interval} ({times}; {how})."
    word, ratio = (
        ("faster", speed_up)
        if speed_up.median > 1
        else ("slower", Spread(1 / speed_up.median, 1 / speed_up.high, 1 / speed_up.low))
    )
    interval = f"95% interval {ratio.low:.2f}× to {ratio.high:.2f}×"
    return f"B is {ratio.median:.2f}× {word}: {times} ({interval}; {how})."


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Reported):
    """How long each model takes, and where. Made by `profile`.

    Attributes:
        summary: A row per model, with the median time of a run and its 95% interval.
        nodes: A row per node, or pair of nodes, that took time.
        regions: A row per region of the diff, the largest change in time first.
        blocks: A row per block, parents included.
        reason: The ratio of the two times with its spread, in one sentence.
        noise_ms: A smaller change in a part's time means nothing. Infinite if neither model is the faster.
    """

    summary: pd.DataFrame
    nodes: pd.DataFrame
    regions: pd.DataFrame
    blocks: pd.DataFrame
    reason: str
    noise_ms: float
    _subject: Subject
    _untimed: Sequence[str] = ()  # the sides without node times

    def plot(self) -> "Figure":
        """Each model's time by operator, the most costly first."""
        from onnxlab.views.timing import timing_plot

        nodes = self.nodes
        times = nodes.groupby(nodes.op_a.fillna(nodes.op_b))[["ms_a", "ms_b"]].sum(min_count=1)
        times = times.loc[times.max(axis=1).nlargest(_SHOWN).index]
        return timing_plot(times, times.index.tolist(), "Time by operator")

    def _describe(self, full: bool) -> Iterator[Part]:
        yield Sentence("Speed", self.reason)
        yield Section("Whole runs", [Table(self.summary)])
        if self._untimed:
            yield Remark(f"{' and '.join(self._untimed)} ran on an engine that does not time single nodes.")
        if len(self._untimed) == len(self.summary):
            return
        yield Picture(self.plot, "Time by operator")
        changes = self.regions[(self.regions.ms_b - self.regions.ms_a).abs() > self.noise_ms]
        if has_regions := self.regions.region.notna().any() and not self._untimed:
            found = Table(changes, _SHOWN, _SHOWN) if len(changes) else Remark("None exceeds the noise.")
            yield Section("Largest changes in time", [found])
        if changes.empty or not has_regions:
            nodes = self._without_b(self.nodes[["name_a", "op_a", "block", "ms_a", "ms_b"]])
            yield Section("Slowest nodes", [Table(nodes, _SHOWN, _SHOWN)])
        if full:
            blocks = self._without_b(self.blocks)
            yield Section.of_table("Blocks", Table(blocks, rows_in_full=len(blocks)), folded=True)

    def _title(self) -> str:
        return f"Speed of {self._subject.title}"

    def _closing(self) -> Iterator[Part]:
        yield self._subject.reproduction("profile")

    def _without_b(self, table: pd.DataFrame) -> pd.DataFrame:
        return table if len(self.summary) > 1 else table.drop(columns="ms_b")

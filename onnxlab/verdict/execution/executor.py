"""Run both sides on one feed."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from onnx import ModelProto

from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import measure
from onnxlab.runners import Crash, Runtime, Timeout
from onnxlab.runners.function import FunctionRunner
from onnxlab.runners.ort.session import OrtRunner
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict import output_stats
from onnxlab.verdict.changes import Body
from onnxlab.verdict.execution import branch_coverage, float16, seeding
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.options import Tolerances
from onnxlab.verdict.output_stats import Context
from onnxlab.verdict.pair import Letter, Side
from onnxlab.verdict.records import Outputs, Reading, Sample, Trial
from onnxlab.verdict.referee import noise
from onnxlab.wording import count, quote

# An `ordinary` sample is also run in real float16. On an `edge`, a function may raise. For a `glance` at an
# edge, random operators carry on from the last run, which spares loading the models again.
Purpose = Literal["ordinary", "edge", "glance", "deployed"]

_LONGEST_BURST = 16  # samples
_QUICK_SECONDS = 0.5  # A burst that takes longer would hold back the progress, and much memory.
_Maker = Callable[[Model], Model | ModelProto]
_Result = TypeVar("_Result")
_NO_BODIES: frozenset[Body] = frozenset()  # shared, since each new one would add to every sample's record


class Task(NamedTuple):
    """One sample to run."""

    number: int
    feed: Feed
    context: Context
    draw: int = 0  # picks the seeds of the random operators
    purpose: Purpose = "ordinary"
    outputs_a: Outputs | None = None  # if they are known already


class _Ran(NamedTuple):
    """What both sides made of a task."""

    task: Task
    a: Outputs
    b: Outputs
    errors: dict[Letter, str]
    timed_out: bool


class Executor(Protocol):
    """Whatever runs tasks: this process, or a cluster."""

    def execute(self, task: Task) -> Trial: ...

    def execute_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        """The trials of ordinary tasks in their order, of which only a few are held at a time."""


class LocalExecutor:
    """Keeps the models loaded in one worker. It also watches whether the given `bodies` ever run."""

    def __init__(self, criteria: Criteria, bodies: Collection[Body], worker: Worker) -> None:
        self._criteria, self._pair, self._worker = criteria, criteria.pair, worker
        self._defaults = Criteria(self._pair, Tolerances())
        self._unvisited = set(bodies)
        self._seeder = seeding.Seeder(self._pair)
        self._runners: dict[tuple[Letter, str], OrtRunner] = {}
        self._loaded_for: int | None = None  # the draw that the sessions of random models were seeded with
        self._burst_size = 1

    def execute_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        """Quick samples go in bursts, since a trip to the worker costs a tenth of a small model's run."""
        waiting = iter(tasks)
        while burst := list(itertools.islice(waiting, self._burst_size)):
            start = time.monotonic()
            yield from map(self._read, self._run_together(burst) or map(self._run_both, burst))
            is_quick = time.monotonic() - start < _QUICK_SECONDS
            self._burst_size = min(2 * self._burst_size, _LONGEST_BURST) if is_quick else 1

    def execute(self, task: Task) -> Trial:
        return self._read(self._run_both(task))

    def _run_together(self, tasks: Sequence[Task]) -> list[_Ran] | None:
        """None if the tasks must run one by one, which also tells on which of them a model fails."""
        for_a, for_b = (
            self._runners.get((each.letter, each.runtime.optimization)) for each in self._pair.sides
        )
        if len(tasks) == 1 or self._seeder.draws or not (for_a and for_b):
            return None
        try:
            in_a = for_a.run_each([task.feed.a for task in tasks])
            in_b = for_b.run_each([task.feed.b for task in tasks])
        except RunError:
            return None
        return [_Ran(task, a, b, {}, False) for task, a, b in zip(tasks, in_a, in_b, strict=True)]

    def _run_both(self, task: Task) -> _Ran:
        self._reseed(task)
        outputs: dict[Letter, Outputs] = {"A": task.outputs_a or {}, "B": {}}
        errors: dict[Letter, str] = {}
        timed_out = False
        sides = self._pair.sides if task.outputs_a is None else (self._pair.b,)
        for side in sides:
            try:
                outputs[side.letter] = self._run(side, task, errors)
            except Timeout as error:
                errors, timed_out = {side.letter: str(error)}, True
                break
        return _Ran(task, outputs["A"], outputs["B"], errors, timed_out)

    def _read(self, ran: _Ran) -> Trial:
        task, a, b, errors, timed_out = ran
        spoilt, overflow, notes = None, "", list(self._surplus())
        if task.purpose == "ordinary" and not errors and self._may_overflow:
            try:
                spoilt, overflow = self._in_float16(task, a, b)
            except RunError as error:
                notes.append(f"B could not be run in real float16, so an overflow may be hidden: {error}")
        readings = output_stats.read(self._criteria, a, spoilt or b, task.context)
        sample = Sample(
            task.number,
            readings | self._with_noise(task, a, readings),
            errors,
            timed_out,
            fed=tuple(output_stats.fed(task.feed)) if task.purpose == "ordinary" else (),
            rows=task.context.rows,
            overflow=overflow,
            visited=self._visited(task, errors),
            notes=tuple(notes),
        )
        return Trial(sample, task.feed, a, b, spoilt, task.context.labels, task.draw)

    def _run(self, side: Side, task: Task, errors: dict[Letter, str]) -> Outputs:
        """The outputs; or none, and an entry in `errors`. A model that cannot be loaded raises."""
        feed = _feed(side, task)
        if side.stand_in is not None:
            try:
                # NumPy's warnings about the search's NaNs and overflows would only puzzle the user.
                with np.errstate(all=None if task.purpose == "ordinary" else "ignore"):
                    return side.stand_in.run(feed)
            except Exception as error:  # the user's own code
                if task.purpose == "ordinary":
                    raise
                errors[side.letter] = f"{type(error).__name__}: {str(error)[:300].rstrip('.')}"
                return {}
        is_deployed = task.purpose == "deployed"
        runtime = replace(side.runtime, optimization="all") if is_deployed else side.runtime
        runner = self._runner(side, runtime.optimization, task.draw, lambda model: model, runtime)
        if not is_deployed:  # If only the optimizers keep B from loading, that is a finding and no error.
            _twice(lambda: runner.load(f"{side.letter} ({side.model.name})"))
        try:
            return _twice(lambda: runner.run(feed))
        except Timeout:
            raise
        except RunError as error:
            errors[side.letter] = str(error).rstrip(".")
            return {}

    def _runner(self, side: Side, form: str, draw: int, make: _Maker, runtime: Runtime) -> OrtRunner:
        if (key := (side.letter, form)) not in self._runners:
            model = make(self._seeder.model(side, draw))
            self._runners[key] = OrtRunner(self._worker, model, runtime, reusable=not self._seeder.draws)
        return self._runners[key]

    def _reseed(self, task: Task) -> None:
        """Models that draw random numbers get new sessions, so that no sample depends on earlier ones."""
        if self._seeder.draws and not (task.purpose == "glance" and self._loaded_for == task.draw):
            while self._runners:
                self._runners.popitem()[1].close()
            self._loaded_for = task.draw

    def _surplus(self) -> Iterator[str]:
        for side in self._pair.sides:
            if isinstance(side.stand_in, FunctionRunner) and (surplus := side.stand_in.surplus):
                yield f"{side.letter} returns {count(surplus, 'more result')} than the model has outputs."

    @cached_property
    def _may_overflow(self) -> bool:
        a, b = self._pair.sides
        is_one_model = self._pair.has_two_graphs and a.runtime == b.runtime and a.model.proto == b.model.proto
        return self._uses_float16(b) and not is_one_model

    def _uses_float16(self, side: Side) -> bool:
        precisions = self._pair.precisions_of(side).values()
        return side.is_onnx and any("float16" in precision.floats for precision in precisions)

    def _in_float16(self, task: Task, a: Outputs, b: Outputs) -> tuple[Outputs | None, str]:
        """B's outputs in real float16 and what went wrong there, if an overflow spoils them."""
        ports = [port for port in self._pair.outputs if port.a in a and port.b in b]
        held = self._run_altered(self._pair.b, task, "float16", float16.held)
        changed = [port for port in ports if float16.differs_grossly(b[port.b or ""], held[port.b or ""])]
        if changed and self._uses_float16(self._pair.a):  # An overflow that A shares is no difference.
            held_a = self._run_altered(self._pair.a, task, "float16", float16.held)
            changed = [p for p in changed if float16.differs_grossly(held_a[p.name], held[p.b or ""])]
        if not changed:
            return None, ""
        model = self._seeder.model(self._pair.b, task.draw)
        sums = self._run_altered(self._pair.b, task, "float16 sums", float16.with_sums)
        if name := float16.first_overflow(model, sums):
            return held, f"{quote(name)} overflows"
        is_lost = any(measure(b[port.b or ""], held[port.b or ""]).unmatched for port in changed)
        return (held, "a tensor overflows") if is_lost else (None, "")

    def _with_noise(self, task: Task, a: Outputs, readings: dict[Port, Reading]) -> dict[Port, Reading]:
        """The readings that A's own rounding may explain."""
        near = {
            port: each
            for port, each in readings.items()
            if noise.may_explain(each, self._defaults.limits(port, each))
        }
        side = self._pair.a
        is_repeatable = task.purpose != "glance" or not self._seeder.draws
        if near and is_repeatable and side.is_onnx and noise.sums(side.model):
            with suppress(RunError):  # Then nothing is excused, which is the safe side to err on.
                shaken = self._run_altered(side, task, "shaken", noise.shaken)
                return {port: noise.with_noise(near[port], a[port.name], shaken[port.name]) for port in near}
        return {}

    def _run_altered(self, side: Side, task: Task, form: str, make: _Maker) -> Outputs:
        """Run the `form` that `make` gives a model. No optimizer may undo it."""
        runner = self._runner(side, form, task.draw, make, replace(side.runtime, optimization="none"))
        return _twice(lambda: runner.run(_feed(side, task)))

    def _visited(self, task: Task, errors: Collection[Letter]) -> frozenset[Body]:
        """The watched bodies that this task is the first to run."""
        found = set()
        for side in self._pair.sides:
            watched = {body for body in self._unvisited if body.side == side.letter}
            if watched and side.letter not in errors and "A" not in errors:
                with suppress(RunError):  # Then they count as never run, which is the safe side to err on.
                    *_, report = self._run_altered(side, task, "visits", branch_coverage.reporting).values()
                    idle = branch_coverage.idle(self._seeder.model(side, task.draw), report)
                    found |= {body for body in watched if body.path not in idle}
        self._unvisited -= found
        return frozenset(found) or _NO_BODIES


def _feed(side: Side, task: Task) -> Outputs:
    return task.feed.a if side.letter == "A" else task.feed.b


def _twice(action: Callable[[], _Result]) -> _Result:
    """The worker may have been killed from outside, so a crash counts only when it happens again."""
    try:
        return action()
    except Crash:
        return action()

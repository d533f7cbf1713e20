"""Run both sides on one feed."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np
from onnx import ModelProto

from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import measure
from onnxlab.runners import ModelRunner, OutOfMemory, Runtime, Timeout, Unavailable, retry_after_crash
from onnxlab.runners.function import FunctionRunner
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict import output_stats
from onnxlab.verdict.changes import Body, Changes
from onnxlab.verdict.execution import branch_coverage, float16, seeding
from onnxlab.verdict.execution.shared_runs import Member
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.options import DEFAULT_SAMPLES
from onnxlab.verdict.pair import Letter, Side
from onnxlab.verdict.records import Context, Outputs, Sample, Trial
from onnxlab.verdict.referee.referee import Referee, is_gross
from onnxlab.verdict.steps import sequences, tracing
from onnxlab.verdict.steps.sequences import Generation, Length, Stream
from onnxlab.verdict.steps.stepping import Stepper
from onnxlab.verdict.tasks import postprocess
from onnxlab.wording import count, quote

# An `ordinary` sample is also run in real float16, and so is a `candidate` for B on one. On an `edge`, a
# function may raise. For a `glance` at an edge, random operators carry on from the last run, which spares
# loading the models again.
Purpose = Literal["ordinary", "candidate", "edge", "glance"]

_LONGEST_BURST = 16  # samples
_QUICK_SECONDS = 0.5  # A burst that takes longer would hold back the progress, and much memory.
_Maker = Callable[[Model], Model | ModelProto]
_NO_BODIES: frozenset[Body] = frozenset()  # shared, since each new one would add to every sample's record
_NO_SECONDS: Mapping[Letter, Sequence[float]] = {}


class Task(NamedTuple):
    """One sample to run."""

    number: int
    feed: Feed
    context: Context
    draw: int = 0  # picks the seeds of the random operators
    purpose: Purpose = "ordinary"
    known: Mapping[Letter, Outputs] = {}  # the outputs of a side that need not run again
    is_unoptimized: bool = False  # whether to run it with the optimizers off
    is_second_look: bool = False  # whether that is only to confirm that the plain sessions agree
    is_thorough: bool = False  # whether to run it both ways, even if that is not cheap
    length: Length | None = None  # of the sequence that starts from the feed; None for a single call

    @property
    def is_usual(self) -> bool:
        return self.purpose in ("ordinary", "candidate")


class _Ran(NamedTuple):
    """What both sides made of a task."""

    task: Task
    a: Outputs
    b: Outputs
    errors: dict[Letter, RunError]

    @property
    def timed_out(self) -> bool:
        return any(isinstance(error, Timeout) for error in self.errors.values())


class Executor(Protocol):
    """Whatever runs tasks: this process, or a cluster."""

    def execute(self, task: Task) -> Trial: ...

    def execute_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        """The trials of ordinary tasks in their order, of which only a few are held at a time."""


class LocalExecutor:
    """Keeps the models loaded in one worker. It also watches whether the given `bodies` ever run.

    As the `member` of a group of comparisons, it shares A's runs with them.
    """

    def __init__(
        self,
        criteria: Criteria,
        changes: Changes,
        bodies: Collection[Body],
        worker: Worker,
        member: Member | None = None,
    ) -> None:
        self._member = member
        self._criteria, self._pair, self._worker = criteria, criteria.pair, worker
        self._unvisited = set(bodies)
        self._seeder = seeding.Seeder(self._pair)
        self._referee = Referee(self._pair, changes, worker, bool(self._seeder.draws))
        self._stepper = Stepper(criteria, worker, self._referee, bool(self._seeder.draws))
        self._runners: dict[tuple[Letter, str], ModelRunner] = {}
        self._loaded_for: int | None = None  # the draw that the sessions of random models were seeded with
        self._refusals: dict[Letter, RunError] = {}
        self._burst_size = 1

    def close(self) -> None:
        self._referee.close()
        self._unload()

    def _unload(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def execute_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        """Quick samples go in bursts, since a trip to the worker costs a tenth of a small model's run."""
        waiting = iter(tasks)
        if self._pair.options.steps:
            yield from map(self.execute, waiting)
        while burst := list(itertools.islice(waiting, self._burst_size)):
            start = time.monotonic()
            yield from map(self._both_ways, self._run_together(burst) or map(self._run_both, burst))
            is_quick = time.monotonic() - start < _QUICK_SECONDS
            self._burst_size = min(2 * self._burst_size, _LONGEST_BURST) if is_quick else 1

    def execute(self, task: Task) -> Trial:
        if task.length is None:
            return self._both_ways(self._run_both(task))
        lives, trial = self._worker.lives, self._in_steps(task, task.length)
        # The worker may have been killed from outside, and the state went with it.
        has_crashed = lives != self._worker.lives and not trial.sample.timed_out
        return self._in_steps(task, task.length) if has_crashed else trial

    def _in_steps(self, task: Task, length: Length) -> Trial:
        self._reseed(task)
        sequence = sequences.of(self._pair, task.feed, length, task.context.rows)
        label = f"Running both models, sample {task.number}" if task.is_usual else "Searching: steps"
        with self._member.sharing_steps() if self._member else nullcontext():
            steps, readings, worst, errors = self._stepper.run(
                sequence, lambda side: self._loaded(side, task), label
            )
        sample = Sample(
            task.number,
            readings,
            {letter: str(error).rstrip(".") for letter, error in errors.items()},
            any(isinstance(error, Timeout) for error in errors.values()),
            any(isinstance(error, OutOfMemory) for error in errors.values()),
            fed=tuple(output_stats.fed(task.feed)),
            rows=sequence.rows,
            steps=steps,
            seconds=self._member.take_seconds() if self._member else _NO_SECONDS,
            tokens=sequence.tokens.copy() if isinstance(sequence, Generation) else None,
        )
        trial = Trial(sample, task.feed, worst.a, worst.b, draw=task.draw, length=length)
        return trial if errors or task.purpose != "ordinary" else self._looked_into(task, trial, sequence)

    def _looked_into(self, task: Task, trial: Trial, sequence: Generation | Stream) -> Trial:
        """The first two calls show which bodies run with and without state, and what float16 would do."""
        may_overflow = self._may_overflow and task.number < DEFAULT_SAMPLES
        if not (may_overflow or self._unvisited):
            return trial
        runners = {side.letter: runner for side in self._pair.sides if (runner := self._loaded(side, task))}
        for feed in tracing.first_calls(sequence, self._worker, runners, min(len(trial.sample.steps), 2)):
            call = task._replace(feed=feed, length=None, context=Context(sequence.rows))
            visited = trial.sample.visited | self._visited(call, ())
            trial = trial._replace(sample=trial.sample._replace(visited=visited))
            if may_overflow and not trial.unoptimized and self._pair.has_two_graphs:
                ran = self._run_both(call)
                with suppress(RunError):
                    if not ran.errors and self._in_float16(call, ran.a, ran.b)[1]:
                        trial = trial._replace(unoptimized=self._read(ran))
        return trial

    def _loaded(self, side: Side, task: Task) -> ModelRunner | None:
        if not side.is_onnx:
            return None
        runner = self._runner(side, side.runtime.optimization, task.draw, lambda model: model, side.runtime)
        if not self._refusal(side, runner):  # The first step then fails in the same way.
            retry_after_crash(lambda: runner.load(f"{side.letter} ({side.model.name})"))
        return runner

    def _both_ways(self, ran: _Ran) -> Trial:
        """An optimizer can hide a difference as well as make one, so what agrees also runs without them."""
        task, pair = ran.task, self._pair
        if task.is_unoptimized or not pair.options.as_deployed or ran.timed_out:
            return self._read(ran)
        known = {
            side.letter: made
            for side, made in zip(pair.sides, (ran.a, ran.b), strict=True)
            if not side.is_onnx
        }
        again = task._replace(known=known, is_unoptimized=True)
        trial = self._read(ran)
        if task.is_usual and "A" not in task.known and _a_is_broken(trial.sample):
            return self._against_unoptimized_a(again, ran) or trial
        if ran.errors or not self._deserves_second_run(task, trial):
            return trial
        second = self._read(self._run_both(again._replace(is_second_look=True)))
        differs = "A" not in second.sample.errors and any(
            self._criteria.is_new_error(finding, trial.sample.readings[finding.port].gap.max_abs)
            for finding in self._criteria.findings(second.sample)
        )
        sample = trial.sample._replace(was_run_twice=True)
        return trial._replace(sample=sample, unoptimized=second if differs else None)

    def _against_unoptimized_a(self, task: Task, ran: _Ran) -> Trial | None:
        """Where an optimizer breaks A outright, A's own meaning is the reference. B may share its fate."""
        known = dict(task.known)
        if "B" not in ran.errors:
            known["B"] = ran.b
        again = self._run_both(task._replace(known=known))
        trial = self._read(again._replace(task=again.task._replace(is_unoptimized="B" in ran.errors)))
        if again.errors or _a_is_broken(trial.sample):
            return None
        fate = f"fails ({str(ran.errors['A']).rstrip('.')})" if "A" in ran.errors else "gives NaN or infinity"
        note = f"In a plain session A {fate}, so {'both' if 'B' in ran.errors else 'it'} ran unoptimized."
        return trial._replace(sample=trial.sample._replace(notes=(*trial.sample.notes, note)))

    def _deserves_second_run(self, task: Task, trial: Trial) -> bool:
        if self._pair.is_one_model or task.purpose == "candidate":
            return False
        # Where there is a search, it also runs each changed region unoptimized.
        first = 1 if self._pair.options.search else DEFAULT_SAMPLES
        is_first = task.purpose == "ordinary" and task.number < first
        if not (is_first or task.is_thorough or self._is_cheap(task)):
            return False
        findings = [each for each in self._criteria.findings(trial.sample) if not each.is_averaged]
        return bool(findings) and all(each.status == "match" for each in findings)

    def _is_cheap(self, task: Task) -> bool:
        return self._pair.is_cheap(sum(getattr(value, "size", 1) for value in task.feed.a.values()))

    def _run_together(self, tasks: Sequence[Task]) -> list[_Ran] | None:
        """None if the tasks must run one by one, which also tells on which of them a model fails."""
        for_a, for_b = (
            self._runners.get((each.letter, each.runtime.optimization)) for each in self._pair.sides
        )
        if len(tasks) == 1 or self._seeder.draws or self._refusals or not (for_a and for_b):
            return None
        try:
            in_a = for_a.run_each([task.feed.a for task in tasks])
            in_b = for_b.run_each([task.feed.b for task in tasks])
        except RunError:
            return None
        return [_Ran(task, a, b, {}) for task, a, b in zip(tasks, in_a, in_b, strict=True)]

    def _run_both(self, task: Task) -> _Ran:
        self._reseed(task)
        outputs: dict[Letter, Outputs] = {"A": {}, "B": {}, **task.known}
        errors: dict[Letter, RunError] = {}
        for side in (side for side in self._pair.sides if side.letter not in task.known):
            try:
                outputs[side.letter] = self._run(side, task, errors)
            except Timeout as error:
                errors = {side.letter: error}
                break
        return _Ran(task, outputs["A"], outputs["B"], errors)

    def _read(self, ran: _Ran) -> Trial:
        task, a, b, errors = ran
        spoilt, overflow, notes = None, "", list(self._surplus())
        if task.is_usual and not errors and self._may_overflow:
            try:
                spoilt, overflow = self._in_float16(task, a, b)
            except RunError as error:
                notes.append(f"B could not be run in real float16, so an overflow may be hidden: {error}")
        errors = dict(errors)
        judged = postprocess.of_both(
            self._pair, a, spoilt or b, errors, f"sample {task.number}" if task.is_usual else ""
        )
        readings = output_stats.read(self._criteria, *judged, task.context)
        seconds = self._member.take_seconds() if self._member else _NO_SECONDS
        sample = Sample(
            task.number,
            readings,
            {letter: str(error).rstrip(".") for letter, error in errors.items()},
            ran.timed_out,
            is_out_of_memory=any(isinstance(error, OutOfMemory) for error in errors.values()),
            fed=tuple(output_stats.fed(task.feed)) if task.is_usual else (),
            is_unoptimized=task.is_unoptimized,
            rows=task.context.rows,
            overflow=overflow,
            visited=self._visited(task, errors),
            notes=tuple(notes),
            seconds=seconds,
        )
        ruled = self._referee.rule(
            readings,
            judged,
            lambda: self._seeder.model(self._pair.a, task.draw),
            lambda runner, _: runner.run(task.feed.a),
            task.is_usual,
            self._worth_measuring(task, sample),
        )
        sample = sample._replace(readings=ruled)
        processed = judged if self._pair.options.postprocess else None
        return Trial(sample, task.feed, a, b, spoilt, task.context.labels, task.draw, processed=processed)

    def _run(self, side: Side, task: Task, errors: dict[Letter, RunError]) -> Outputs:
        """The outputs; or none, and an entry in `errors`. A model that cannot be loaded raises."""
        feed = _feed(side, task)
        if side.stand_in is not None:
            try:
                # NumPy's warnings about the search's NaNs and overflows would only puzzle the user.
                with np.errstate(all=None if task.is_usual else "ignore"):
                    if self._member and not self._pair.is_stored:
                        return self._member.call(side.letter, side.stand_in, feed)
                    return side.stand_in.run(feed)
            except Exception as error:  # the user's own code
                if task.is_usual:
                    raise
                kind = OutOfMemory if isinstance(error, MemoryError) else RunError
                errors[side.letter] = kind(f"{type(error).__name__}: {str(error)[:300]}")
                return {}
        side = side.unoptimized if task.is_unoptimized else side
        runner = self._runner(side, side.runtime.optimization, task.draw, lambda model: model, side.runtime)
        try:
            if refusal := self._refusal(side, runner):
                errors[side.letter] = refusal
                return {}
            retry_after_crash(lambda: runner.load(f"{side.letter} ({side.model.name})"))
        except RunError as error:
            # If the optimizers decide whether a model loads, that is a finding and no error.
            if isinstance(error, Timeout) or not self._pair.options.as_deployed:
                raise
            if not task.is_unoptimized:
                plain = self._runner(side, "none", task.draw, lambda model: model, side.unoptimized.runtime)
                retry_after_crash(lambda: plain.load(f"{side.letter} ({side.model.name})"))
            errors[side.letter] = error
            return {}
        try:
            return retry_after_crash(lambda: runner.run(feed))
        except Timeout:
            raise
        except RunError as error:
            errors[side.letter] = error
            return {}

    def _refusal(self, side: Side, runner: ModelRunner) -> RunError | None:
        """That another engine cannot load a model is a finding. It is not asked again for each sample."""
        if not side.runtime.is_built_in and side.letter not in self._refusals:
            try:
                retry_after_crash(lambda: runner.load(f"{side.letter} ({side.model.name})"))
            except (Timeout, Unavailable):
                raise
            except RunError as error:
                self._refusals[side.letter] = error
        return self._refusals.get(side.letter)

    def _runner(self, side: Side, form: str, draw: int, make: _Maker, runtime: Runtime) -> ModelRunner:
        if (key := (side.letter, form)) not in self._runners:
            model = make(self._seeder.model(side, draw))
            if self._member:
                shared_as = form if side.letter == "A" and not self._seeder.draws else None
                is_timed = form == (self._pair.a if side.letter == "A" else self._pair.b).runtime.optimization
                runner = self._member.runner(
                    side.letter, model, runtime, shared_as and (form, repr(runtime)), is_timed
                )
            else:
                runner = ModelRunner(self._worker, model, runtime, reusable=not self._seeder.draws)
            self._runners[key] = runner
        return self._runners[key]

    def _reseed(self, task: Task) -> None:
        """Models that draw random numbers get new sessions, so that no sample depends on earlier ones."""
        if self._seeder.draws and not (task.purpose == "glance" and self._loaded_for == task.draw):
            self._unload()
            self._loaded_for = task.draw

    def _surplus(self) -> Iterator[str]:
        for side in self._pair.sides:
            if isinstance(side.stand_in, FunctionRunner) and (surplus := side.stand_in.surplus):
                yield f"{side.letter} returns {count(surplus, 'more result')} than the model has outputs."

    @cached_property
    def _may_overflow(self) -> bool:
        a, b = self._pair.sides
        return self._uses_float16(b) and not (self._pair.is_one_model and a.runtime == b.runtime)

    def _uses_float16(self, side: Side) -> bool:
        return side.is_onnx and any("float16" in side.floats(name) for name in side.model.main.outputs)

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

    def _worth_measuring(self, task: Task, sample: Sample) -> Collection[Port]:
        """The outputs for which the referee may run A again."""
        if task.purpose == "glance" and self._seeder.draws:
            return ()  # It could not draw the same numbers.
        if task.is_second_look and not (task.is_thorough or self._is_cheap(task)):
            # The plain sessions have agreed, so the runs are spent only on an output that is off as a whole.
            gaps = {port: each.gap for port, each in sample.readings.items()}
            return {
                port
                for port, gap in gaps.items()
                if not gap.bits or not gap.rel_l2 <= self._pair.format_of(port, gap).rtol
            }
        refereed = {port for port, each in sample.readings.items() if self._criteria.is_refereed(port, each)}
        # `rejudge` may yet restore the default test. For each of many variants, that would cost too much.
        if task.purpose == "ordinary" and task.number < DEFAULT_SAMPLES and not self._member:
            close = (port for port, each in sample.readings.items() if not is_gross(self._pair, port, each))
            return sample.readings if self._is_cheap(task) else refereed.union(close)
        if task.is_usual or len(refereed) == len(sample.readings):
            return refereed
        return refereed | {each.port for each in self._criteria.findings(sample) if each.status == "mismatch"}

    def _run_altered(self, side: Side, task: Task, form: str, make: _Maker) -> Outputs:
        """Run the `form` that `make` gives a model. No optimizer may undo it."""
        runner = self._runner(side, form, task.draw, make, replace(side.runtime, optimization="none"))
        return retry_after_crash(lambda: runner.run(_feed(side, task)))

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


def _a_is_broken(sample: Sample) -> bool:
    gaps = (reading.gap for reading in sample.readings.values())
    return "A" in sample.errors or any(gap.nonfinite_a > gap.nonfinite_b for gap in gaps)


def _feed(side: Side, task: Task) -> Outputs:
    return task.feed.a if side.letter == "A" else task.feed.b

"""Turn a task into a trial: run both sides, read their outputs, and have the referee rule on them."""

import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Protocol

from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.runners import OutOfMemory, Timeout
from onnxlab.runners.function import FunctionRunner
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict import output_stats
from onnxlab.verdict.changes import Body, Changes
from onnxlab.verdict.execution import branch_coverage
from onnxlab.verdict.execution.overflow import Overflow
from onnxlab.verdict.execution.shared_runs import Member
from onnxlab.verdict.execution.sides import Ran, Sides
from onnxlab.verdict.execution.task import Task
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.options import DEFAULT_SAMPLES
from onnxlab.verdict.pair import Letter
from onnxlab.verdict.records import Context, Sample, Trial
from onnxlab.verdict.referee.referee import Referee, is_gross
from onnxlab.verdict.steps import sequences, tracing
from onnxlab.verdict.steps.sequences import Generation, Length, Stream
from onnxlab.verdict.steps.stepping import Stepper
from onnxlab.verdict.tasks import postprocess
from onnxlab.wording import count

_LONGEST_BURST = 16  # samples
_QUICK_SECONDS = 0.5  # A burst that takes longer would hold back the progress, and much memory.
_NO_BODIES: frozenset[Body] = frozenset()  # shared, since each new one would add to every sample's record
_NO_SECONDS: Mapping[Letter, Sequence[float]] = {}


class Executor(Protocol):
    """Whatever runs tasks: this process, or a cluster."""

    def execute(self, task: Task) -> Trial: ...

    def execute_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        """The trials of ordinary tasks in their order, of which only a few are held at a time."""


class LocalExecutor:
    """Runs tasks in one worker. It also watches whether the given `bodies` ever run."""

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
        self._sides = Sides(self._pair, worker, member)
        self._seeder, self._overflow = self._sides.seeder, Overflow(self._pair, self._sides)
        self._referee = Referee(self._pair, changes, worker, bool(self._seeder.draws))
        self._stepper = Stepper(criteria, worker, self._referee, bool(self._seeder.draws))
        self._burst_size = 1

    def close(self) -> None:
        self._referee.close()
        self._sides.close()

    def execute_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        """Quick samples go in bursts, since a trip to the worker costs a tenth of a small model's run."""
        waiting = iter(tasks)
        if self._pair.options.steps:
            yield from map(self.execute, waiting)
        while burst := list(itertools.islice(waiting, self._burst_size)):
            start = time.monotonic()
            yield from map(
                self._both_ways, self._sides.run_together(burst) or map(self._sides.run_both, burst)
            )
            is_quick = time.monotonic() - start < _QUICK_SECONDS
            self._burst_size = min(2 * self._burst_size, _LONGEST_BURST) if is_quick else 1

    def execute(self, task: Task) -> Trial:
        if task.length is None:
            return self._both_ways(self._sides.run_both(task))
        lives, trial = self._worker.lives, self._in_steps(task, task.length)
        # The worker may have been killed from outside, and the state went with it.
        has_crashed = lives != self._worker.lives and not trial.sample.timed_out
        return self._in_steps(task, task.length) if has_crashed else trial

    def _in_steps(self, task: Task, length: Length) -> Trial:
        self._sides.reseed(task)
        sequence = sequences.of(self._pair, task.feed, length, task.context.rows)
        label = f"Running both models, sample {task.number}" if task.is_usual else "Searching: steps"
        with self._member.sharing_steps() if self._member else nullcontext():
            steps, readings, worst, errors = self._stepper.run(
                sequence, lambda side: self._sides.loaded(side, task), label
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
        may_overflow = self._overflow.is_possible and task.number < DEFAULT_SAMPLES
        if not (may_overflow or self._unvisited):
            return trial
        runners = {
            side.letter: runner for side in self._pair.sides if (runner := self._sides.loaded(side, task))
        }
        for feed in tracing.first_calls(sequence, self._worker, runners, min(len(trial.sample.steps), 2)):
            call = task._replace(feed=feed, length=None, context=Context(sequence.rows))
            visited = trial.sample.visited | self._visited(call, ())
            trial = trial._replace(sample=trial.sample._replace(visited=visited))
            if may_overflow and not trial.unoptimized and self._pair.has_two_graphs:
                ran = self._sides.run_both(call)
                with suppress(RunError):
                    if not ran.errors and self._overflow.find(call, ran.a, ran.b)[1]:
                        trial = trial._replace(unoptimized=self._read(ran))
        return trial

    def _both_ways(self, ran: Ran) -> Trial:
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
        second = self._read(self._sides.run_both(again._replace(is_second_look=True)))
        differs = "A" not in second.sample.errors and any(
            self._criteria.is_new_error(finding, trial.sample.readings[finding.port].gap.max_abs)
            for finding in self._criteria.findings(second.sample)
        )
        sample = trial.sample._replace(was_run_twice=True)
        return trial._replace(sample=sample, unoptimized=second if differs else None)

    def _against_unoptimized_a(self, task: Task, ran: Ran) -> Trial | None:
        """Where an optimizer breaks A outright, A's own meaning is the reference. B may share its fate."""
        known = dict(task.known)
        if "B" not in ran.errors:
            known["B"] = ran.b
        again = self._sides.run_both(task._replace(known=known))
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

    def _is_first_step(self, task: Task) -> bool:
        """Every generation has one, and a decoder's largest values arise on its first token."""
        cached = (task.feed.a.get(link.input) for link in self._pair.interfaces.a.links)
        return any(getattr(value, "size", 1) == 0 for value in cached)

    def _is_cheap(self, task: Task) -> bool:
        return self._pair.is_cheap(sum(getattr(value, "size", 1) for value in task.feed.a.values()))

    def _read(self, ran: Ran) -> Trial:
        task, a, b, errors = ran
        spoilt, overflow, notes = None, "", list(self._surplus())
        if not errors and self._overflow.is_possible and (task.is_usual or self._is_first_step(task)):
            try:
                spoilt, overflow = self._overflow.find(task, a, b)
            except RunError as error:
                notes.append(f"B could not be run in real float16, so an overflow may be hidden: {error}")
        errors = dict(errors)
        judged = postprocess.of_both(
            self._pair, a, spoilt or b, errors, f"sample {task.number}" if task.is_usual else ""
        )
        context = task.context._replace(padding=output_stats.padding_of(self._pair, task.feed))
        readings = output_stats.read(self._criteria, *judged, context)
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

    def _surplus(self) -> Iterator[str]:
        for side in self._pair.sides:
            if isinstance(side.stand_in, FunctionRunner) and (surplus := side.stand_in.surplus):
                yield f"{side.letter} returns {count(surplus, 'more result')} than the model has outputs."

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

    def _visited(self, task: Task, errors: Collection[Letter]) -> frozenset[Body]:
        """The watched bodies that this task is the first to run."""
        found = set()
        for side in self._pair.sides:
            watched = {body for body in self._unvisited if body.side == side.letter}
            if watched and side.letter not in errors and "A" not in errors:
                with suppress(RunError):  # Then they count as never run, which is the safe side to err on.
                    *_, report = self._sides.run_altered(
                        side, task, "visits", branch_coverage.reporting
                    ).values()
                    idle = branch_coverage.idle(self._seeder.model(side, task.draw), report)
                    found |= {body for body in watched if body.path not in idle}
        self._unvisited -= found
        return frozenset(found) or _NO_BODIES


def _a_is_broken(sample: Sample) -> bool:
    gaps = (reading.gap for reading in sample.readings.values())
    return "A" in sample.errors or any(gap.nonfinite_a > gap.nonfinite_b for gap in gaps)

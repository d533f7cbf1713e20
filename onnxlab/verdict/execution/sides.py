"""Keep the two sides loaded in a worker, in each form that is needed, and run them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.runners import ModelRunner, OutOfMemory, Runtime, Timeout, Unavailable, retry_after_crash
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.execution import seeding
from onnxlab.verdict.execution.shared_runs import Member
from onnxlab.verdict.execution.task import Task
from onnxlab.verdict.pair import Letter, Pair, Side
from onnxlab.verdict.records import Outputs

_Alteration = Callable[[Model], Model | ModelProto]
_SECOND_LOOK = "second look"  # A large model runs so few times in this form that it had better load quickly.


class Ran(NamedTuple):
    """What both sides made of a task."""

    task: Task
    a: Outputs
    b: Outputs
    errors: dict[Letter, RunError]

    @property
    def timed_out(self) -> bool:
        return any(isinstance(error, Timeout) for error in self.errors.values())


class Sides:
    """As the `member` of a group of comparisons, it shares A's runs with them."""

    def __init__(self, pair: Pair, worker: Worker, member: Member | None) -> None:
        self._pair, self._worker, self._member = pair, worker, member
        self.seeder = seeding.Seeder(pair)
        self._runners: dict[tuple[Letter, str], ModelRunner] = {}
        self._loaded_for: int | None = None  # the draw that the sessions of random models were seeded with
        self._refusals: dict[Letter, RunError] = {}

    def loaded(self, side: Side, task: Task) -> ModelRunner | None:
        if not side.is_onnx:
            return None
        runner = self._runner(side, side.runtime.optimization, task.draw, lambda model: model, side.runtime)
        if not self._refusal(side, runner):  # The first step then fails in the same way.
            retry_after_crash(lambda: runner.load(f"{side.letter} ({side.model.name})"))
        return runner

    def run_both(self, task: Task) -> Ran:
        self.reseed(task)
        outputs: dict[Letter, Outputs] = {"A": {}, "B": {}, **task.known}
        errors: dict[Letter, RunError] = {}
        for side in (side for side in self._pair.sides if side.letter not in task.known):
            try:
                outputs[side.letter] = self._run(side, task, errors)
            except Timeout as error:
                errors = {side.letter: error}
                break
        return Ran(task, outputs["A"], outputs["B"], errors)

    def run_together(self, tasks: Sequence[Task]) -> list[Ran] | None:
        """None if the tasks must run one by one, which also tells on which of them a model fails."""
        for_a, for_b = (
            self._runners.get((each.letter, each.runtime.optimization)) for each in self._pair.sides
        )
        if len(tasks) == 1 or self.seeder.draws or self._refusals or not (for_a and for_b):
            return None
        try:
            in_a = for_a.run_each([task.feed.a for task in tasks])
            in_b = for_b.run_each([task.feed.b for task in tasks])
        except RunError:
            return None
        return [Ran(task, a, b, {}) for task, a, b in zip(tasks, in_a, in_b, strict=True)]

    def run_altered(self, side: Side, task: Task, form: str, make: _Alteration) -> Outputs:
        """Run the `form` that `make` gives a model. No optimizer may undo it."""
        runner = self._runner(side, form, task.draw, make, replace(side.runtime, optimization="none"))
        return retry_after_crash(lambda: runner.run(task.feed_of(side)))

    def reseed(self, task: Task) -> None:
        """Models that draw random numbers get new sessions, so that no sample depends on earlier ones."""
        if self.seeder.draws and not (task.purpose == "glance" and self._loaded_for == task.draw):
            self.close()
            self._loaded_for = task.draw

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def _run(self, side: Side, task: Task, errors: dict[Letter, RunError]) -> Outputs:
        """The outputs; or none, and an entry in `errors`. A model that cannot be loaded raises."""
        feed = task.feed_of(side)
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
        form = _SECOND_LOOK if task.is_second_look and not task.is_thorough else side.runtime.optimization
        runner = self._runner(side, form, task.draw, lambda model: model, side.runtime)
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

    def _runner(self, side: Side, form: str, draw: int, make: _Alteration, runtime: Runtime) -> ModelRunner:
        if (key := (side.letter, form)) not in self._runners:
            model = make(self.seeder.model(side, draw))
            if self._member:
                shared_as = form if side.letter == "A" and not self.seeder.draws else None
                is_timed = form == (self._pair.a if side.letter == "A" else self._pair.b).runtime.optimization
                runner = self._member.runner(
                    side.letter, model, runtime, shared_as and (form, repr(runtime)), is_timed
                )
            else:
                lean = form == _SECOND_LOOK
                runner = ModelRunner(self._worker, model, runtime, lean, reusable=not self.seeder.draws)
            self._runners[key] = runner
        return self._runners[key]

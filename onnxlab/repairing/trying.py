"""Try mixtures against the target: on a few hard samples where that settles it, and otherwise on all."""

import math
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from onnxlab import progress
from onnxlab.errors import RunError
from onnxlab.graph import Model, walk
from onnxlab.graph.storage import weights
from onnxlab.repairing.parts import Part
from onnxlab.runners import Timeout
from onnxlab.runners.lending import borrow
from onnxlab.verdict.criteria import Criteria
from onnxlab.verdict.examiner import LocalExaminer, Task
from onnxlab.verdict.reading import Context
from onnxlab.verdict.records import Outputs, Trial
from onnxlab.verdict.target import Assessment, Target

Choice = frozenset[Part]

_FEW = 2  # samples to search on
_SMALL = 1 << 21  # bytes of model times samples, below which every sample is always run
_CLOSE = 1.03  # Errors within this factor of each other are not worth another run on all samples.


class OutOfTime(Exception):
    """The user's time limit has passed."""


class Point(NamedTuple):
    """A mixture that was run on all samples."""

    choice: Choice
    added_bytes: int
    assessment: Assessment


class Tester:
    """Says whether a choice of parts meets the target.

    The error on a few samples rises and falls with that on all. So once some choices have passed and failed
    on all samples, another needs them only if its error on the few lies in between.
    """

    def __init__(
        self, target: Target, graft: Callable[[Choice], Model], deadline: float, on_point: Callable[[], None]
    ) -> None:
        self._target, self._graft, self._deadline, self._on_point = target, graft, deadline, on_point
        self._trials = list(target.trials)
        self._size_b = _size(target.pair.b.model)
        self._few = self._hardest(self._trials)
        first = target.assess(trial.judged[1] for trial in self._trials)
        self.points = {Choice(): Point(Choice(), 0, first)}
        self._errors: dict[Choice, Assessment] = {}  # on the few samples
        self._highest_passing, self._lowest_failing = -1.0, math.inf
        self._last_run = list(self._trials)
        self._learn(Choice(), first.passed)

    @property
    def is_exact(self) -> bool:
        """Whether there are so few samples that every answer comes from all of them."""
        return len(self._few) == len(self._trials)

    def passes(self, choice: Choice, saves_bytes: bool = True) -> bool:
        """A quick answer, which `confirm` may overturn.

        A choice that saves no bytes gets less of a chance.
        """
        if choice in self.points or self.is_exact:
            return self.confirm(choice)
        quick = self._on_few(choice)
        if self._is_per_sample and not quick.passed:
            return False
        error = self._error(quick)
        if error <= self._highest_passing:
            return True
        if error >= self._lowest_failing or self._lowest_failing < _CLOSE * self._highest_passing:
            return False
        is_nearer_to_failing = error**2 > self._highest_passing * self._lowest_failing
        return (saves_bytes or not is_nearer_to_failing) and self.confirm(choice)

    def confirm(self, choice: Choice) -> bool:
        """Whether a choice passes on all samples."""
        if choice not in self.points:
            model = self._graft(choice)
            assessment = self._assess(model, self._trials)
            self.points[choice] = Point(choice, _size(model) - self._size_b, assessment)
            if not self.is_exact:
                self._learn(choice, assessment.passed)
            self._on_point()
        return self.points[choice].assessment.passed

    def add_samples(self, more: Target) -> None:
        """Take in new samples, on which a choice that passed so far has failed."""
        for trial in more.trials:
            self._trials.append(trial._replace(sample=trial.sample._replace(number=len(self._trials))))
        self._few = self._hardest(self._trials[-len(more.trials) :]) + self._few
        self._few = self._trials if self._is_small else self._few
        self.points = {
            Choice(): self.points[Choice()]._replace(
                assessment=self._assess(self._target.pair.b.model, self._trials)
            )
        }
        self._errors, self._highest_passing, self._lowest_failing = {}, -1.0, math.inf

    @property
    def _is_per_sample(self) -> bool:
        """Whether one sample can fail the target alone, which is not so for a mean over all rows."""
        return not self._target.criteria.required

    @property
    def _is_small(self) -> bool:
        return len(self._trials) <= _FEW + 1 or self._size_b * len(self._trials) < _SMALL

    def _error(self, quick: Assessment) -> float:
        return quick.excess if self._is_per_sample else quick.rel_l2

    def _on_few(self, choice: Choice) -> Assessment:
        if choice not in self._errors:
            self._errors[choice] = self._assess(self._graft(choice), self._few)
        return self._errors[choice]

    def _learn(self, choice: Choice, passed: bool) -> None:
        """Narrow the band of errors that need all samples, from the run that has just been made."""
        on_few = [self._last_run[trial.sample.number] for trial in self._few]
        self._errors[choice] = quick = self._judge(
            self._target, self._few, [each.judged[1] for each in on_few]
        )
        error = self._error(quick)
        if passed:
            self._highest_passing = max(self._highest_passing, error)
        else:
            self._lowest_failing = min(self._lowest_failing, error)
            self._highest_passing = min(self._highest_passing, error / _CLOSE**2)

    def _hardest(self, trials: Sequence[Trial]) -> list[Trial]:
        def badness(trial: Trial) -> float:
            return (
                math.inf
                if trial.sample.errors
                else max((each.gap.badness for each in trial.sample.readings.values()), default=0)
            )

        return list(trials) if self._is_small else sorted(trials, key=badness, reverse=True)[:_FEW]

    def _assess(self, model: Model, trials: Sequence[Trial]) -> Assessment:
        """Run a mixture as `compare` would run B, in real float16 too."""
        pair = self._target.pair
        target = copy(self._target)
        mixed = replace(pair, b=replace(pair.b, model=model))
        target.criteria = Criteria(mixed, target.criteria.tolerances, target.criteria.required)
        self._last_run = []
        with borrow(pair.options.timeout) as worker:
            examiner = LocalExaminer(target.criteria, (), worker)
            for trial in trials:
                self.check_time()
                self._last_run.append(_examine(examiner, trial))
        return self._judge(target, trials, [each.judged[1] for each in self._last_run])

    def _judge(self, target: Target, trials: Sequence[Trial], outputs: list[Outputs]) -> Assessment:
        part = copy(target)
        part.trials = list(trials)
        return part.assess(outputs)

    def check_time(self) -> None:
        progress.tick()
        if time.monotonic() > self._deadline:
            raise OutOfTime


def _examine(examiner: LocalExaminer, trial: Trial) -> Trial:
    context = Context(trial.sample.rows, labels=trial.labels)
    try:
        return examiner.examine(Task(trial.sample.number, trial.feed, context, trial.draw, outputs_a=trial.a))
    except Timeout:
        raise
    except RunError:  # A mixture that does not even load has simply failed.
        return trial._replace(b={}, spoilt=None)


def _size(model: Model) -> int:
    """Bytes when it is saved as one file. The references to weights on disk are not saved."""
    stored = (tensor for tensor, _ in walk.tensors(model.proto) if weights.is_external(tensor))
    references = sum(entry.ByteSize() + 2 for tensor in stored for entry in tensor.external_data)
    return model.proto.ByteSize() - references + sum(place.length for place in model.places)

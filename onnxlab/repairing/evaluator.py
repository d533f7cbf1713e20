"""Try mixtures against the target: on a few hard samples where that settles it, and otherwise on all."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import NamedTuple

from onnxlab import progress
from onnxlab.graph import Model, walk
from onnxlab.graph.storage import weights
from onnxlab.repairing.graft import Tangled
from onnxlab.repairing.holdout import Holdout
from onnxlab.repairing.parts import Part, in_effect
from onnxlab.verdict.judging.judge import is_share
from onnxlab.verdict.records import Sample, Trial
from onnxlab.verdict.target import Assessment, Target

Choice = frozenset[Part]

_FEW = 2  # samples to search on, unless that would be most of them
_SMALL = 1 << 21  # bytes of model times samples, below which every sample is always run
# Each optional phase of the search stops after this many runs of all samples, or, if that is more, after
# this many bytes of model times calls.
_PATIENT_ROUNDS, _PATIENT_BYTES = 4, 5 << 30
_VISIBLE = 0.1  # of the way from B to the mended model, which a step must gain to be run on all samples
_RESOLVED, _DRIFT = 10, 1.25  # misses that a share must allow; how far the error may rise otherwise
_CLOSE = 1.03  # Errors within this factor of each other are not worth another run on all samples.


class Point(NamedTuple):
    """A mixture that was run on all samples."""

    choice: Choice
    added_bytes: int
    assessment: Assessment
    is_safe: bool  # whether it passes, and by enough to be likely to pass on the rows that are held out


class Tester:
    """Says whether a choice of parts meets the target.

    The error on a few samples rises and falls with that on all. So once some choices have passed and failed
    on all samples, another needs them only if its error on the few lies in between.
    """

    def __init__(
        self, holdout: Holdout, graft: Callable[[Choice], Model], on_point: Callable[[], None]
    ) -> None:
        self._holdout, self._graft, self._on_point = holdout, graft, on_point
        self._target = target = holdout.searched
        self._trials = list(target.trials)
        self._size_b = _size(target.pair.b.model)
        self._few = self._hardest(self._trials)
        self.points: dict[Choice, Point] = {}
        self._errors: dict[Choice, Assessment] = {}  # on the few samples
        self._refuted: set[Choice] = set()  # by a run that was given up
        self._failures: Counter[int] = Counter()  # how many mixtures each sample has failed
        self._highest_passing, self._lowest_failing = -1.0, math.inf
        self._runs = 0  # of one sample
        self._wasted: Counter[bool] = Counter()  # runs that saved no bytes, by whether they might have
        self._first_safe: tuple[Choice, Sequence[Sample]] | None = None
        calls = max(len(self._trials[0].sample.steps), 1)
        self._patience = max(_PATIENT_ROUNDS * len(self._trials), _PATIENT_BYTES // (self._size_b * calls))
        self._record(Choice(), 0, target, [trial.sample for trial in self._trials])

    @property
    def is_exact(self) -> bool:
        """Whether there are so few samples that every answer comes from all of them."""
        return len(self._few) == len(self._trials)

    def passes(self, choice: Choice) -> bool:
        """A quick answer, which `confirm` may overturn."""
        guess = self._guess(choice)
        return self.confirm(choice, gives_up=True) if guess is None else guess

    def survey(self, shrinking: Sequence[Choice], final: Choice) -> None:
        """Run on all samples those of some ever smaller choices that stand out from their neighbours."""
        start, last = (self._error(self._on_few(each)) for each in (Choice(), final))
        step = _VISIBLE * (start - last) if math.isfinite(start) else 0
        limit = self._runs + self._patience // 2
        for choice in shrinking:
            with suppress(Tangled):
                error = self._error(self._on_few(choice))
                if not self._is_small and (error >= start - step or self._runs > limit):
                    return
                if self._is_small or error > last + step:
                    self.confirm(choice)
                    last = error

    def errors_without(self, choice: Choice, groups: Sequence[Collection[Part]]) -> list[float] | None:
        """The quick error without each group in turn, or 0 if nothing changes. None if it takes too long."""
        if len(groups) * len(self._few) > self._patience or any(map(self._must_stay, groups)):
            return None

        def without(group: Collection[Part]) -> float:
            progress.report("Measuring what each kind of piece does")
            try:
                quick = self._on_few(choice.difference(group))
            except Tangled:
                return math.inf
            return 0 if quick == self._on_few(choice) else self._error(quick)

        return list(map(without, groups))

    def can_spare(self, choice: Choice, parts: Collection[Part]) -> bool:
        """A quick answer to whether a choice still passes without some parts.

        Most such tries fail, and are not worth a row of the trade-off, so their runs end as soon as they can.
        """
        saves_bytes, before = not all(part.is_free for part in parts), self._runs
        patience = self._patience if saves_bytes else self._patience // 2
        if self._wasted[saves_bytes] >= patience or (not saves_bytes and self._must_stay(parts)):
            return False
        guess = self._guess(rest := choice.difference(parts))
        if rest not in self.points and self._errors.get(rest, "not run") == self._errors.get(choice):
            guess = rest not in self._refuted  # These parts change no digit of the figures.
        elif not saves_bytes and self._is_past_resolution and rest in self._errors and self._first_safe:
            guess = self._is_as_exact(rest, self._first_safe[0])
        elif guess is None or (guess and not self._is_per_sample):
            # A mean can hang on a few rows near a tie, of which the few samples know nothing.
            guess = self.confirm(rest, gives_up=True)
        self._wasted[saves_bytes] += 0 if saves_bytes and guess else self._runs - before
        return guess

    def confirm(self, choice: Choice, gives_up: bool = False) -> bool:
        """Whether a choice passes on all samples. One that `gives_up` stops when it is sure to fail."""
        if gives_up and choice in self._refuted:
            return False
        if choice not in self.points:
            try:
                model = self._graft(choice)
            except Tangled:
                return False
            target, samples = self._run(model, self._telling_first, gives_up and not self._is_small)
            self._bring_forward(target, samples)
            if len(samples) < len(self._trials):
                self._refuted.add(choice)
                self._narrow(self._on_few(choice), passed=False)
                return False
            samples.sort(key=lambda sample: sample.number)
            self._record(choice, _size(model) - self._size_b, target, samples)
            self._on_point()
        return self.points[choice].is_safe

    def _must_stay(self, parts: Collection[Part]) -> bool:
        """Fitted ones cost neither bytes nor time, and the rows held out need all that they can give."""
        return bool(self._holdout.samples) and any(part.fitted_to for part in parts)

    def _is_as_exact(self, choice: Choice, other: Choice) -> bool:
        """The few samples are too noisy to vouch for a choice, but they can rule it out."""
        if self._errors[choice].rel_l2 > _DRIFT**2 * self._errors[other].rel_l2 or not self.confirm(choice):
            return False
        return self.points[choice].assessment.rel_l2 <= _DRIFT * self.points[other].assessment.rel_l2

    @cached_property
    def _is_past_resolution(self) -> bool:
        """A share that allows only a few misses passes by luck, which says little about the rows held out."""
        rows = sum(trial.sample.rows * max(len(trial.sample.steps), 1) for trial in self._trials)
        metrics, required = self._target.pair.options.metrics, self._target.criteria.required
        misses = (rows * (1 - each.limit) for each in required if is_share(metrics[each.metric]))
        return bool(self._holdout.samples) and min(misses, default=math.inf) < _RESOLVED

    def _guess(self, choice: Choice) -> bool | None:
        """What the few samples say; None if it takes all of them."""
        if choice in self._refuted:
            return False
        if choice in self.points or self.is_exact:
            return None
        try:
            quick = self._on_few(choice)
        except Tangled:
            return False
        if self._is_per_sample and not quick.passed:
            return False
        error = self._error(quick)
        if error <= self._highest_passing:
            return True
        is_open = error < self._lowest_failing and _CLOSE * self._highest_passing <= self._lowest_failing
        return None if is_open else False

    def _bring_forward(self, target: Target, samples: Iterable[Sample]) -> None:
        """A sample that has failed one mixture is likely to fail the next."""
        for sample in samples:
            self._failures[sample.number] += target.is_failed_by(sample)

    @property
    def _telling_first(self) -> list[Trial]:
        return sorted(self._trials, key=lambda trial: -self._failures[trial.sample.number])

    def add_samples(self, more: Target) -> None:
        """Take in new samples, on which a choice that passed so far has failed."""
        for trial in more.trials:
            self._trials.append(trial._replace(sample=trial.sample._replace(number=len(self._trials))))
        self._few = self._hardest(self._trials[-len(more.trials) :]) + self._few
        self._few = self._trials if self._is_small else self._few
        first = self._run(self._target.pair.b.model, self._trials)
        self.points, self._errors, self._highest_passing, self._lowest_failing = {}, {}, -1.0, math.inf
        self._first_safe = None
        self._record(Choice(), 0, *first)

    @property
    def _is_per_sample(self) -> bool:
        """Whether one sample can fail the target alone, which is not so for a mean over all rows."""
        return not self._target.criteria.required

    @property
    def _is_small(self) -> bool:
        return len(self._trials) <= _FEW or self._size_b * len(self._trials) < _SMALL

    def _error(self, quick: Assessment) -> float:
        """A figure that grows smoothly from 0. A score such as top1 or cosine is none."""
        return (
            quick.rel_l2 if any(each.wants_high for each in self._target.criteria.required) else quick.excess
        )

    def _on_few(self, choice: Choice) -> Assessment:
        if choice not in self._errors:
            self._errors[choice] = self._assess(self._graft(choice), self._few)
        return self._errors[choice]

    def _record(self, choice: Choice, added_bytes: int, target: Target, samples: Sequence[Sample]) -> None:
        """Keep a run on all samples."""
        assessment = target.assess(samples)
        flattering = {number for part in in_effect(choice) for number in part.fitted_to}
        is_safe = assessment.passed and self._holdout.has_margin(target, samples, flattering)
        self.points[choice] = Point(choice, added_bytes, assessment, is_safe)
        self._errors[choice] = quick = target.assess([samples[trial.sample.number] for trial in self._few])
        self._narrow(quick, is_safe)
        if is_safe and not self._first_safe:
            self._first_safe = choice, samples

    def _narrow(self, quick: Assessment, passed: bool) -> None:
        """Narrow the band of errors on the few samples that need a run on all."""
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

        few = 1 if len(self._trials) == _FEW + 1 and not self._is_per_sample else _FEW
        return list(trials) if self._is_small else sorted(trials, key=badness, reverse=True)[:few]

    def _run(
        self, model: Model, trials: Sequence[Trial], gives_up: bool = False
    ) -> tuple[Target, list[Sample]]:
        target, samples = self._target.against(model), []
        with closing(target.run(trials)) as runs:
            for sample in target.until_missed(runs) if gives_up else runs:
                samples.append(sample)
                self._runs += 1
                progress.tick()
                if gives_up and target.is_failed_by(sample) and self._has_lost_margin(target, samples):
                    break
        return target, samples

    def _has_lost_margin(self, target: Target, samples: Sequence[Sample]) -> bool:
        """Whether these samples use it up, even if the others do as well as with the first safe choice."""
        if not self._first_safe:
            return False
        hoped = {each.number: each for each in (*self._first_safe[1], *samples)}
        return not self._holdout.has_margin(target, list(hoped.values()))

    def _assess(self, model: Model, trials: Sequence[Trial]) -> Assessment:
        target, samples = self._run(model, trials)
        return target.assess(samples)


def _size(model: Model) -> int:
    """Bytes when it is saved as one file. The references to weights on disk are not saved."""
    stored = (tensor for tensor, _ in walk.tensors(model.proto) if weights.is_external(tensor))
    references = sum(entry.ByteSize() + 2 for tensor in stored for entry in tensor.external_data)
    return model.proto.ByteSize() - references + sum(place.length for place in model.places)

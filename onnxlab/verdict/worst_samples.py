"""Which samples keep their tensors. Memory must not grow with the data, so only the worst few do."""

from typing import Any

from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.records import Outputs, Sample, Trial

MOST_TRIALS = 10
_FEWEST_TRIALS = 3
_TRIAL_BYTES = 256 << 20  # for the trials beyond the fewest
_SPARE_BYTES = 4 << 20  # for the outputs of other samples, whose failing elements can then be counted anew
_OVERHEAD_BYTES = 512  # of the objects around an output


class WorstSamples:
    """Is offered every trial. With `keeps_all` it holds on to them all, for callers who run them again."""

    def __init__(self, criteria: Criteria, keeps_all: bool = False) -> None:
        self._criteria, self._keeps_all = criteria, keeps_all
        self._worst: list[tuple[Any, int, Trial]] = []  # each with its rank and its bytes, worst first
        self._champions: dict[str, tuple[Any, Trial]] = {}  # the worst by each test
        self._spare: dict[int, tuple[Outputs, Outputs]] = {}
        self._spare_bytes = 0

    @property
    def trials(self) -> dict[int, Trial]:
        """By sample number, worst first."""
        kept = [trial for _, _, trial in self._worst] + [trial for _, trial in self._champions.values()]
        return {trial.sample.number: trial for trial in kept}

    @property
    def outputs(self) -> dict[int, tuple[Outputs, Outputs]]:
        return self._spare | {number: trial.judged for number, trial in self.trials.items()}

    def offer(self, trial: Trial) -> None:
        sample, output_bytes = trial.sample, size_of(trial.judged)
        if any(reading.frontier for reading in sample.readings.values()):
            self._spare_bytes += output_bytes + _OVERHEAD_BYTES
            if self._spare_bytes <= _SPARE_BYTES:
                self._spare[sample.number] = trial.judged
        rank = _rank(self._criteria, trial)
        # `rejudge` may switch to another test, and blame should then still find its worst sample.
        gaps = [reading.gap for reading in sample.readings.values() if not reading.gap.problem]
        ranks: dict[str, Any] = {
            "in force": rank,
            "max_abs": max((gap.max_abs for gap in gaps), default=0),
            "rel_l2": max((gap.rel_l2 for gap in gaps), default=0),
            "cosine": max((1 - gap.cosine for gap in gaps), default=0),
            "answers": wrong_answers(sample),
        }
        for test, figure in ranks.items():
            if test not in self._champions or figure > self._champions[test][0]:
                self._champions[test] = figure, trial
        # A flipped prediction is what the user will want to look into.
        has_flips = any(reading.flips for reading in sample.readings.values())
        self._worst.append(((has_flips, rank), output_bytes + size_of(trial.feed.a), trial))
        if not self._keeps_all:
            self._worst.sort(key=lambda entry: entry[0], reverse=True)
            del self._worst[MOST_TRIALS:]
            while (
                len(self._worst) > _FEWEST_TRIALS and sum(size for _, size, _ in self._worst) > _TRIAL_BYTES
            ):
                self._worst.pop()


def wrong_answers(sample: Sample) -> float:
    """The share of the boxes or predictions on which the models part, in the sample's worst output."""
    return max((reading.answers.wrong for reading in sample.readings.values()), default=0)


def _rank(criteria: Criteria, trial: Trial) -> tuple[int, float, float]:
    findings = (each for each in criteria.findings(trial.sample) if None not in (each.port.a, each.port.b))
    return max((finding.rank for finding in findings), default=(0, 0.0, 0.0))


def size_of(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(size_of, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 8)

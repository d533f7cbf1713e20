"""Decide what a difference on an edge case means: a fault, or only a warning."""

from typing import NamedTuple

import numpy as np

from onnxlab import metrics
from onnxlab.graph.ports import Port
from onnxlab.metrics import elements
from onnxlab.verdict.judging.criteria import Finding
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.judging.reason import describe
from onnxlab.verdict.records import Trial
from onnxlab.verdict.referee.referee import is_gross
from onnxlab.verdict.search.edge_cases import EdgeCase
from onnxlab.verdict.search.input_space import InputSpace

STATUSES = ("skipped", "agrees", "warning", "differs")  # each more telling than the one before


class Ruling(NamedTuple):
    """What one sample of an edge showed."""

    status: str
    detail: str = ""

    @property
    def weight(self) -> tuple[int, bool]:
        return STATUSES.index(self.status), bool(self.detail)


class Triage:
    """`judge` holds the ordinary samples, which agreed."""

    def __init__(self, judge: Judge, space: InputSpace) -> None:
        self._criteria, self._space, self._pair = judge.criteria, space, space.pair
        self._admitted: dict[
            Port, float
        ] = {}  # the largest error, relative to the output's typical magnitude
        # An output is lossy if it has a narrow float type, or agrees only under the user's tolerance.
        self._lossy = {each.port for each in judge.outputs if self._pair.format_of(each.port).is_narrow}
        for finding in judge.findings:
            reading = finding.reading
            if reading.gap.bits:
                error = reading.gap.max_abs / (reading.typical or 1)
                self._admitted[finding.port] = max(self._admitted.get(finding.port, 0), error)
                if reading.rounding and reading.rounding.failing:
                    self._lossy.add(finding.port)

    def is_undecided(self, trial: Trial) -> bool:
        """Whether a glance was not enough to say that the models agree."""
        return any(each.status != "match" for each in self._criteria.findings(trial.sample, trial.judged))

    def is_lost(self, trial: Trial) -> bool:
        """Whether A's own NaN or infinities leave nothing to compare."""
        findings = self._criteria.findings(trial.sample)
        return any(map(_a_is_lost, findings)) or all(each.reading.only_nan for each in findings)

    def suspects(self, trial: Trial) -> list[Finding]:
        """The outputs that are beyond tolerance, as far as A handles the input."""
        if trial.sample.timed_out or "A" in trial.sample.errors:
            return []
        findings = self._criteria.findings(trial.sample, trial.judged)
        return [each for each in findings if each.status == "mismatch" and not _a_is_lost(each)]

    def outcome(self, edge: EdgeCase, trial: Trial) -> Ruling:
        errors = trial.sample.errors
        if "A" in errors:
            return Ruling("skipped", f"A rejects it: {errors['A']}")
        if trial.sample.timed_out or trial.sample.is_out_of_memory:
            return Ruling("warning", f"B ran out of time or memory: {errors['B']}")
        if not (suspects := self.suspects(trial)):
            if self.is_lost(trial):
                return Ruling("skipped", "A gives NaN or infinity")
            return self._agreement(self._criteria.findings(trial.sample))
        worst_first = sorted(suspects, key=lambda each: each.rank, reverse=True)
        return max((self._classify(edge, trial, each) for each in worst_first), key=lambda each: each.weight)

    def _agreement(self, findings: list[Finding]) -> Ruling:
        amplified = [
            each for each in findings if each.reading.rounding and each.reading.rounding.explained_by
        ]
        for each in amplified:
            ruling, format = each.reading.rounding, self._pair.format_of(each.port, each.reading.gap)
            if (
                ruling
                and ruling.explained_by == "spread"
                and format.is_narrow
                and is_gross(self._pair, each.port, each.reading)
            ):
                lost = (
                    f"has a relative L2 error of {each.reading.gap.rel_l2:.3g}, from {format.name}'s rounding"
                )
                return Ruling("warning", describe(each._replace(detail=lost)))
        return Ruling(
            "agrees", "they are apart only by rounding, which this edge amplifies" if amplified else ""
        )

    def _classify(self, edge: EdgeCase, trial: Trial, finding: Finding) -> Ruling:
        gap = finding.reading.gap
        what = describe(finding) if finding.detail else f"output {finding.port.name!r} misses the requirement"
        is_broken = bool(gap.problem or gap.unmatched)
        if finding.reading.rounding and not finding.reading.rounding.failing:
            return Ruling("warning", f"{what}, though rounding explains that")
        if not is_broken and self._is_admitted(finding):
            return Ruling("warning", f"{what}, which is the ordinary samples' error, amplified")
        if not gap.problem and self._only_at_padding(trial, finding):
            if edge.standing != "real":
                return Ruling("agrees", "they differ only at padded positions")
            return Ruling("warning", f"{what}, but only at padded positions")
        is_real = edge.standing == "real" or (edge.standing == "undefined" and is_broken)
        if not is_real or (edge.is_extreme and finding.port in self._lossy) or finding.is_averaged:
            return Ruling("warning", what)
        return Ruling("differs", what)

    def _is_admitted(self, finding: Finding) -> bool:
        """Whether the error that the user's tolerance admits on ordinary samples accounts for it."""
        reading = finding.reading
        if not reading.gap.bits:  # That error also tips a class between scores that are nearly equal.
            return (
                bool(self._lossy)
                and not self._criteria.is_refereed(finding.port, reading)
                and finding.fraction < 0.5
            )
        return not self._criteria.is_new_error(
            finding, self._admitted.get(finding.port, 0) * (reading.typical or 1)
        )

    def _only_at_padding(self, trial: Trial, finding: Finding) -> bool:
        """What a model makes of a padded position is never used, and exporters fill it as they like."""
        a, b = trial.judged[0][finding.port.a or ""], trial.judged[1][finding.port.b or ""]
        masks = [trial.feed.value(port) for port in self._space.ports("mask") if port in trial.feed.why]
        masks = [mask for mask in masks if isinstance(mask, np.ndarray) and mask.ndim == 2]
        if not masks or not isinstance(a, np.ndarray) or a.ndim < 3 or len(a) != len(masks[0]):
            return False
        # A decoder's mask also spans its cache, whereas its scores are for the new tokens only.
        tokens = [elements.shape(trial.feed.value(port)) or () for port in self._space.ports("index")]
        lengths = {masks[0].shape[1], *(shape[1] for shape in tokens if len(shape) == 2)}
        limits = self._criteria.limits(finding.port, finding.reading)
        differs = np.zeros(a.shape, bool)
        atol = max(limits.atol, limits.rtol * finding.reading.typical)
        differs.flat[metrics.failing(a.reshape(-1), b.reshape(-1), atol, limits.rtol)] = True
        for axis in range(1, a.ndim - 1):
            if a.shape[axis] in lengths and 0 < a.shape[axis] <= masks[0].shape[1]:
                is_token = masks[0][:, -a.shape[axis] :] != 0
                if differs.any() and not np.moveaxis(differs, axis, 1)[is_token].any():
                    return True
        return False


def _a_is_lost(finding: Finding) -> bool:
    """Whether A has NaN or an infinity that B does not share. An input counts only if A handles it."""
    gap = finding.reading.gap
    return gap.unmatched > gap.nonfinite_b - gap.nonfinite_a

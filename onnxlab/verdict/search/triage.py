"""Decide what a difference on an edge means: a fault, a warning, or only rounding that the edge amplified."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import elements
from onnxlab.verdict.judging.criteria import Finding
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.judging.reason import describe
from onnxlab.verdict.records import Trial
from onnxlab.verdict.referee.nudging import Nudging, failing
from onnxlab.verdict.search import ties
from onnxlab.verdict.search.edge_cases import EdgeCase
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies.targeted import Targeting

STATUSES = ("skipped", "agrees", "warning", "differs")  # each more telling than the one before

_STANDS_OUT = 5  # times the largest error of the ordinary samples
_MARGIN = 3  # times the default tolerance, which was chosen for ordinary values
_CLOSE = 0.1  # of the tolerance; an error varies about tenfold from one sample to the next
_LOSSY = 1e-4  # a relative error on ordinary samples that float32 does not explain


class Ruling(NamedTuple):
    """What one sample of an edge showed."""

    status: str
    detail: str = ""

    @property
    def weight(self) -> tuple[int, bool]:
        return STATUSES.index(self.status), bool(self.detail)


class Triage:
    """`judge` holds the ordinary samples, which agreed, and `run` runs both models on a feed."""

    def __init__(
        self, judge: Judge, space: InputSpace, targeting: Targeting, run: Callable[[Feed], Trial]
    ) -> None:
        self._criteria, self._changes = judge.criteria, judge.evidence.changes
        self._space, self._targeting, self._run = space, targeting, run
        self._usual_error: dict[Port, float] = {}  # the largest, relative to the output's typical magnitude
        self._is_lossy = any(each.narrow for each in space.pair.precisions.values())
        for finding in judge.findings:
            reading = finding.reading
            if reading.gap.bits:
                error = reading.gap.max_abs / (reading.typical or 1)
                self._usual_error[finding.port] = max(self._usual_error.get(finding.port, 0), error)
                self._is_lossy |= reading.gap.rel_l2 > _LOSSY

    def is_close_call(self, findings: Iterable[Finding]) -> bool:
        """Whether a float32 output is off by more than rounding, and just within its default tolerance."""
        for finding in filter(self._is_plain_float32, findings):
            reading, limits = finding.reading, self._criteria.limits(finding.port, finding.reading)
            is_unexplained = not (reading.gap.rounding or reading.noise)
            if (
                reading.frontier
                and is_unexplained
                and reading.frontier.excess(limits.atol, limits.rtol) > _CLOSE
            ):
                return True
        return False

    def _is_plain_float32(self, finding: Finding) -> bool:
        """Whether an output was computed in float32 and has the default tolerance."""
        is_float32 = finding.reading.gap.bits == 32 and not self._space.pair.precisions[finding.port].narrow
        return is_float32 and self._criteria.is_default(finding.port)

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
        if trial.sample.timed_out or any(word in errors.get("B", "").lower() for word in ("memory", "alloc")):
            return Ruling("warning", f"B ran out of time or memory: {errors['B']}")
        if not (suspects := self.suspects(trial)):
            findings = self._criteria.findings(trial.sample)
            is_lost = any(_a_is_lost(each) for each in findings) or all(
                each.reading.only_nan for each in findings
            )
            return Ruling("skipped", "A gives NaN or infinity") if is_lost else Ruling("agrees")
        nudging = Nudging(trial, self._space, self._run)
        outcomes = []
        for finding in sorted(suspects, key=lambda each: each.rank, reverse=True):
            outcomes.append(self._classify(edge, trial, finding, nudging))
            if outcomes[-1].status == "differs":
                break
        return max(outcomes, key=lambda each: each.weight)

    def _classify(self, edge: EdgeCase, trial: Trial, finding: Finding, nudging: Nudging) -> Ruling:
        gap = finding.reading.gap
        what = describe(finding) if finding.detail else f"output {finding.port.name!r} misses the requirement"
        is_broken = bool(gap.problem or gap.unmatched)
        if self._is_rounding(edge, finding, nudging, is_broken):
            if self._criteria.is_default(finding.port):
                return Ruling("agrees", "they are apart only by rounding, which this edge amplifies")
            return Ruling("warning", f"{what}, though rounding explains that")
        if not gap.problem and self._only_at_padding(trial, finding):
            if edge.standing != "real":
                return Ruling("agrees", "they differ only at padded positions")
            return Ruling("warning", f"{what}, but only at padded positions")
        is_real = edge.standing in ("ordinary", "real") or (edge.standing == "undefined" and is_broken)
        if not is_real or (edge.is_extreme and self._is_lossy) or finding.is_averaged:
            return Ruling("warning", what)
        return Ruling("differs", what)

    def _is_rounding(self, edge: EdgeCase, finding: Finding, nudging: Nudging, is_broken: bool) -> bool:
        port, reading = finding.port, finding.reading
        limits = self._criteria.limits(port, reading)
        if is_broken:
            return not self._tie_rule_changed and nudging.breaks_a(port)
        if reading.frontier and not (edge.standing == "ordinary" and self._is_plain_float32(finding)):
            if reading.gap.max_abs <= _STANDS_OUT * self._usual_error.get(port, 0) * (reading.typical or 1):
                return True
            if (
                self._criteria.is_default(port)
                and reading.frontier.excess(limits.atol, limits.rtol) <= _MARGIN
            ):
                return True
        elif (
            not reading.frontier
            and self._is_lossy
            and finding.fraction < 0.5
            and not self._space.ports("float")
        ):
            return True  # A class flipped between near-equal scores, and there is no float input to nudge.
        return not self._tie_rule_changed and not nudging.withstands(port, limits.atol, limits.rtol)

    @cached_property
    def _tie_rule_changed(self) -> bool:
        return not self._is_lossy and ties.rule_changed(self._space.pair, self._changes, self._targeting)

    def _only_at_padding(self, trial: Trial, finding: Finding) -> bool:
        """What a model makes of a padded position is never used, and exporters fill it as they like."""
        a, b = trial.a[finding.port.a or ""], trial.b[finding.port.b or ""]
        masks = [trial.feed.value(port) for port in self._space.ports("mask")]
        masks = [mask for mask in masks if isinstance(mask, np.ndarray) and mask.ndim == 2]
        if not masks or not isinstance(a, np.ndarray) or a.ndim < 3 or len(a) != len(masks[0]):
            return False
        # A decoder's mask also spans its cache, whereas its scores are for the new tokens only.
        tokens = [elements.shape(trial.feed.value(port)) or () for port in self._space.ports("index")]
        lengths = {masks[0].shape[1], *(shape[1] for shape in tokens if len(shape) == 2)}
        limits = self._criteria.limits(finding.port, finding.reading)
        differs = failing(a.reshape(-1), b.reshape(-1), limits.atol, limits.rtol).reshape(a.shape)
        for axis in range(1, a.ndim - 1):
            if a.shape[axis] in lengths and 0 < a.shape[axis] <= masks[0].shape[1]:
                is_token = masks[0][:, -a.shape[axis] :] != 0
                if not np.moveaxis(differs, axis, 1)[is_token].any():
                    return True
        return False


def _a_is_lost(finding: Finding) -> bool:
    """Whether A has NaN or an infinity that B does not share. An input counts only if A handles it."""
    gap = finding.reading.gap
    return gap.unmatched > gap.nonfinite_b - gap.nonfinite_a

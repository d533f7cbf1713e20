"""The test in force, applied to one output of one sample."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxlab import metrics
from onnxlab.errors import OptionError
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.metrics import Gap, elements
from onnxlab.metrics.tally import Tally
from onnxlab.verdict.judging.requirements import Requirement
from onnxlab.verdict.options import Tolerances, called, is_called
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Outputs, Reading, Sample

SEVERITY = {"match": 0, "inconclusive": 1, "mismatch": 2}
UNMEASURED = "may differ only by rounding, which was not measured under the first tolerances"
# An error that the user's tolerance admits varies from input to input. This many times it is another error.
_BEYOND_ADMITTED = 5


class Limits(NamedTuple):
    """The tolerances in force for one output in one sample, with the defaults filled in."""

    atol: float
    rtol: float
    max_rel_l2: float | None
    min_cosine: float | None


class Finding(NamedTuple):
    """One output in one sample, judged."""

    sample: Sample
    port: Port
    reading: Reading
    status: str
    detail: str = ""
    fraction: float = math.nan  # of the elements that fail the element test
    figure: float = math.inf  # ranks findings of one status: the larger, the worse by the test in force
    is_averaged: bool = False  # whether only the mean over all samples counts, and not this status
    step: int | None = None  # of a sequence: the first that goes wrong, or else the worst

    @property
    def rank(self) -> tuple[int, float, float]:
        severity = 0 if self.is_averaged else SEVERITY[self.status]
        return severity, math.inf if math.isnan(self.figure) else self.figure, self.reading.gap.badness


class Criteria:
    """The user's tolerances and requirements, and the defaults that the models' precision sets."""

    def __init__(self, pair: Pair, tolerances: Tolerances, required: Sequence[Requirement] = ()) -> None:
        self.pair, self.tolerances, self.required = pair, tolerances, required
        self.check_names(None if pair.options.postprocess else pair.all_outputs)
        self._metrics = list(pair.options.metrics)
        if unknown := [each.metric for each in required if each.metric not in self._metrics]:
            raise OptionError(f"The metric {unknown[0]!r} was not measured. Call compare again with require.")
        self._scales: dict[Port, float] = {}
        self._limits: dict[Port, list[float | None]] = {}

    def check_names(self, outputs: Sequence[Port] | None) -> None:
        """Only a run tells what `postprocess` calls its outputs, so until then they are None."""
        self.tolerances.check(outputs)
        axes = self.pair.options.class_axis
        named = [("class_axis", name) for name in (axes if isinstance(axes, Mapping) else ())]
        for option, name in (*named, *(("require", each.output) for each in self.required)):
            if name is not None and outputs is not None:
                called(outputs, name, option)

    def has_element_tolerance(self, port: Port) -> bool:
        atol, rtol, *_ = self._given(port)
        return atol is not None or rtol is not None

    def is_refereed(self, port: Port, reading: Reading) -> bool:
        """Whether the user has left it to the referee how close this output must be."""
        return self.has_element_test(port, reading) and not self.has_element_tolerance(port)

    def has_element_test(self, port: Port, reading: Reading) -> bool:
        """Whether neither `max_rel_l2` nor a requirement has replaced it."""
        return self._given(port)[2] is None and not self.is_covered(port, reading)

    def is_covered(self, port: Port, reading: Reading) -> bool:
        """Whether a requirement is clearly about this output of B, and so takes the place of its own test."""
        return any(
            each.metric != "accuracy_a" and (each.output or each.metric not in reading.answers.unclear)
            for each, _ in self.requirements(port, reading)
        )

    def limits(self, port: Port, reading: Reading) -> Limits:
        if not reading.gap.bits:
            return Limits(0.0, 0.0, None, None)
        atol, rtol, max_rel_l2, min_cosine = self._given(port)
        if atol is None and rtol is not None:
            atol = rtol * reading.typical
        if rtol is None:
            rtol = self.pair.format_of(port, reading.gap).rtol
        if atol is None:
            atol = (
                reading.rounding.atol
                if reading.rounding and reading.rounding.atol
                else rtol * reading.typical
            )
        return Limits(atol, rtol, max_rel_l2, min_cosine)

    def is_new_error(self, finding: "Finding", admitted: float) -> bool:
        """Whether a difference is more than a variation of a largest absolute error that passed elsewhere."""
        gap = finding.reading.gap
        if finding.status != "mismatch" or finding.is_averaged:
            return False
        return (
            self.is_refereed(finding.port, finding.reading)
            or not gap.bits
            or gap.max_abs > _BEYOND_ADMITTED * admitted
        )

    def requirements(self, port: Port, reading: Reading) -> list[tuple[Requirement, Tally]]:
        """The requirements that apply to an output, each with its figures."""
        if not self.required:
            return []
        by_metric = dict(zip(self._metrics, reading.tallies, strict=False))
        # The outputs of a detector are judged together, whichever of them a requirement names.
        partners = [Port(name, name) for name in reading.answers.together]
        return [
            (each, tally)
            for each in self.required
            if (tally := by_metric.get(each.metric))
            and (
                each.output is None
                or is_called(port, each.output)
                or (each.metric == "boxes" and any(is_called(other, each.output) for other in partners))
            )
        ]

    def findings(self, sample: Sample, outputs: tuple[Outputs, Outputs] | None = None) -> list[Finding]:
        """A finding for each output. With the tensors at hand, failing elements can be counted anew."""
        if sample.steps:
            return [self._over_steps(sample, port) for port in sample.readings]
        return [self._find(sample, port, reading, outputs) for port, reading in sample.readings.items()]

    def _over_steps(self, sample: Sample, port: Port) -> Finding:
        """It has the figures of the worst step, and says what is wrong at the first that fails."""
        sound, last = sample._replace(errors={}) if sample.errors else sample, len(sample.steps) - 1
        found = [
            self._find(sample if number == last else sound, port, step.readings[port], None)._replace(
                step=number
            )
            for number, step in enumerate(sample.steps)
        ]
        worst, whole = max(found, key=lambda each: each.rank), sample.readings[port]
        first = next(
            each for each in found if (each.status, each.is_averaged) == (worst.status, worst.is_averaged)
        )
        first = worst if worst.status == "match" else first
        if worst.is_averaged:
            return self._find(sample, port, whole, None)._replace(step=first.step)
        reading = worst.reading._replace(
            tallies=whole.tallies, flips=whole.flips, rows=whole.rows, answers=whole.answers
        )
        return first._replace(reading=reading, fraction=worst.fraction, figure=worst.figure)

    def _find(
        self, sample: Sample, port: Port, reading: Reading, outputs: tuple[Outputs, Outputs] | None
    ) -> Finding:
        ruling = reading.rounding if self.is_refereed(port, reading) else None
        if ruling and not ruling.is_settled:
            return Finding(sample, port, reading, "inconclusive", UNMEASURED)
        if ruling and reading.gap.problem and not ruling.failing:
            return Finding(sample, port, reading, "match", figure=0)
        required, is_covered = self.requirements(port, reading), self.is_covered(port, reading)
        if is_covered and reading.gap.problem:  # Lists of detections may have any length.
            return _averaged(Finding(sample, port, reading, "match"), required)
        if failure := _not_comparable(sample, port, reading):
            return Finding(sample, port, reading, *failure)
        limits = self.limits(port, reading)
        if reading.rounding and (ruling or (reading.gap.bits and not self.has_element_tolerance(port))):
            fraction = reading.rounding.failing / reading.size
        else:
            fraction = _failing_fraction(port, reading, limits, outputs)
        fault, figure = self._test(port, reading, limits, fraction, by_element=not is_covered)
        finding = Finding(sample, port, reading, "mismatch" if fault else "match", fault, fraction, figure)
        return finding if fault or not required else _averaged(finding, required)

    def _given(self, port: Port) -> list[float | None]:
        if port not in self._limits:
            self._limits[port] = [self.tolerances.of(option, port) for option in Limits._fields]
        return self._limits[port]

    def _test(
        self, port: Port, reading: Reading, limits: Limits, fraction: float, by_element: bool
    ) -> tuple[str, float]:
        """What is wrong, if anything, and the figure by which the test ranks samples."""
        gap = reading.gap
        # All samples of an output share one scale, so that the absolute error ranks them.
        scale = self._scales.setdefault(port, reading.typical or 1.0)
        if not gap.bits:
            fault = f"differs in {percent(fraction)} of its elements, which must be exact"
            return fault if by_element and fraction else "", fraction
        if gap.unmatched:
            return f"has NaN or infinity in {gap.unmatched:,} places where the other side does not", math.inf
        if limits.max_rel_l2 is not None and not gap.rel_l2 <= limits.max_rel_l2:
            fault = f"has a relative L2 error of {gap.rel_l2:.3g}, above max_rel_l2={limits.max_rel_l2:.3g}"
            return fault, gap.rel_l2
        if limits.max_rel_l2 is None and by_element and fraction:
            share = "some" if math.isnan(fraction) else percent(fraction)
            given = f"atol={limits.atol:.2g} and rtol={limits.rtol:.2g}"
            bound = given if self.has_element_tolerance(port) else "what rounding explains"
            fault = f"differs by up to {gap.max_abs:.3g}, with {share} of its elements beyond {bound}"
            return fault, gap.max_abs / scale
        if limits.min_cosine is not None and not gap.cosine >= limits.min_cosine:
            return (
                f"has a cosine of {gap.cosine:.7g}, below min_cosine={limits.min_cosine:.7g}",
                1 - gap.cosine,
            )
        if limits.max_rel_l2 is None:
            return "", gap.max_abs / scale
        return "", 1 - gap.cosine if limits.max_rel_l2 == math.inf and limits.min_cosine else gap.rel_l2


def _averaged(finding: Finding, required: Sequence[tuple[Requirement, Tally]]) -> Finding:
    means = [(each, tally.mean) for each, tally in required if tally.rows]
    status = "match" if all(each.holds(mean) for each, mean in means) else "mismatch"
    shortfall = max((each.shortfall(mean) for each, mean in means), default=-math.inf)
    finding = finding._replace(status=status, figure=shortfall)
    if finding.sample.is_added and finding.sample.overflow and status != "match":
        return finding._replace(detail="misses the requirement")  # It is in no mean, and must not be lost.
    return finding._replace(is_averaged=True)


def _failing_fraction(
    port: Port, reading: Reading, limits: Limits, outputs: tuple[Outputs, Outputs] | None
) -> float:
    """NaN where some elements are known to fail, but the tensors are gone and they cannot be counted."""
    counted = reading.counted
    if counted and (counted.atol, counted.rtol) == (limits.atol, limits.rtol):
        return counted.failing / reading.size
    if reading.frontier is None:
        return 0.0
    if reading.frontier.excess(limits.atol, limits.rtol) <= 1:
        return reading.gap.unmatched / reading.size
    if outputs is None:
        return math.nan
    a, b = (
        elements.flatten(side[name or ""])[1] for side, name in zip(outputs, (port.a, port.b), strict=True)
    )
    return metrics.failing(a, b, limits.atol, limits.rtol).size / reading.size


def _not_comparable(sample: Sample, port: Port, reading: Reading) -> tuple[str, str] | None:
    """The status and the cause, for an output whose elements cannot be compared."""
    if port.a is None or port.b is None:
        return "mismatch", f"is missing from {'B' if port.b is None else 'A'}"
    if sample.errors:
        is_undecided = sample.timed_out or len(sample.errors) == 2
        return "inconclusive" if is_undecided else "mismatch", _failure(sample)
    if reading.gap.problem:
        return "mismatch", _problem(reading.gap)
    return ("inconclusive", "holds only NaN on both sides") if reading.only_nan else None


def _failure(sample: Sample) -> str:
    (side, error), *others = sample.errors.items()
    if sample.timed_out:
        return f"{side} timed out: {error}"
    if others:
        return f"neither model runs: {error}"
    return f"{side} fails on inputs that {'B' if side == 'A' else 'A'} takes: {error}"


def _problem(gap: Gap) -> str:
    if gap.problem.startswith("missing"):
        return f"is {gap.problem}"
    if gap.problem == "type" and gap.dtype_a != gap.dtype_b:
        return f"is {gap.dtype_a} in A and {gap.dtype_b} in B"
    if gap.problem == "type" or gap.shape_a == gap.shape_b:
        return "differs in structure: its kind, its keys or its items' shapes"
    return f"has the shape {types.shape_text(gap.shape_a)} in A and {types.shape_text(gap.shape_b)} in B"


def percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"

"""Apply tolerances to the evidence: a status for each output and sample, then the verdict and its reason."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxlab import metrics
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.verdict.options import Tolerances
from onnxlab.verdict.records import Evidence, Reading, Sample
from onnxlab.wording import quote, quoted

NARROW_RTOL = 2e-2
_SEVERITY = {"match": 0, "inconclusive": 1, "mismatch": 2}


class Finding(NamedTuple):
    """One output in one sample, judged."""

    sample: Sample
    port: Port
    reading: Reading
    status: str
    detail: str = ""
    fraction: float = math.nan  # of elements that fail the element test

    def severity(self, error: float) -> tuple[int, float]:
        return _SEVERITY[self.status], math.inf if math.isnan(error) else error


def default_rtol(evidence: Evidence, bits: int) -> float:
    return NARROW_RTOL if evidence.narrow_floats or bits <= 16 else 1e-9 if bits == 64 else 1e-4


class Limits(NamedTuple):
    """The tolerances in force for one output in one sample, with the defaults filled in."""

    atol: float
    rtol: float
    max_rel_l2: float | None
    min_cosine: float | None


class Judge:
    """The verdict that one set of tolerances gives on the evidence."""

    def __init__(self, evidence: Evidence, tolerances: Tolerances) -> None:
        self._evidence, self._tolerances = evidence, tolerances
        self.findings = self._find(evidence.samples)
        by_port: dict[Port, list[Finding]] = {}
        for finding in self.findings:
            by_port.setdefault(finding.port, []).append(finding)
        # One output's samples share a scale, so absolute error ranks them; outputs need the relative one.
        self.outputs = [
            max(each, key=lambda f: f.severity(f.reading.gap.max_abs)) for each in by_port.values()
        ]
        self.worst = max(self.outputs, key=lambda f: f.severity(f.reading.gap.rel_l2), default=None)
        self.verdict = self.worst.status if self.worst else "inconclusive"

    def reason(self) -> str:
        text = "; ".join([self._lead(), *self._caveats()])
        return f"{text[0].upper()}{text[1:]}."

    def limits(self, port: Port, reading: Reading) -> Limits:
        if not reading.gap.bits:
            return Limits(0.0, 0.0, None, None)
        atol, rtol, max_rel_l2, min_cosine = (
            self._tolerances.of(option, (port.a, port.b)) for option in Limits._fields
        )
        rtol = default_rtol(self._evidence, reading.gap.bits) if rtol is None else rtol
        return Limits(rtol * reading.typical if atol is None else atol, rtol, max_rel_l2, min_cosine)

    def _find(self, samples: Sequence[Sample]) -> list[Finding]:
        return [
            Finding(sample, port, reading, *self._judge(sample, port, reading))
            for sample in samples
            for port, reading in sample.readings.items()
        ]

    def _judge(self, sample: Sample, port: Port, reading: Reading) -> tuple[str, str, float]:
        gap = reading.gap
        if port.a is None or port.b is None:
            return "mismatch", f"is missing from {'B' if port.b is None else 'A'}", math.nan
        if sample.errors:
            undecided = sample.timed_out or len(sample.errors) == 2
            return "inconclusive" if undecided else "mismatch", _failure(sample), math.nan
        if gap.problem:
            return "mismatch", _problem(reading), math.nan
        if reading.only_nan:
            return "inconclusive", "holds only NaN on both sides", math.nan
        if reading.spooled is None:
            return "match", "", 0.0
        a, b = self._evidence.spool.get(reading.spooled)
        if not gap.bits:
            fraction = np.count_nonzero(a != b) / a.size
            return (
                "mismatch",
                f"differs in {_percent(fraction)} of its elements, which must be exact",
                fraction,
            )
        return self._judge_floats(port, reading, a, b)

    def _judge_floats(
        self, port: Port, reading: Reading, a: np.ndarray, b: np.ndarray
    ) -> tuple[str, str, float]:
        gap = reading.gap
        atol, rtol, max_rel_l2, min_cosine = self.limits(port, reading)
        fraction = metrics.count_failing(a, b, atol, rtol) / a.size
        if gap.unmatched:
            fault = f"has NaN or infinity in {gap.unmatched:,} places where the other side does not"
        elif max_rel_l2 is None and fraction:
            fault = (
                f"differs by up to {gap.max_abs:.3g}, with {_percent(fraction)} of its elements "
                f"beyond atol={atol:.2g} and rtol={rtol:.2g}"
            )
        elif max_rel_l2 is not None and not gap.rel_l2 <= max_rel_l2:
            fault = f"has a relative L2 error of {gap.rel_l2:.3g}, above max_rel_l2={max_rel_l2:.3g}"
        elif min_cosine is not None and not gap.cosine >= min_cosine:
            fault = f"has a cosine of {gap.cosine:.7g}, below min_cosine={min_cosine:.7g}"
        else:
            return "match", "", fraction
        return "mismatch", fault, fraction

    def _lead(self) -> str:
        if self.worst is None:
            return "the models have no output to compare"
        if self.verdict != "match":
            return self._describe(self.worst) + self._remedy(self.worst)
        outputs, samples = len(self._evidence.outputs), len(self._evidence.samples)
        subject = "the output agrees" if outputs == 1 else f"all {outputs} outputs agree"
        largest = max(
            finding.reading.gap.max_abs if finding.reading.gap.bits else 0 for finding in self.findings
        )
        how = f"within tolerance (largest error {largest:.3g})" if largest else "exactly"
        return f"{subject} {how} on {samples} sample{'s' * (samples > 1)}"

    def _describe(self, finding: Finding) -> str:
        sample = finding.sample
        if None in finding.port[:2]:
            return f"output {quote(finding.port.name)} {finding.detail}"
        where = f"sample {sample.number}" + (f", {sample.sizes}" if sample.sizes else "")
        subject = "" if sample.errors else f"output {quote(finding.port.name)} "
        return f"{subject}{finding.detail} ({where})"

    def _remedy(self, finding: Finding) -> str:
        if None in finding.port[:2]:
            return "; pair it with names={...}, or leave it out with outputs=[...]"
        if finding.status != "inconclusive":
            return ""
        if finding.sample.timed_out:
            return "; raise timeout, or feed smaller inputs with dims or inputs"
        if all(fed.why == "given" for fed in self._evidence.fed):
            return "; try other inputs"
        sizes = "sizes with dims={...}, " if finding.sample.errors and finding.sample.sizes else ""
        return f"; set {sizes}value ranges with ranges={{...}}, or pass real inputs={{...}}"

    def _caveats(self) -> Iterator[str]:
        evidence = self._evidence
        for what, ports in (("inputs", evidence.inputs), ("outputs", evidence.outputs)):
            if pairs := [f"{quote(port.a)} with {quote(port.b)}" for port in ports if port.by_position]:
                yield f"{what} were paired by position ({', '.join(pairs[:3])}{', …' * (len(pairs) > 3)})"
        if narrow := " and ".join(evidence.narrow_floats):
            if any(
                all(self._tolerances.of(o, p[:2]) is None for o in ("rtol", "max_rel_l2"))
                for p in evidence.outputs
            ):
                yield f"rtol is {NARROW_RTOL:g} because of {narrow}"
            if "float16" in evidence.narrow_floats:
                yield "the CPU may run float16 in float32, so check the layers for real overflow"
        if self.verdict == "match":
            if any(self._tolerances.of("max_rel_l2", port[:2]) == math.inf for port in evidence.outputs):
                yield "the size of the error was not limited, and cosine is blind to scale"
            if lone := [port.name for port in evidence.inputs if None in port[:2]]:
                yield f"only one of the models takes {quoted(lone, 3)}"
            yield from evidence.caveats
            yield from self._deployment()
            shown = {finding.port for finding in self.findings if not finding.reading.blank}
            if blank := [port.name for port in evidence.outputs if port not in shown]:
                yield f"{quoted(blank, 3)} held no finite value other than zero, which shows little"

    def _deployment(self) -> Iterator[str]:
        if failing := [
            finding for finding in self._find(self._evidence.deployed) if finding.status != "match"
        ]:
            worst = self._describe(max(failing, key=lambda f: f.severity(f.reading.gap.rel_l2)))
            yield f"but with B at optimization level 'all' they disagree: {worst}; see bisect_optimizers"


def _failure(sample: Sample) -> str:
    (side, error), *others = sample.errors.items()
    if sample.timed_out:
        return f"{side} timed out: {error}"
    if others:
        return f"neither model runs: {error}"
    return f"{side} fails on inputs that {'B' if side == 'A' else 'A'} takes: {error}"


def _problem(reading: Reading) -> str:
    gap = reading.gap
    if gap.problem == "type" and gap.dtype_a != gap.dtype_b:
        return f"is {gap.dtype_a} in A and {gap.dtype_b} in B"
    if gap.problem == "type" or gap.shape_a == gap.shape_b:
        return "differs in structure: its kind, its keys or its items' shapes"
    return f"has the shape {types.shape_text(gap.shape_a)} in A and {types.shape_text(gap.shape_b)} in B"


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"

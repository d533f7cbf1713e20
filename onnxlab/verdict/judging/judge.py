"""Add the findings of all samples up to a status for each output, and those to the verdict."""

from functools import cached_property
from typing import NamedTuple

from onnxlab.errors import OptionError
from onnxlab.graph.ports import Port
from onnxlab.metrics.scores import IGNORED_LABEL, Score
from onnxlab.metrics.tally import Tally, interval
from onnxlab.verdict.judging.criteria import SEVERITY, Criteria, Finding, percent
from onnxlab.verdict.judging.requirements import Requirement
from onnxlab.verdict.records import Evidence
from onnxlab.wording import quote


class Condition(NamedTuple):
    """A requirement on one output, with the figures of all rows."""

    port: Port
    requirement: Requirement
    tally: Tally
    is_share: bool

    @property
    def holds(self) -> bool:
        return self.requirement.holds(self.tally.mean)

    def __str__(self) -> str:
        requirement, tally = self.requirement, self.tally
        if not self.is_share:
            wanted = f"{requirement.relation} {requirement.limit:g} required"
            return f"{requirement.metric} averages {tally.mean:.6g} over {tally.rows:,} rows ({wanted})"
        relation = "" if requirement.relation == ">=" else f"{requirement.relation} "
        figures = f"({100 * tally.mean:.4g}%; {relation}{100 * requirement.limit:.4g}% required)"
        claim = _CLAIMS[requirement.metric]
        if tally.is_binary:  # Each row holds one prediction, which is right or wrong.
            return f"{round(tally.total):,} of {tally.rows:,} predictions {claim} {figures}"
        return f"{percent(tally.mean)} of the predictions in {tally.rows:,} rows {claim} {figures}"


_CLAIMS = {
    "top1": "agree",
    "top5": "of A are among B's first five",
    "accuracy_a": "of A are right",
    "accuracy_b": "of B are right",
}


class Judge:
    """The verdict that some criteria give on the evidence."""

    def __init__(self, evidence: Evidence, criteria: Criteria) -> None:
        self.evidence, self.criteria = evidence, criteria
        self.findings = [
            finding
            for sample in evidence.samples
            for finding in criteria.findings(sample, evidence.outputs.get(sample.number))
        ]
        self._by_port: dict[Port, list[Finding]] = {}
        for finding in self.findings:
            self._by_port.setdefault(finding.port, []).append(finding)
        self.outputs = [self._summed(findings) for findings in self._by_port.values()]
        self.worst = max(self.outputs, key=lambda each: (SEVERITY[each.status], each.rank), default=None)
        self.verdict = self.worst.status if self.worst else "inconclusive"
        if self.verdict == "match" and (self.doubts or not self.compared_anything):
            self.verdict = "inconclusive"
            self.outputs = [finding._replace(status="inconclusive") for finding in self.outputs]

    @property
    def compared_anything(self) -> bool:
        return any(finding.reading.size for finding in self.findings)

    @property
    def empty_outputs(self) -> list[Port]:
        """Those that held nothing in any sample, if nothing else is amiss."""
        if any(finding.status != "match" for finding in self.findings):
            return []
        return [port for port, each in self._by_port.items() if not any(one.reading.size for one in each)]

    @property
    def doubts(self) -> dict[int, str]:
        """For each region that may make the models differ, though no input has shown it: why."""
        return {number: alone.doubt for number, alone in self.evidence.alone.items() if alone.doubt}

    @cached_property
    def tallies(self) -> dict[Port, list[Tally | None]]:
        """For each output, each metric's figures over all rows."""
        metrics = range(len(self.criteria.pair.options.metrics))
        return {port: [_total(each, place) for place in metrics] for port, each in self._by_port.items()}

    def interval(self, port: Port, name: str) -> tuple[float, float]:
        """The 95% interval of a metric's mean."""
        metrics = self.criteria.pair.options.metrics
        metric, samples = metrics[name], _tallies(self._by_port[port], list(metrics).index(name))
        low, high = interval(samples, is_share(metric), self.evidence.repeats)
        if isinstance(metric, Score):
            return max(low, metric.bounds[0]), min(high, metric.bounds[1])
        return low, high

    @cached_property
    def conditions(self) -> list[Condition]:
        metrics = self.criteria.pair.options.metrics
        return [
            Condition(port, requirement, tally, is_share(metrics[requirement.metric]))
            for port, tallies in (self.tallies.items() if self.criteria.required else ())
            for requirement, tally in self.criteria.requirements(tallies)
            if tally.rows
        ]

    def check_metrics(self) -> None:
        """A metric that suits no output would be passed over in silence."""
        if self.compared_anything and not any(each.reading.gap.problem for each in self.outputs):
            for place, (name, metric) in enumerate(self.criteria.pair.options.metrics.items()):
                suited = [tally for tallies in self.tallies.values() if (tally := tallies[place])]
                if not suited:
                    shapes = (
                        f"{quote(each.port.name)} is {each.reading.gap.shape_a}" for each in self.outputs
                    )
                    raise OptionError(
                        f"The metric {name!r} suits no output ({', '.join(shapes)[:300]}). Metrics about "
                        "classes need two or more scores along the last axis, or the class itself, and "
                        "labels of that kind. Give a function of your own in metrics={...}."
                    )
                if isinstance(metric, Score) and metric.needs_labels and not Tally.joined(suited).rows:
                    raise OptionError(
                        f"Every label is {IGNORED_LABEL}, so {name!r} has no row. Give the right classes."
                    )

    def _summed(self, findings: list[Finding]) -> Finding:
        """An output's worst finding, with the status that all of its samples together earn."""
        worst = max(findings, key=lambda finding: finding.rank)
        if worst.status != "match" and not worst.is_averaged:
            return worst
        holds = all(condition.holds for condition in self.conditions if condition.port == worst.port)
        return worst._replace(
            status="match" if holds else "mismatch", is_averaged=worst.is_averaged or not holds
        )


def is_share(metric: object) -> bool:
    return isinstance(metric, Score) and metric.is_share


def _tallies(findings: list[Finding], place: int) -> list[Tally]:
    readings = (finding.reading for finding in findings if not finding.sample.is_added)
    return [tally for reading in readings if reading.tallies and (tally := reading.tallies[place])]


def _total(findings: list[Finding], place: int) -> Tally | None:
    return Tally.joined(tallies) if (tallies := _tallies(findings, place)) else None

"""Add the findings of all samples up to a status for each output, and those to the verdict."""

import math
from functools import cached_property

from onnxlab.errors import OptionError
from onnxlab.graph.ports import Port
from onnxlab.metrics.scores import IGNORED_LABEL, Score
from onnxlab.metrics.tally import Tally, interval
from onnxlab.verdict.judging.conditions import Condition
from onnxlab.verdict.judging.criteria import SEVERITY, Criteria, Finding
from onnxlab.verdict.records import Evidence
from onnxlab.wording import quote

_NEEDS = {
    "classes": "Metrics about classes need two or more scores along the class axis, or the class itself, and "
    "labels of that kind. For a single score use 'decisions', or give your own function in metrics={...}.",
    "score": "It needs an output of floats.",
    "boxes": "It knows DETR's logits and boxes, YOLO's [images, 4 + classes, anchors], and boxes with scores "
    "and labels. For others, give a postprocess that returns 'boxes' (as corners), 'scores' and 'labels'.",
    "values": "Give a function of your own in metrics={...}.",
}

_LAST_BITS = 64  # machine epsilons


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
        self.passes = self.verdict == "match"  # whether or not the requirements are real tests
        if self.passes and (weak := {each.port for each in self.weak}):
            self.verdict = "inconclusive"
            self.outputs = [
                each._replace(status="inconclusive") if each.port in weak else each for each in self.outputs
            ]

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
    def is_suspect(self) -> bool:
        """Whether an output passes the strict test alone, though it differs in more than its last bits."""
        pair = self.evidence.pair
        refereed = [each for each in self.findings if self.criteria.is_refereed(each.port, each.reading)]
        return not any(
            each.reading.rounding and each.reading.rounding.explained_by for each in refereed
        ) and any(
            each.reading.gap.bits
            and each.reading.gap.rel_l2 > _LAST_BITS * pair.format_of(each.port, each.reading.gap).eps
            for each in refereed
        )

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
        """Each requirement on each output that it applies to."""
        found = []
        for port, findings in self._by_port.items() if self.criteria.required else ():
            readings = [each.reading for each in findings if not each.sample.is_added]
            applying = (one for each in readings for one, _ in self.criteria.requirements(port, each))
            tallies = dict(zip(self.criteria.pair.options.metrics, self.tallies[port], strict=True))
            for requirement in dict.fromkeys(applying):
                metric = self.criteria.pair.options.metrics[requirement.metric]
                score = metric if isinstance(metric, Score) else None
                tally, answers = tallies[requirement.metric] or Tally(), [each.answers for each in readings]
                condition = Condition(port, requirement, tally, score, answers)
                found += [condition] if tally.rows or condition.is_about_boxes else []
        return found

    @cached_property
    def weak(self) -> list[Condition]:
        """The conditions that replace an output's own test, though a broken B would meet them too."""
        by_port: dict[Port, list[Condition]] = {}
        for each in self.conditions:
            if each.requirement.metric != "accuracy_a":
                by_port.setdefault(each.port, []).append(each)
        return [
            conditions[0]
            for port, conditions in by_port.items()
            if all(each.weakness for each in conditions)
            and self.criteria.tolerances.of("max_rel_l2", port) in (None, math.inf)
            and any(self.criteria.is_covered(port, each.reading) for each in self._by_port[port])
        ]

    def check_metrics(self) -> None:
        """A metric that suits no output would be passed over in silence."""
        if self.criteria.pair.options.postprocess and not all(each.errors for each in self.evidence.samples):
            self.criteria.check_names(None if self.criteria.pair.options.outputs else list(self._by_port))
        if not self.compared_anything or any(each.reading.gap.problem for each in self.outputs):
            return
        for place, (name, metric) in enumerate(self.criteria.pair.options.metrics.items()):
            suited = [tally for tallies in self.tallies.values() if (tally := tallies[place])]
            if not suited:
                raise self._unsuited(f"The metric {name!r} suits no output", metric)
            if isinstance(metric, Score) and metric.needs_labels and not Tally.joined(suited).rows:
                raise OptionError(
                    f"Every label is {IGNORED_LABEL}, so {name!r} has no row. Give the right classes."
                )
        applied = (one for each in self.findings for one, _ in self.criteria.requirements(*each[1:3]))
        for each in set(self.criteria.required).difference(applied):
            metric = self.criteria.pair.options.metrics[each.metric]
            raise self._unsuited(f"The metric {each.metric!r} was not measured on {each.output!r}", metric)

    def _unsuited(self, what: str, metric: object) -> OptionError:
        shapes = ", ".join(f"{quote(each.port.name)} is {each.reading.gap.shape_a}" for each in self.outputs)
        about = metric.about if isinstance(metric, Score) else "values"
        return OptionError(f"{what} ({shapes[:300]}). {_NEEDS[about]}")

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

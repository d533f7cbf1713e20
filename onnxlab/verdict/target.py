"""A comparison's samples and tolerances as a fixed target, to hold many candidates for B against."""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import NamedTuple

from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.ports import Port
from onnxlab.runners import Timeout
from onnxlab.runners.pool import borrow
from onnxlab.verdict import output_stats
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.execution.executor import LocalExecutor
from onnxlab.verdict.execution.task import Task
from onnxlab.verdict.judging.criteria import Criteria, Finding
from onnxlab.verdict.judging.judge import Judge, is_share
from onnxlab.verdict.records import Context, Evidence, Sample, Trial
from onnxlab.verdict.tasks.scoring import by_rows


class Assessment(NamedTuple):
    """How a candidate did."""

    passed: bool
    name: str  # of the figure that is furthest from its limit: max_abs, rel_l2, cosine or a metric
    figure: float
    excess: float  # that figure against its limit: above 1 where the limit is missed
    rel_l2: float  # the mean of each sample's worst error, which moves even where `figure` does not
    figures: Mapping[str, float]  # by name, each where it is furthest from its limit


class Target:
    """`trials` holds each sample's `feed.a`, `feed.b` and A's outputs `a`, a counterexample included."""

    def __init__(self, evidence: Evidence, criteria: Criteria) -> None:
        self.evidence, self.criteria, self.pair = evidence, criteria, evidence.pair
        self.trials: list[Trial] = [trial for _, trial in sorted(evidence.trials.items())]

    def against(self, candidate: Model) -> "Target":
        """The same target for another model in B's place. Its precision may set other default tolerances."""
        pair = replace(self.pair, b=replace(self.pair.b, model=candidate))
        return Target(
            replace(self.evidence, pair=pair),
            Criteria(pair, self.criteria.tolerances, self.criteria.required),
        )

    def run(self, trials: Iterable[Trial]) -> Generator[Sample, None, None]:
        """Run B on the inputs of these trials as `compare` would, in real float16 too."""
        with borrow(self.pair.options.timeout) as worker:
            executor = LocalExecutor(self.criteria, Changes(self.pair), (), worker)
            for trial in trials:
                typical = {port: each.typical for port, each in trial.sample.readings.items()}
                context = Context(trial.sample.rows, trial.labels, typical)
                number, is_unoptimized = trial.sample.number, trial.sample.is_unoptimized
                task = Task(
                    number,
                    trial.feed,
                    context,
                    trial.draw,
                    "candidate",
                    {"A": trial.a},
                    is_unoptimized,
                    length=trial.length,
                )
                try:
                    yield executor.execute(task).sample
                except Timeout:
                    raise
                except RunError as error:  # A candidate that does not even load has simply failed.
                    yield trial.sample._replace(
                        readings=output_stats.read(self.criteria, trial.judged[0], {}, context),
                        errors={"B": str(error)},
                        steps=(),
                    )

    def is_failed_by(self, sample: Sample) -> bool:
        """Whether the target would be missed if all samples were like this one."""
        return any(finding.status != "match" for finding in self.criteria.findings(sample))

    def until_missed(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """These samples, up to the one after which the target is missed, whatever the others show."""
        rows = Counter[Port]()
        for each in self.trials:
            rows.update({port: _rows(each, port) for port in each.sample.readings})
        wrong: dict[object, float] = defaultdict(float)
        for sample in samples:
            yield sample
            for finding in self.criteria.findings(sample):
                if finding.status != "match" and not finding.is_averaged:
                    return
                for requirement, tally in self.criteria.requirements(finding.port, finding.reading):
                    # A share is at most 1 in each of the rows to come. How many boxes will come is not known.
                    metric = self.pair.options.metrics[requirement.metric]
                    if is_share(metric) and requirement.metric != "boxes" and requirement.holds(1):
                        key = finding.port, requirement
                        wrong[key] += tally.rows - tally.total
                        if not requirement.holds((rows[finding.port] - wrong[key]) / rows[finding.port]):
                            return

    def assess(self, samples: Sequence[Sample]) -> Assessment:
        """How far some samples are from the tolerances, or from what is required."""
        judge = Judge(replace(self.evidence, samples=samples, outputs={}), self.criteria)
        figures = [figure for finding in judge.findings for figure in self._figures(finding)]
        for each in (each for each in judge.conditions if each.tally.rows):
            mean = each.tally.mean
            figures.append((1 + each.requirement.shortfall(mean), each.requirement.metric, mean))
        figures = [
            (math.inf if math.isnan(excess) else excess, name, value) for excess, name, value in figures
        ]
        excess, name, figure = max(figures, default=(0.0, "max_abs", 0.0))
        errors = [
            max((each.gap.badness for each in sample.readings.values()), default=0) for sample in samples
        ]
        by_name = {name: value for _, name, value in sorted(figures)} or {name: figure}
        return Assessment(judge.passes, name, figure, excess, sum(errors) / len(errors), by_name)

    def _figures(self, finding: Finding) -> Iterable[tuple[float, str, float]]:
        """Each test that applies: how far its limit is exceeded, and the name and value of its figure."""
        gap, limits = finding.reading.gap, self.criteria.limits(finding.port, finding.reading)
        is_covered = self.criteria.is_covered(finding.port, finding.reading)
        if gap.problem and is_covered:
            return
        if gap.problem or gap.unmatched:
            yield math.inf, "max_abs" if limits.max_rel_l2 is None else "rel_l2", math.inf
        elif limits.max_rel_l2 is not None:
            yield _ratio(gap.rel_l2, limits.max_rel_l2), "rel_l2", gap.rel_l2
        elif not is_covered:
            frontier, ruling = finding.reading.frontier, finding.reading.rounding
            if not frontier:
                excess = 1 + finding.fraction if finding.fraction else 0.0
            elif ruling and self.criteria.is_refereed(finding.port, finding.reading):
                excess = ruling.excess
            else:
                excess = frontier.excess(limits.atol, limits.rtol)
            yield excess, "max_abs", gap.max_abs
        if limits.min_cosine is not None:
            yield _ratio(1 - gap.cosine, 1 - limits.min_cosine), "cosine", gap.cosine


def _rows(trial: Trial, port: Port) -> int:
    if trial.sample.steps:
        return trial.sample.rows * (
            len(trial.length) if isinstance(trial.length, Sized) else trial.length or 1
        )
    return len(by_rows(trial.judged[0].get(port.name), trial.sample.rows))


def _ratio(error: float, limit: float) -> float:
    return error / limit if limit else math.inf if error else 0.0

"""Rank culprits by the metric that the verdict goes by, since the size of an error misleads on logits."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxlab.errors import OptionError
from onnxlab.metrics.scores import BUILT_IN
from onnxlab.verdict import output_stats
from onnxlab.verdict.judging.goals import Goal, goals
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.records import Context
from onnxlab.verdict.tasks import postprocess
from onnxlab.verdict.tasks.scoring import Scorer

_DIVERGENCE = Goal("kl", wants_high=False)


class ImpactMetrics:
    """The required metrics on the blamed sample, with the one that is furthest from its limit first.

    Few culprits flip a prediction on their own, so `kl` follows a metric about classes, and breaks its ties.
    """

    def __init__(self, judge: Judge, sample: int, output: str | None) -> None:
        criteria, pair = judge.criteria, judge.criteria.pair
        trial = judge.evidence.trials.get(sample)
        self._criteria = criteria
        self._context = Context(judge.evidence.samples[sample].rows)
        if trial:
            padding = output_stats.padding_of(pair, trial.feed)
            self._context = self._context._replace(labels=trial.labels, padding=padding)
        is_processed = pair.options.postprocess is not None
        conditions = [
            each
            for each in judge.conditions
            if each.requirement.metric != "accuracy_a" and each.tally.rows
            if output is None or is_processed or output in (each.port.a, each.port.b)
        ]
        conditions.sort(key=lambda each: each.requirement.shortfall(each.tally.mean), reverse=True)
        self._port = conditions[0].port if conditions else None
        conditions = [each for each in conditions if each.port == self._port]
        by_name = {goal.metric: goal for goal in goals(criteria)}
        self.goals = list(
            {each.requirement.metric: by_name[each.requirement.metric] for each in conditions}.values()
        )
        has_scores = any(answers.classes for each in conditions for answers in each.answers)
        if has_scores and _DIVERGENCE.metric not in (goal.metric for goal in self.goals):
            self.goals.append(_DIVERGENCE)
        self.output = self._port.a if self._port and not is_processed else None  # that the metrics are about
        together = next((each.together for one in conditions for each in one.answers if each.together), ())
        every = [port.name for port in pair.outputs if port.a and port.b]
        self.outputs: Sequence[str] = every if is_processed else together or [*filter(None, [self.output])]

    def figures(self, reference: Mapping[str, Any], altered: Mapping[str, Any]) -> dict[str, float]:
        """Both hold `outputs` by A's names. A metric that cannot be measured on them is missing."""
        criteria, pair, port = self._criteria, self._criteria.pair, self._port
        assert port
        in_b = {each.b or "": altered[each.name] for each in pair.outputs if each.name in altered}
        try:
            a, b = postprocess.judged(pair, "A", dict(reference)), postprocess.judged(pair, "B", in_b)
            reading = output_stats.read(criteria, a, b, self._context)[port]
        except OptionError:
            return {}
        tallies = dict(zip(pair.options.metrics, reading.tallies, strict=False))
        if _DIVERGENCE in self.goals and "kl" not in tallies and tallies:
            tallies["kl"] = Scorer(criteria, [port], a, b, self._context).tally(
                port, "kl", BUILT_IN["kl"], reading
            )
        return {
            goal.metric: tally.mean if tally.rows else goal.best
            for goal in self.goals
            if (tally := tallies.get(goal.metric))
        }

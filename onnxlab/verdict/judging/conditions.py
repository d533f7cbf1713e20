"""A requirement held against the figures of all rows, and whether meeting it shows anything."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from onnxlab.graph.ports import Port
from onnxlab.metrics.scores import Score
from onnxlab.metrics.spread import Spread
from onnxlab.metrics.tally import Tally
from onnxlab.verdict.judging.criteria import percent
from onnxlab.verdict.judging.requirements import Requirement
from onnxlab.verdict.records import Answers
from onnxlab.wording import count

_CLAIMS = {
    "top1": ("predictions", "agree"),
    "top5": ("predictions", "of A are among B's first five"),
    "accuracy_a": ("predictions", "of A are right"),
    "accuracy_b": ("predictions", "of B are right"),
    "decisions": ("decisions", "agree"),
}


class Condition(NamedTuple):
    """A requirement on one output. `score` is None for the user's own metric."""

    port: Port
    requirement: Requirement
    tally: Tally
    score: Score | None
    answers: Sequence[Answers]  # of each sample

    @property
    def holds(self) -> bool:
        return not self.tally.rows or self.requirement.holds(self.tally.mean)

    @property
    def is_about_boxes(self) -> bool:
        return self.score is not None and self.score.about == "boxes"

    @property
    def weakness(self) -> str:
        """Why a broken B would meet it too, and what to do about that. Empty if it is a real test."""
        requirement, score = self.requirement, self.score
        if score is None:
            return ""
        if all(map(requirement.holds, score.bounds)):
            return f"'{requirement}' cannot fail; require more"
        if self.is_about_boxes and not self.tally.rows:
            return "neither model detects anything; lower threshold, or feed images with objects in them"
        if 0 < (classes := max((each.classes for each in self.answers), default=0)) <= score.guesses:
            return f"'{requirement}' cannot fail on {classes} classes; require {self._better}"
        if (figure := self._of_a_constant(score)) is not None and requirement.holds(round(figure, 12)):
            scored = f"about {figure:.3g}" if score.geometry else percent(figure)
            return (
                f"a constant answer would meet '{requirement}' too, with {scored} on this data; "
                f"require {self._better}, or feed more varied data"
            )
        return ""

    def _of_a_constant(self, score: Score) -> float | None:
        """What the best constant answer would score. None if that has no bearing on the requirement."""
        metric = self.requirement.metric
        if self.requirement.wants_high != score.higher_is_better:
            return None
        if score.geometry:
            spread = Spread.joined(each.spreads[metric] for each in self.answers if metric in each.spreads)
            return score.geometry.of_a_constant(spread, self.tally.mean)
        votes = Counter[object]()
        for each in self.answers:
            votes.update(dict(each.votes.get(metric, ())))
        most = sum(total for _, total in votes.most_common(score.guesses))
        return min(most / self.tally.rows, 1) if votes else None

    @property
    def _better(self) -> str:
        tasks, metric = {each.task for each in self.answers}, self.requirement.metric
        if "detector" in tasks:
            return "'boxes'"
        if metric == "top5":
            return "'top1' or 'kl'"
        if "segmenter" in tasks and metric not in ("iou", "decisions"):
            return "'iou'"
        if self.score and self.score.geometry:
            return "a closer figure"
        if metric == "decisions":
            return "'psnr' or a higher share"
        return "'kl'" if any(each.classes for each in self.answers) else "a higher share"

    def __str__(self) -> str:
        requirement, tally = self.requirement, self.tally
        if not (self.is_about_boxes or (self.score and requirement.metric in _CLAIMS)):
            wanted = f"{requirement.relation} {requirement.limit:g} required"
            # It takes more digits to tell the mean from a limit, or from a perfect 1, that is near.
            is_near = any(math.isclose(tally.mean, each, rel_tol=0.01) for each in (requirement.limit, 1))
            mean = f"{tally.mean:.{6 if is_near else 3}g}"
            return f"{requirement.metric} averages {mean} over {tally.rows:,} rows ({wanted})"
        relation = "" if requirement.relation == ">=" else f"{requirement.relation} "
        figures = f"{100 * tally.mean:.4g}%; {relation}{100 * requirement.limit:.4g}% required"
        if self.is_about_boxes:
            images = [counts for each in self.answers for counts in each.boxes]
            kept, lost, new = (sum(part) for part in zip(*images, strict=True))
            found = f"B keeps {kept:,} of A's {count(kept + lost, 'box', 'boxes')} and adds {new:,}"
            return f"{found} in {count(len(images), 'image')} (F1 {figures})"
        things, claim = _CLAIMS[requirement.metric]
        has_positions = any(each.task for each in self.answers)
        if tally.is_binary and not has_positions:  # Each row holds one prediction, which is right or wrong.
            return f"{round(tally.total):,} of {tally.rows:,} {things} {claim} ({figures})"
        return f"{percent(tally.mean)} of the {things} in {count(tally.rows, 'row')} {claim} ({figures})"

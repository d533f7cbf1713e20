"""For each metric: which end of it is the good one, and what is required of it."""

import math
from typing import NamedTuple

from onnxlab.metrics.scores import Score
from onnxlab.verdict.judging.criteria import Criteria


class Goal(NamedTuple):
    """`best` is what a model scores against itself, or NaN where that is not known."""

    metric: str
    wants_high: bool
    limit: float | None = None
    best: float = math.nan


def goals(criteria: Criteria) -> list[Goal]:
    """In the order of the metrics."""
    found = []
    for name, metric in criteria.pair.options.metrics.items():
        required = next((each for each in criteria.required if each.metric == name), None)
        limit = required.limit if required else None
        if not isinstance(metric, Score):
            # Only a requirement tells the good end of the user's own metric. Most measure an error.
            found.append(Goal(name, bool(required and required.wants_high), limit))
        else:
            best = math.nan if metric.needs_labels else metric.bounds[metric.higher_is_better]
            found.append(Goal(name, metric.higher_is_better, limit, best))
    return found

"""Time whole runs in turns, and say how far their median can be trusted."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxlab import progress
from onnxlab.runners import ModelRunner, Run
from onnxlab.runners.process import sessions
from onnxlab.runners.process.worker import Worker

RUNS_FOR_INTERVAL = 6  # Of five runs, all lie on one side of the true median in one case out of 16.
_WARM_UP = 3  # runs
_LEAST_RUNS, _MOST_RUNS, _SECONDS = 11, 500, 2.0


class Spread(NamedTuple):
    """A median, with its 95% interval. The ends are NaN if there are too few values for one."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        """The interval comes from the ranks alone, since timings are far from normally distributed."""
        ordered, median = np.sort(values), float(np.median(values))
        if len(ordered) < RUNS_FOR_INTERVAL:
            return cls(median, math.nan, math.nan)
        rank = _lower_rank(len(ordered))
        return cls(median, float(ordered[rank]), float(ordered[-1 - rank]))


def _lower_rank(size: int) -> int:
    """The last rank, from 0, whose value exceeds the true median with a chance of at most 2.5%.

    How many values fall below the true median is binomial, like the heads of `size` fair coins.
    """
    heads = np.arange(1, size + 1)
    log_ways = np.cumsum([0, *np.log((size + 1 - heads) / heads)])
    at_most = np.cumsum(np.exp(log_ways - size * math.log(2)))
    return int(np.count_nonzero(at_most <= 0.025)) - 1


def whole_runs(worker: Worker, sides: Sequence[Run], runs: int | None) -> list[list[float]]:
    """Each side's milliseconds in each round. The sides take turns, and who goes first changes."""
    runners = [ModelRunner(worker, side.model, side.runtime) for side in sides]
    turns = [runner.turn(side.feed) for runner, side in zip(runners, sides, strict=True)]
    for _ in range(_WARM_UP):
        worker.call(sessions.seconds, turns)
    rounds: list[list[float]] = []
    start = time.monotonic()
    for done in range(runs or _MOST_RUNS):
        if runs is None and done >= _LEAST_RUNS and time.monotonic() - start > _SECONDS:
            break
        progress.report("Timing whole runs", done, runs or 0)
        way = -1 if done % 2 else 1
        rounds.append(worker.call(sessions.seconds, turns[::way])[::way])
    for runner in runners:
        runner.close()
    return (np.transpose(rounds) * 1000).tolist()

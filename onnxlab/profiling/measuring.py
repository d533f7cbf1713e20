"""Time whole runs in turns, and trace the time of each node that ran to the node that it came from."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxlab import progress
from onnxlab.alignment import align
from onnxlab.blame.pieces import is_heavy, weight_class
from onnxlab.graph import Model, Node, as_model
from onnxlab.graph.ops import operators
from onnxlab.graph.storage import scratch
from onnxlab.runners import Run
from onnxlab.runners.ort import timing
from onnxlab.runners.ort.session import OrtRunner, prepare
from onnxlab.runners.process.worker import Worker

_WARM_UP = 3  # runs
_LEAST_RUNS, _MOST_RUNS, _SECONDS = 11, 500, 2.0
_PROFILED_RUNS = 5
_LONGEST_FUSION = 4  # nodes


class Spread(NamedTuple):
    """A median, with its 95% interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        """The interval comes from the ranks alone, since timings are far from normally distributed."""
        ordered = np.sort(values)
        rank = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
        return cls(float(np.median(ordered)), float(ordered[rank]), float(ordered[-1 - rank]))


def whole_runs(worker: Worker, sides: Sequence[Run], runs: int | None) -> list[list[float]]:
    """Each side's milliseconds in each round. The sides take turns, and who goes first changes."""
    runners = [OrtRunner(worker, side.model, side.runtime) for side in sides]
    turns = [runner.turn(side.feed) for runner, side in zip(runners, sides, strict=True)]
    for _ in range(_WARM_UP):
        worker.call(timing.seconds, turns)
    rounds: list[list[float]] = []
    start = time.monotonic()
    for done in range(runs or _MOST_RUNS):
        if runs is None and done >= _LEAST_RUNS and time.monotonic() - start > _SECONDS:
            break
        progress.report("Timing whole runs", done, runs or 0)
        way = -1 if done % 2 else 1
        rounds.append(worker.call(timing.seconds, turns[::way])[::way])
    for runner in runners:
        runner.close()
    return (np.transpose(rounds) * 1000).tolist()


def node_times(worker: Worker, side: Run, whole_ms: float) -> dict[Node, float]:
    """The milliseconds of each node of the main graph. A fused node's go to the heaviest that it replaced.

    The profiler slows a run down, so the times are scaled to add up to no more than `whole_ms`.
    """
    progress.report("Timing nodes")
    named = _with_unique_names(side.model)
    with scratch.folder() as folder:
        target = f"{folder}/optimized.onnx"
        feed = {name: value for name, value in side.feed.items() if name in named.main.inputs}
        seconds = worker.call(
            timing.node_seconds, prepare(named.proto).source, side.runtime, feed, _PROFILED_RUNS, target
        )
        ran = as_model(target)
        origins = _origins(named, ran)
    own = {node: 1000 * seconds.get(node.name, 0) for node in ran.main.nodes}
    scale = min(1.0, whole_ms / (sum(own.values()) or 1))
    found: dict[Node, float] = {}
    for node, origin in origins.items():
        original = side.model.main.nodes[origin.index]
        found[original] = found.get(original, 0) + scale * own[node]
    return found


def _with_unique_names(model: Model) -> Model:
    """The profiler knows nodes only by their names, which a model need not have."""
    copy, numbers = model.derive(model.copy_proto()), itertools.count()
    for scope in copy.scopes:
        for node in scope.proto.node:
            node.name = f"node{next(numbers)}"
    return model.derive(copy.proto)


def _origins(model: Model, ran: Model) -> Mapping[Node, Node]:
    """For each node of the optimised graph, the node of `model` that it stands for, where there is one."""
    alignment = align(model, ran)
    partners = {after: before for before, after in alignment.partner.items()}
    replaced: dict[int, list[Node]] = {}
    for node in model.main.nodes:
        if node in alignment.region:
            replaced.setdefault(alignment.region[node], []).append(node)
    found = {}
    for node in (node for node in ran.main.nodes if node.op not in ("ReorderInput", "ReorderOutput")):
        region = replaced.get(alignment.region.get(node, -1), [])
        # A node in the blocked layout is named after the tensor that it makes.
        made = node.name.removesuffix("_nchwc") if node.name.endswith("_nchwc") else node.id
        candidates = [
            *model.main.by_name.get(node.name, ()),
            *_leading_to(model, made),
            partners.get(node),
            max(region, key=weight_class) if region and sum(map(is_heavy, region)) <= 1 else None,
        ]
        known = [each for each in candidates if each and each.scope is model.main]
        alike = [each for each in known if operators.family(each.op) == operators.family(node.op)]
        if known:
            found[node] = (alike or known)[0]
    return found


def _leading_to(model: Model, name: str) -> Iterator[Node]:
    """The node that makes a tensor and the few before it, which a fused node with that result may hold."""
    for _ in range(_LONGEST_FUSION):
        if (node := model.main.producers.get(name)) is None:
            return
        yield node
        name = node.input(0)

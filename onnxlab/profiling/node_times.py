"""Find the time of each node that ran, and trace it to the node of the model that it came from."""

import itertools
import re
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TypeProto

from onnxlab import progress
from onnxlab.alignment import align
from onnxlab.blame.pieces import is_heavy, weight_class
from onnxlab.graph import Model, Node
from onnxlab.graph.editing.cutting import cut
from onnxlab.graph.ops import computing, constants, operators
from onnxlab.graph.storage import scratch
from onnxlab.profiling.measuring import whole_runs
from onnxlab.runners import ModelRunner, Run
from onnxlab.runners.process.worker import Worker

_RUNS = 5
_LONGEST_FUSION = 4  # nodes
_GIVEN_NAME = re.compile(r"node\d+")
# ONNX Runtime's prefixes for what it inlines from a function, and for a float16 tensor that it widens.
_INLINED, _WIDENED = "_inlfunc_", "InsertedPrecisionFreeCast_"


def node_times(worker: Worker, side: Run, whole_ms: float) -> dict[Node, float]:
    """The milliseconds of each node of the main graph. A fused node's go to the heaviest that it replaced.

    The profiler slows a run down, so the times are scaled to add up to no more than `whole_ms`.
    """
    progress.report("Timing nodes")
    named = side._replace(model=_with_unique_names(side.model))
    times, has_expanded = ({}, True) if side.model.functions else _measured(worker, named)
    if has_expanded:
        times = _measured_expanded(worker, named)
    scale = min(1.0, whole_ms / (sum(times.values()) or 1))
    return {
        node: scale * times[twin.name]
        for node, twin in zip(side.model.main.nodes, named.model.main.nodes, strict=True)
        if twin.name in times
    }


def _with_unique_names(model: Model) -> Model:
    """The profiler knows nodes only by their names, which a model need not have."""
    copy, numbers = model.derive(model.copy_proto()), itertools.count()
    for scope in copy.scopes:
        for node in scope.proto.node:
            node.name = f"node{next(numbers)}"
    return model.derive(copy.proto)


def _measured_expanded(worker: Worker, side: Run) -> dict[str, float]:
    """The runtime replaces function calls, and operators such as Mish, by nodes that cannot be told apart.

    So it first does only that, which keeps the tensors' names. Then the new nodes are named and timed.
    """
    with scratch.folder() as folder:
        unoptimized = replace(side.runtime, optimization="none")
        expanded = ModelRunner(worker, side.model, unoptimized).optimized(folder)
        named = _with_unique_names(expanded)
        times, _ = _measured(worker, side._replace(model=named))
    found: dict[str, float] = {}
    for node, caller in _callers(side.model, expanded).items():
        found[caller.name] = found.get(caller.name, 0) + times.get(named.main.nodes[node.index].name, 0)
    return found


def _callers(model: Model, expanded: Model) -> dict[Node, Node]:
    """For each node of the expanded model, the node of `model` whose results it makes or helps to make."""
    found: dict[Node, Node] = {}
    for node in reversed(expanded.main.order):
        consumers = (consumer for name in node.outputs for consumer in expanded.main.consumers.get(name, ()))
        candidates = [
            *model.main.by_name.get(node.name, ()),
            *(model.main.producers.get(name.removeprefix(_WIDENED)) for name in node.outputs),
            *map(found.get, consumers),
        ]
        if caller := next(filter(None, candidates), None):
            found[node] = caller
    return found


def _measured(worker: Worker, side: Run) -> tuple[dict[str, float], bool]:
    """The milliseconds by node name, and whether the runtime has expanded a node, whose time is then lost.

    The profiler would keep a record of every node in every trip of a loop. So each loop is timed alone
    without it, and the rest of the model is profiled with the loops' results as inputs.
    """
    model, main = side.model, side.model.main
    loops = list(filter(_repeats, main.nodes))
    if not loops:
        return _profiled(worker, side)
    made = [name for loop in loops for name in loop.outputs if name]
    read = [name for loop in loops for name in loop.reads if not constants.is_constant(model, name, main)]
    borders = [name for name in dict.fromkeys([*read, *made]) if name in main.producers]
    with ModelRunner(worker, cut(model, borders, {}), side.runtime, lean=True) as runner:
        values = runner.run(side.feed)

    def part(outputs: list[str], inputs: list[str]) -> Run:
        fed = {name: _type_of(model, name, values[name]) for name in inputs}
        return side._replace(model=model.derive(cut(model, outputs, fed)), feed=side.feed | values)

    ends = [name for name in dict.fromkeys([*main.outputs, *read]) if name in main.producers]
    rest = [name for name in ends if name not in made]
    times, has_expanded = _profiled(worker, part(rest, made)) if rest else ({}, False)
    for loop in loops:
        alone = part(list(filter(None, loop.outputs)), [name for name in loop.reads if name in values])
        times[loop.name] = statistics.median(whole_runs(worker, [alone], _RUNS)[0])
    return times, has_expanded


def _repeats(node: Node) -> bool:
    """Whether a node runs a body many times, as a Loop does, or holds such a node."""
    inner = (each for body in node.bodies.values() for each in body.nodes)
    return any(map(_repeats, inner)) if node.op == "If" else bool(node.bodies)


def _type_of(model: Model, name: str, value: Any) -> TypeProto:
    """An empty sequence or optional does not show its type."""
    return (not isinstance(value, np.ndarray) and model.type_of(name)) or computing.value_type(value)


def _profiled(worker: Worker, side: Run) -> tuple[dict[str, float], bool]:
    """As `_measured`, for a model without loops."""
    model = side.model
    with scratch.folder() as folder:
        ran, seconds = ModelRunner(worker, model, side.runtime).node_seconds(side.feed, _RUNS, folder)
        origins = _origins(model, ran)
    found: dict[str, float] = {}
    for node, origin in origins.items():
        found[origin.name] = found.get(origin.name, 0) + 1000 * seconds.get(node.name, 0)
    return found, any(not node.name or _INLINED in node.name + node.id for node in ran.main.nodes)


def _origins(model: Model, ran: Model) -> Mapping[Node, Node]:
    """For each node of the optimized graph, the node of `model` that it stands for, where there is one."""
    alignment = align(model, ran)
    partners = {after: before for before, after in alignment.partner.items()}
    replaced: dict[int, list[Node]] = {}
    for node in model.main.nodes:
        if node in alignment.region:
            replaced.setdefault(alignment.region[node], []).append(node)
    holders = {
        inner.name: node
        for node in model.main.nodes
        for body in node.bodies.values()
        for scope in body.walk()
        for inner in scope.nodes
    }
    found = {}
    for node in (node for node in ran.main.nodes if node.op not in ("ReorderInput", "ReorderOutput")):
        region = replaced.get(alignment.region.get(node, -1), [])
        # A node in the blocked layout is named after the tensor that it makes.
        made = node.name.removesuffix("_nchwc") if node.name.endswith("_nchwc") else node.id
        candidates = [
            *model.main.by_name.get(node.name, ()),
            # The runtime replaces an If whose condition is constant by the nodes of one branch.
            *map(holders.get, _GIVEN_NAME.findall(node.name)),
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

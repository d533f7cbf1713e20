"""How much harm each culprit does: the error of an output when that layer alone is B's."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from onnxlab import metrics, progress
from onnxlab.blame.case import Case
from onnxlab.blame.layer import Layer
from onnxlab.blame.measuring import statistics
from onnxlab.blame.measuring.reference import CapturedReference
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner, share_of
from onnxlab.graph import Model
from onnxlab.graph.editing import cutting
from onnxlab.graph.ops import types
from onnxlab.metrics import Gap
from onnxlab.runners.pool import borrow


class Impact(NamedTuple):
    """A culprit's harm to one output. `detail` says why there is no `gap`, or why it has no finite figure."""

    layer: Layer
    gap: Gap | None
    detail: str = ""


def measure(culprits: Sequence[Layer], output: str) -> list[Impact]:
    """The impact of each culprit on one of A's outputs. That of a layer in a loop is the whole loop's."""
    hosts = {layer: layer.loop or layer for layer in culprits}
    found = {each.layer: each for each in one_by_one(set(hosts.values()), output)}
    in_loop = "it is in a loop, so this is the impact of that whole loop"
    return [
        Impact(layer, found[host].gap, found[host].detail or ("" if host is layer else in_loop))
        for layer, host in hosts.items()
    ]


def one_by_one(layers: Collection[Layer], output: str) -> Generator[Impact, None, None]:
    """The impacts of some layers of the main graph. A fusion's is measured in its own side's model."""
    yield from _in_one_case([layer for layer in layers if not layer.fusion], output)
    fused: dict[tuple[Model, str], dict[Layer, Layer]] = {}
    for layer in layers:
        if fusion := layer.fusion:
            name = next(getattr(port, fusion.side) for port in layer.case.outputs if port.a == output)
            fused.setdefault((fusion.layer.case.b.model, name), {})[fusion.layer] = layer
    for (_, name), rows in fused.items():
        with closing(_in_one_case(rows, name)) as impacts:
            yield from (each._replace(layer=rows[each.layer]) for each in impacts)


def _in_one_case(layers: Collection[Layer], output: str) -> Generator[Impact, None, None]:
    ordered = sorted(
        layers, key=lambda layer: layer.piece.b.model.main.producers[layer.piece.pair.name_b].index
    )
    if not ordered:
        return
    case = ordered[0].case
    with borrow(case.timeout) as worker:
        paired = [pair.name_a for layer in ordered for pair in (layer.piece.pair, *layer.piece.sources)]
        reference = CapturedReference(worker, case.a, paired, share_of(case.memory_budget))
        subgraphs = SubgraphRunner(worker, reference, case.b, case.memory_budget)
        subgraphs.dtypes_b |= ordered[0].dtypes_b
        yield from _impacts(subgraphs, ordered, output)


def first_differing(case: Case) -> str:
    """A's name of the first output that differs by more than rounding, or else of the first."""
    shared = {port.a: port.b for port in case.outputs if port.a and port.b}
    for name_a, name_b in shared.items():
        if not metrics.measure(case.a.outputs.get(name_a), case.b.outputs.get(name_b)).rounding:
            return name_a
    return next(iter(shared), "")


def _impacts(subgraphs: SubgraphRunner, layers: Sequence[Layer], output: str) -> Iterator[Impact]:
    wanted = subgraphs.reference.outputs([output]).get(output)
    part = cutting.upstream(subgraphs.reference.run.model, [output], ())
    needed = {output, *(name for node in part.nodes for name in node.reads)}
    for done, layer in enumerate(layers):
        progress.report("Measuring impact", done, len(layers))
        if wanted is None:
            yield Impact(layer, None, "A fails before it makes this output")
        elif layer.piece.pair.name_a not in needed:
            yield Impact(layer, metrics.measure(wanted, wanted), "this output does not depend on it")
        else:
            yield _impact(subgraphs, layer, output, wanted)


def _impact(subgraphs: SubgraphRunner, layer: Layer, output: str, wanted: Any) -> Impact:
    """Everything before the layer is A's, so B's piece on A's values is all that the rest of A needs."""
    pair = layer.piece.pair
    if not subgraphs.can_cut(pair):
        if pair.name_a == output and layer.measurement.own:
            return Impact(layer, layer.measurement.own)
        return Impact(layer, None, "its result is no tensor, so it cannot be fed into A")
    piece = subgraphs.alone(layer.piece)
    if not piece.together([pair.name_b]):
        return Impact(layer, None, f"B's nodes fail on A's values: {piece.failed[pair.name_b]}")
    if layer.status.word == "type":
        return Impact(layer, None, f"its result has another type: {layer.status.detail}")
    result = subgraphs.for_a(pair, piece)
    if pair.name_a != output:
        rest = subgraphs.rest_of_a(result)
        if not rest.together([output]):
            return Impact(layer, None, f"the rest of A fails on its result: {rest.failed[output]}")
        result = rest.at(output)
    gap = subgraphs.worker.call(statistics.gap_from, wanted, result)
    return Impact(layer, gap, _explanation(gap))


def _explanation(gap: Gap) -> str:
    if gap.problem:
        before, after = types.shape_text(gap.shape_a), types.shape_text(gap.shape_b)
        return f"it changes the output's shape from {before} to {after}"
    if gap.unmatched:
        return f"it puts NaN or infinity in {gap.unmatched:,} places of the output"
    if np.isnan(gap.rel_l2):
        return (
            "the output holds text, and differs" if not gap.equal else "the output holds text, and is equal"
        )
    return "A's output is all zeros, so the error has no relative size" if np.isinf(gap.rel_l2) else ""

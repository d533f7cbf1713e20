"""How much harm each culprit does: the error of an output when that layer alone is B's."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from onnxlab import metrics, progress
from onnxlab.blame.case import Case
from onnxlab.blame.layer import Layer
from onnxlab.blame.measuring.reference import CapturedReference
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner, share_of
from onnxlab.graph import Model
from onnxlab.graph.editing import cutting
from onnxlab.graph.ops import types
from onnxlab.metrics import Gap
from onnxlab.runners.pool import borrow
from onnxlab.runners.process import tensor_store

_Values = Mapping[str, Any]


class Impact(NamedTuple):
    """A culprit's harm to one output. `detail` says why there is no `gap`, or why it has no finite figure."""

    layer: Layer
    gap: Gap | None
    detail: str = ""
    figures: Mapping[str, float] = {}  # by metric


class Scoring(NamedTuple):
    """Metrics to measure as well. `figures` takes some of A's `outputs` as they were, and as they become."""

    outputs: Sequence[str]
    figures: Callable[[_Values, _Values], Mapping[str, float]]

    def renamed(self, names: Mapping[str, str]) -> "Scoring":
        """For a model that has these names for A's outputs."""

        def figures(*sides: _Values) -> Mapping[str, float]:
            return self.figures(*({a: side[b] for a, b in names.items() if b in side} for side in sides))

        return Scoring([names[each] for each in self.outputs], figures)


def measure(culprits: Sequence[Layer], output: str, scoring: Scoring | None = None) -> list[Impact]:
    """The impact of each culprit on one of A's outputs. That of a layer in a loop is the whole loop's."""
    hosts = {layer: layer.loop or layer for layer in culprits}
    found = {each.layer: each for each in one_by_one(set(hosts.values()), output, scoring)}
    in_loop = "it is in a loop, so this is the impact of that whole loop"
    return [
        found[host]._replace(layer=layer, detail=found[host].detail or ("" if host is layer else in_loop))
        for layer, host in hosts.items()
    ]


def one_by_one(
    layers: Collection[Layer], output: str, scoring: Scoring | None = None
) -> Generator[Impact, None, None]:
    """The impacts of some layers of the main graph. A fusion's is measured in its own side's model."""
    yield from _in_one_case([layer for layer in layers if not layer.fusion], output, scoring)
    fused: dict[tuple[Model, str], dict[Layer, Layer]] = {}
    for layer in layers:
        if fusion := layer.fusion:
            fused.setdefault((fusion.layer.case.b.model, fusion.side), {})[fusion.layer] = layer
    for (_, side), rows in fused.items():
        names = {port.name: getattr(port, side) for port in next(iter(rows.values())).case.outputs}
        with closing(_in_one_case(rows, names[output], scoring and scoring.renamed(names))) as impacts:
            yield from (each._replace(layer=rows[each.layer]) for each in impacts)


def _in_one_case(
    layers: Collection[Layer], output: str, scoring: Scoring | None
) -> Generator[Impact, None, None]:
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
        yield from _impacts(subgraphs, ordered, output, scoring)


def first_differing(case: Case) -> str:
    """A's name of the first output that differs by more than rounding, or else of the first."""
    shared = {port.a: port.b for port in case.outputs if port.a and port.b}
    for name_a, name_b in shared.items():
        if not metrics.measure(case.a.outputs.get(name_a), case.b.outputs.get(name_b)).rounding:
            return name_a
    return next(iter(shared), "")


def _impacts(
    subgraphs: SubgraphRunner, layers: Sequence[Layer], output: str, scoring: Scoring | None
) -> Iterator[Impact]:
    wanted = subgraphs.reference.outputs(list(dict.fromkeys([output, *(scoring.outputs if scoring else ())])))
    parts = {name: cutting.upstream(subgraphs.reference.run.model, [name], ()) for name in wanted}
    needed = {
        name: {name, *(read for node in part.nodes for read in node.reads)} for name, part in parts.items()
    }
    for done, layer in enumerate(layers):
        progress.report("Measuring impact", done, len(layers))
        if wanted.get(output) is None:
            yield Impact(layer, None, "A fails before it makes this output")
            continue
        reached = [name for name in wanted if layer.piece.pair.name_a in needed[name]]
        made = _outputs_with(subgraphs, layer, reached)
        if isinstance(made, str):
            is_own = layer.piece.pair.name_a == output and not subgraphs.can_cut(layer.piece.pair)
            own = layer.measurement.own if is_own else None
            yield Impact(layer, own, "" if own else made)
            continue
        gap = metrics.measure_output(wanted[output], made.get(output, wanted[output]))
        detail = _explanation(gap) if output in reached else "this output does not depend on it"
        yield Impact(layer, gap, detail, scoring.figures(wanted, wanted | made) if scoring else {})


def _outputs_with(subgraphs: SubgraphRunner, layer: Layer, outputs: Sequence[str]) -> dict[str, Any] | str:
    """Some of A's outputs when this layer is B's, or why they cannot be had.

    Everything before the layer is A's, so B's piece on A's values is all that the rest of A needs.
    """
    pair = layer.piece.pair
    if not outputs:
        return {}
    if not subgraphs.can_cut(pair):
        return "its result is no tensor, so it cannot be fed into A"
    piece = subgraphs.alone(layer.piece)
    if not piece.together([pair.name_b]):
        return f"B's nodes fail on A's values: {piece.failed[pair.name_b]}"
    if layer.status.word == "type":
        return f"its result has another type: {layer.status.detail}"
    result = subgraphs.for_a(pair, piece)
    rest, later = subgraphs.rest_of_a(result), [name for name in outputs if name != pair.name_a]
    made = rest.values(later) if later else {}
    if len(made) < len(later):
        return f"the rest of A fails on its result: {next(iter(rest.failed.values()))}"
    if pair.name_a in outputs:
        (made[pair.name_a],) = subgraphs.worker.call(tensor_store.fetch, [result])
    return made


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

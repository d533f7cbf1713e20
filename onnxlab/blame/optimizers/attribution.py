"""Name the optimizer that makes an error, and the nodes that it fused.

Tapping a tensor would switch its fusion off. So the engine writes down the graph that it runs, and that graph
is blamed against the side's own model, both without optimizers. Its culprits are the fusions that go wrong.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxlab import progress
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.alignment.tensors.proposal import Proposal
from onnxlab.blame import ranking
from onnxlab.blame.case import Case, Proposer
from onnxlab.blame.investigation import Blame, investigate
from onnxlab.blame.layer import BREAKING, Fusion, Layer, Status
from onnxlab.blame.optimizers.bisection import guilty_optimizers
from onnxlab.blame.optimizers.departure import Departure, Letter, departures
from onnxlab.blame.pairing.by_value import coding_of
from onnxlab.blame.pieces import Side, weight_class
from onnxlab.errors import ModelError, RunError
from onnxlab.graph import Model, Node, as_model
from onnxlab.graph.ports import Port
from onnxlab.runners import Run, Runtime, Timeout
from onnxlab.runners.model_runner import optimized
from onnxlab.wording import quote

UNNAMED = "unknown"  # in place of an optimizer that cannot be switched off by name
_MOST_NODES = 6  # that a sentence lists


def with_optimizers(blame: Blame, case: Case, propose: Proposer) -> Blame:
    """`blame`, with the optimizers' culprits first if they matter. `case` has the runs that were judged."""
    for departure in departures(case, blame.measured):
        progress.report("Looking into the optimizers")
        blame = _Attribution(blame, departure, propose).run()
    return blame


class _Attribution:
    """One side's departure, put down to the layers that were measured without optimizers."""

    def __init__(self, blame: Blame, departure: Departure, propose: Proposer) -> None:
        self._blame, self._departure, self._propose = blame, departure, propose
        self._letter = departure.letter
        self._holders: dict[Node, Layer] = {}  # the layer that each of this side's nodes belongs to
        sides = [(layer, _side(layer, self._letter)) for layer in blame.measured]
        for layer, side in reversed(sides):
            self._holders |= dict.fromkeys(side.nodes, layer)
        self._holders |= {side.principal: layer for layer, side in sides if side.principal}

    def run(self) -> Blame:
        departure, run = self._departure, self._departure.run
        if (fusions := self._wrong_fusions(run.runtime)) == []:
            return self._noted("round otherwise than its nodes do, and later layers amplify that")
        guilty = guilty_optimizers(run.model, run.runtime, departure.is_gone_with, departure.timeout)
        blame = self._blame
        for optimizer, runtime in (guilty or {UNNAMED: run.runtime}).items():
            own = fusions if runtime == run.runtime else self._wrong_fusions(runtime)
            # The worst comes last, so that it stays where several share a layer.
            for inner in reversed(own or ()):
                blame = self._with_fusion(blame, optimizer, inner)
            if not own:
                blame = self._at_outputs(blame, optimizer)
        self._blame = replace(blame, culprits=ranking.culprits(blame.layers))
        if not guilty:
            return self._noted("make most of the error. Lower its Runtime's optimization")
        return self._noted(f"make most of the error. Runtime(disabled_optimizers={list(guilty)}) avoids that")

    def _noted(self, what: str) -> Blame:
        return replace(
            self._blame, notes=[*self._blame.notes, f"{self._letter.upper()}'s optimizers {what}."]
        )

    def _wrong_fusions(self, runtime: Runtime) -> list[Layer] | None:
        """The culprits of the optimized graph, worst first. None if that graph does not show the error."""
        case, departure = self._blame.case, self._departure
        plain: Run = getattr(case, self._letter)._replace(outputs=dict(departure.unoptimized))
        try:
            model = as_model(optimized(plain.model, runtime, case.timeout))
        except Timeout:
            raise
        except (RunError, ModelError):  # It does not load, or its provider compiles nodes out of sight.
            return None
        inner = replace(
            case,
            a=plain,
            b=Run(model, plain.runtime, plain.feed, {}),
            inputs=[Port(name, name) for name in plain.model.fed_inputs],
            outputs=[Port(name, name) for name in departure.slack],
            names={},
        )
        found = investigate(inner, self._by_name, enter_bodies=False)
        if all(layer.status.word == "same" for layer in found.layers):
            return None
        held = [layer for layer in found.culprits if self._holder_of_result(layer)]
        return list(filter(self._stands_out, held)) or (held if departure.is_only_cause else [])

    def _by_name(self, plain: Model, fused: Model, names: Mapping[str, str]) -> Proposal:
        """A tensor that outlives the optimizers keeps its name, which says more than the structure does."""
        kept = (name for name in fused.main.producers if name in plain.main.producers)
        pairs = [
            TensorPair(name, name, "structure", None, coding_of(plain, name), coding_of(fused, name))
            for name in kept
        ]
        return replace(self._propose(plain, fused, names), pairs=list(filter(_has_one_scale, pairs)))

    def _stands_out(self, inner: Layer) -> bool:
        """Whether a fusion does more than tip or move roundings, and more harm than its nodes do unfused."""
        own, breakdown = inner.measurement.own, inner.measurement.breakdown
        if inner.status.word in BREAKING or own is None:
            return True
        if breakdown and round(breakdown.steps, 1) <= 1:
            return False
        pair = inner.piece.pair
        is_quantized_earlier = pair.quantization_b and not pair.quantization_a
        if is_quantized_earlier and breakdown and not breakdown.saturates and breakdown.unexplained < 0.5:
            return False
        unfused = (self._holders[node].measurement for node in inner.piece.a.working if node in self._holders)
        return all(each.own.badness < own.badness for each in unfused if each.own and each.adds_error)

    def _holder_of_result(self, inner: Layer) -> Layer | None:
        side = inner.piece.a
        producer = side.model.main.producers.get(side.result)
        return self._holders.get(producer) if producer else None

    def _with_fusion(self, blame: Blame, optimizer: str, inner: Layer) -> Blame:
        """The row is that of the fusion's result, since only that tensor exists in the optimized graph.

        It names the node that does the work, which is also the one that a repair must replace.
        """
        last, principal = self._holder_of_result(inner), inner.piece.a.principal
        assert last
        working = self._holders.get(principal, last) if principal else last
        word = inner.status.word if inner.status.word in BREAKING else "culprit"
        detail = f"{self._subject(optimizer)} turns {_listed(inner.piece.a.working) or 'nothing'} into "
        detail += ", ".join(node.op for node in inner.piece.b.working[:_MOST_NODES]) or "nothing"

        def guilty(layer: Layer) -> Layer:
            return replace(
                layer,
                status=Status(word, f"{detail}: {_cause(inner)}", optimizer=optimizer),
                measurement=replace(inner.measurement, accumulated=layer.measurement.accumulated),
                a=working.a._replace(place=layer.a.place),
                b=working.b._replace(place=layer.b.place),
                block=working.block,
                fusion=Fusion(self._letter, inner),
            )

        return _replacing(blame, guilty(last), guilty(working))

    def _at_outputs(self, blame: Blame, optimizer: str) -> Blame:
        """With no fusion to point at, the layers of the outputs that depart carry the optimizer's name."""
        what = "changes this output" if self._departure.run.outputs else "makes the model fail"
        detail = f"{self._subject(optimizer)} {what}; the cause may be in any node before it"
        for layer in self._blame.measured:
            if _side(layer, self._letter).result in self._departure.slack:
                guilty = replace(layer, status=Status("culprit", detail, optimizer=optimizer))
                blame = _replacing(blame, guilty, guilty)
        return blame

    def _subject(self, optimizer: str) -> str:
        return f"in {self._letter.upper()}, {'an optimizer' if optimizer == UNNAMED else optimizer}"


def _replacing(blame: Blame, row: Layer, measured: Layer) -> Blame:
    """`blame` with new versions of one of its `layers` and of one of its `measured`."""
    # A tensor of A that has several layers shows only its most guilty, which may not be this one.
    shown = [each for each in blame.layers if each.piece is row.piece]
    shown = shown or [each for each in blame.layers if each.a.place == row.a.place]
    return replace(
        blame,
        layers=[row if each in shown[-1:] else each for each in blame.layers],
        measured=[measured if each.piece is measured.piece else each for each in blame.measured],
    )


def _has_one_scale(pair: TensorPair) -> bool:
    """Integers with another scale are another tensor under the old name."""
    a, b = pair.quantization_a, pair.quantization_b
    return not (a and b) or np.array_equal(a.scale, b.scale)


def _side(layer: Layer, letter: Letter) -> Side:
    return layer.piece.a if letter == "a" else layer.piece.b


def _listed(nodes: Sequence[Node]) -> str:
    """The nodes that do the work, without the conversions around them."""
    nodes = [node for node in nodes if weight_class(node)] or nodes
    more = f" and {len(nodes) - _MOST_NODES:,} more" if len(nodes) > _MOST_NODES else ""
    return ", ".join(f"{node.op} {quote(node.name or node.id)}" for node in nodes[:_MOST_NODES]) + more


def _cause(inner: Layer) -> str:
    breakdown = inner.measurement.breakdown
    if inner.status.word in BREAKING:
        return inner.status.detail
    return breakdown.describe() if breakdown and breakdown.saturates else "that computes other values"

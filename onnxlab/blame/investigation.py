"""From two models on one sample to their layers: the steps of blame, in order."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from onnxlab import progress
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.alignment.tensors.proposal import Proposal
from onnxlab.blame import inlining, loops, ranking
from onnxlab.blame.case import Case, Proposer
from onnxlab.blame.inlining import Inlined, Place
from onnxlab.blame.layer import Label, Layer, Status, label
from onnxlab.blame.measuring.reference import CapturedReference, computed_names
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner, share_of
from onnxlab.blame.pairing import pair_refinement
from onnxlab.blame.pairing.pair_refinement import RefinedPairs
from onnxlab.blame.quantization import error_sources
from onnxlab.errors import OptionError
from onnxlab.graph import Node, Scope
from onnxlab.graph.blocks import lineage
from onnxlab.metrics import Gap
from onnxlab.runners import Run, retry_after_crash
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.worker import Worker
from onnxlab.wording import count, quoted

_ITERATIONS = 3  # that are blamed in a loop; a fault may hide in the first, while the state is still zero


@dataclass(frozen=True)
class Blame:
    """What blame found. `layers` are in B's order, and `culprits` worst first."""

    layers: list[Layer]
    culprits: list[Layer]
    notes: list[str]
    case: Case  # with the models as they were measured
    measured: list[Layer]  # one for every pair that stands, even where `layers` shows a tensor only once

    def find(self, name: str) -> Layer:
        """The layer for a tensor of A, or else of B. Of several for one tensor, the most guilty."""
        likeliest = [*self.culprits, *reversed(self.layers)]
        named = [each for each in likeliest if each.a.place.name == name]
        named += [each for each in likeliest if each.b.place.name == name]
        if not named:
            hint = quoted([layer.a.place.name for layer in self.culprits or self.layers], 3)
            raise OptionError(f"{name!r} is no paired tensor. Use a name from `layers`, such as {hint}.")
        return named[0]


def investigate(case: Case, propose: Proposer, enter_bodies: bool = True) -> Blame:
    """Measure and judge every layer. Without `enter_bodies`, each If, loop and function call is one layer."""
    return surviving_one_crash(case, lambda worker: _investigate(worker, case, propose, enter_bodies))


def surviving_one_crash(case: Case, work: Callable[[Worker], Blame]) -> Blame:
    """A model's own crashes are traced to its nodes.

    Any other means that the worker was killed from outside.
    """
    with borrow(case.timeout) as worker:
        return retry_after_crash(lambda: work(worker))


def _investigate(worker: Worker, case: Case, propose: Proposer, enter_bodies: bool) -> Blame:
    progress.report("Pairing tensors")
    judged, case = case, case.unoptimized()
    as_given = proposal = propose(case.a.model, case.b.model, case.names)
    if enter_bodies:
        a, b = inlining.inline(worker, case.a, case.b, as_given.partners)
    else:
        a, b = inlining.in_order(case.a), inlining.in_order(case.b)
    if a.originals or b.originals:
        case = replace(case, a=a.run, b=b.run)
        proposal = propose(a.run.model, b.run.model, case.names)
    progress.report("Sizing tensors")
    paired = [pair.name_a for pair in proposal.pairs]
    subgraphs = SubgraphRunner(
        worker,
        CapturedReference(worker, a.run, paired, share_of(case.memory_budget)),
        b.run,
        case.memory_budget,
    )
    outcome = pair_refinement.settle(
        subgraphs, proposal.pairs, proposal.partners, case.outputs_b, proposal.regions
    )
    measured = as_layers(case, outcome, a, b, as_given)
    layers = ranking.once_each(measured)
    notes = [
        *_notes_on(case, layers),
        *_note_on_exposing("A", judged.a, subgraphs.reference.disturbance),
        *_note_on_exposing("B", judged.b, outcome.disturbance_b),
    ]
    if enter_bodies:
        layers = list(_with_loop_bodies(subgraphs, layers, propose, (a, b), as_given))
    return Blame(
        layers,
        ranking.culprits(layers),
        notes,
        case,
        [each for each in measured if each.status.word != "cancelled"],
    )


def as_layers(case: Case, outcome: RefinedPairs, a: Inlined, b: Inlined, as_given: Proposal) -> list[Layer]:
    layers, measured = [], outcome.measured | outcome.cancelled
    changed = {
        node
        for side in (a, b)
        for node in side.run.model.main.nodes
        if side.original(node) in as_given.regions
    }
    for piece, status in ranking.statuses(outcome).items():
        dropped = next(reversed(piece.dropped(changed)), None) if status.is_culprit else None
        producer_b = piece.b.model.main.producers[piece.pair.name_b]
        producer_a = dropped or piece.a.principal or piece.a.model.main.producers.get(piece.pair.name_a)
        nodes = [
            b.original(piece.b.principal or producer_b),
            b.original(producer_b),
            *([a.original(producer_a)] if producer_a else []),
        ]
        region = next((as_given.regions[node] for node in nodes if node in as_given.regions), None)
        # A layer without a principal node belongs to the block that holds most of its work.
        spread = [as_given.blocks.get(a.original(node), "") for node in piece.a.working]
        block = (
            as_given.blocks.get(nodes[-1], "") if piece.a.principal or not spread else _holding_most(spread)
        )
        layers.append(
            Layer(
                piece,
                measured[piece],
                status,
                label(piece.a, a, dropped),
                label(piece.b, b),
                region,
                block,
                case,
                outcome.dtypes_b,
            )
        )
    return sorted(layers, key=lambda layer: layer.piece.b.model.main.producers[layer.piece.pair.name_b].index)


def _holding_most(blocks: list[str]) -> str:
    """The innermost block that holds more than half of these."""
    holders = Counter(holder for block in blocks for holder in lineage(block))
    return max((holder for holder, held in holders.items() if 2 * held > len(blocks)), key=len)


def _with_loop_bodies(
    subgraphs: SubgraphRunner,
    layers: list[Layer],
    propose: Proposer,
    sides: tuple[Inlined, Inlined],
    as_given: Proposal,
) -> Iterator[Layer]:
    """The layers, with those of a guilty loop's body before it. The loop then only hands the error on."""
    pairs = {
        layer.piece.pair.name_b: layer.piece.pair for layer in layers if layer.status.word != "cancelled"
    }
    has_culprit: dict[Node | None, bool] = {}
    for layer in layers:
        node = layer.piece.b.principal
        if not (layer.status.is_culprit and loops.can_enter(layer.piece)):
            yield layer
            continue
        if node not in has_culprit:
            inner = _body_layers(subgraphs, layer, pairs, propose)
            has_culprit[node] = any(each.status.is_culprit for each in inner)
            yield from (_inside(each, layer, sides, as_given) for each in inner)
        yield (
            replace(layer, status=Status("inherited", "the error is made in its body"))
            if has_culprit[node]
            else layer
        )


def _body_layers(
    subgraphs: SubgraphRunner, loop: Layer, pairs: Mapping[str, TensorPair], propose: Proposer
) -> list[Layer]:
    """The body's layers in the first iteration that differs.

    A later one replaces a layer that is only guilty then.
    """
    found: dict[Place, Layer] = {}
    differing = loops.differing_iterations(subgraphs, loop.case, loop.piece, pairs)
    for iteration, case in list(itertools.islice(differing, _ITERATIONS)):
        for layer in _investigate(subgraphs.worker, case, propose, enter_bodies=True).layers:
            known = found.get(layer.b.place)
            if layer.status.is_culprit and not (known and known.status.is_culprit):
                detail = "; ".join(
                    filter(None, (f"first differs in iteration {iteration}", layer.status.detail))
                )
                found[layer.b.place] = replace(layer, status=layer.status._replace(detail=detail))
            else:
                found.setdefault(layer.b.place, layer)
    # The bodies' tensors took the place of the main graph's in the worker.
    subgraphs.reference.forget()
    return list(found.values())


def _inside(layer: Layer, loop: Layer, sides: tuple[Inlined, Inlined], as_given: Proposal) -> Layer:
    """A layer of a body that was run as a model, in terms of the models that the user gave."""
    assert loop.piece.a.principal and loop.piece.b.principal
    body_a = sides[0].original(loop.piece.a.principal).bodies["body"]
    body_b = sides[1].original(loop.piece.b.principal).bodies["body"]
    label_a, label_b = _within(layer.a, body_a), _within(layer.b, body_b)
    scopes = (scope for scope in body_a.walk() if scope.path == label_a.place.scope)
    node = next(scopes, body_a).producers.get(label_a.place.name)
    region = as_given.regions.get(node) if node else None
    block = as_given.blocks.get(node, loop.block) if node else loop.block
    return replace(layer, a=label_a, b=label_b, region=region, block=block, loop=loop)


def _within(inner: Label, body: Scope) -> Label:
    return inner._replace(
        place=Place("/".join(filter(None, (body.path, inner.place.scope))), inner.place.name)
    )


def _notes_on(case: Case, layers: list[Layer]) -> Iterator[str]:
    yield f"Layers compare {count(len(layers), 'paired tensor')}."
    alone_a = computed_names(case.a.model) - {layer.piece.pair.name_a for layer in layers}
    alone_b = computed_names(case.b.model) - {layer.piece.pair.name_b for layer in layers}
    if alone_a or alone_b:
        yield (
            f"Some tensors are unpaired, {len(alone_a):,} in A and {len(alone_b):,} in B; "
            "their nodes count towards the next layer."
        )
    measurements = [layer.measurement for layer in layers if layer.status.word != "cancelled"]
    if lost := sum(each.accumulated is None for each in measurements):
        yield f"{count(lost, 'paired tensor')} could not be captured: a model fails before it makes them."
    if unknown := sum(each.accumulated is not None and each.own is None for each in measurements):
        yield f"The own error of {count(unknown, 'layer')} is unknown: A's values do not fit B's piece."
    share = error_sources.per_channel_share(
        (each.own, each.breakdown) for each in measurements if each.own and each.breakdown
    )
    if share > 0.5:
        yield (
            f"Per-channel weights would remove about {share:.0%} of the layers' squared own error. "
            "Quantize again with per_channel=True, and with reduce_range=True for x86 without VNNI."
        )


def _note_on_exposing(letter: str, run: Run, change: Gap | None) -> Iterator[str]:
    if change:
        size = f"by up to {change.max_abs:.3g}" if math.isfinite(change.max_abs) else "outright"
        how = ", with its optimizers off," if run.is_optimized else ""
        yield f"Exposing {letter}'s tensors for layers{how} changes its outputs {size}."

"""Blame with a torch module as the reference.

The module's trace becomes a coarse graph, with a node for each tensor that a submodule made. From there on
it is the same as for two ONNX models that structure cannot pair: the values find the pairs.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from onnxlab import progress
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.alignment.tensors.proposal import Proposal
from onnxlab.blame import inlining, investigation, pieces, ranking, repro
from onnxlab.blame.case import Case
from onnxlab.blame.inlining import Place
from onnxlab.blame.investigation import Blame
from onnxlab.blame.layer import Label, Layer
from onnxlab.blame.measuring.reference import GROUP, Reference
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner, share_of
from onnxlab.blame.pairing import pair_refinement
from onnxlab.blame.torch_modules import tracing
from onnxlab.blame.torch_modules.tracing import Event, Trace
from onnxlab.graph import Model, Node, blocks
from onnxlab.graph.model import Origin
from onnxlab.metrics import measure
from onnxlab.runners import Run
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.worker import Worker
from onnxlab.wording import count


class _ModuleReference(Reference):
    """The `Reference` for a module. A tensor's name is the number of its event."""

    def __init__(self, worker: Worker, run: Run, events: list[Event], budget: int) -> None:
        shapes = {str(number): event.shape for number, event in enumerate(events)}
        sizes = {
            name: int(np.prod(shape)) * max(4, events[int(name)].dtype.itemsize)
            for name, shape in shapes.items()
        }
        super().__init__(worker, run, shapes, sizes, budget)
        self._events = events

    def dtype(self, name: str) -> np.dtype:
        return self._events[int(name)].dtype

    def _store(self, names: set[str]) -> Collection[str]:
        self._worker.call(tensor_store.drop, GROUP)
        values = {str(number): value for number, value in _trace(self.run, {*map(int, names)}).values.items()}
        self._worker.call(tensor_store.put, GROUP, values)
        return values.keys()


def investigate(case: Case) -> Blame:
    """Layers by submodule. The culprits come in the order in which the module runs them."""
    progress.report("Tracing the module")
    trace = _trace(case.a, ())
    outputs = list(_output_pairs(case, trace))
    case = replace(case, a=case.a._replace(model=_as_graph(trace.events, outputs), outputs={})).unoptimized()
    return investigation.surviving_one_crash(
        case, lambda worker: _investigate(worker, case, trace.events, outputs)
    )


def tensors(layer: Layer) -> tuple[Any, Any]:
    """A layer's value in the module and in the export."""
    case, pair = layer.case, layer.piece.pair
    in_a = _trace(case.a, [int(pair.name_a)]).values[int(pair.name_a)]
    return pair.comparable(in_a, repro.tensor_of(layer, "b", pair.name_b))


def _investigate(worker: Worker, case: Case, events: list[Event], outputs: list[TensorPair]) -> Blame:
    a, b = inlining.inline(worker, case.a, case.b, {})
    case = replace(case, b=b.run)
    reference = _ModuleReference(worker, case.a, events, share_of(case.memory_budget))
    partners = _by_path(case.a.model, events, b.run.model)
    outcome = pair_refinement.settle(
        SubgraphRunner(worker, reference, b.run, case.memory_budget), outputs, partners, case.outputs_b
    )
    found = investigation.as_layers(case, outcome, a, b, Proposal([], {}, {}, {}))
    layers = [_by_submodule(layer, events) for layer in ranking.once_each(found)]
    culprits = sorted(ranking.culprits(layers), key=lambda layer: int(layer.piece.pair.name_a))
    note = f"Layers compare {len(layers):,} of {count(len(events), 'traced tensor')} on sample {case.sample}."
    return Blame(layers, culprits, [note], case, layers)


def _trace(run: Run, keep: Collection[int]) -> Trace:
    return tracing.trace(run.function.function, lambda: run.function.run(run.feed), keep)


def _output_pairs(case: Case, trace: Trace) -> Iterator[TensorPair]:
    """Each of B's outputs with the returned tensor that the verdict compared it with."""
    for port in case.outputs:
        wanted = case.a.outputs.get(port.a or "")
        errors = {number: measure(wanted, value) for number, value in trace.returned.items()}
        fitting = [number for number, gap in errors.items() if not gap.problem]
        if port.b and fitting:
            yield TensorPair(str(min(fitting, key=lambda number: errors[number].badness)), port.b)


def _as_graph(events: list[Event], outputs: list[TensorPair]) -> Model:
    """A graph that is never run. It only says which tensor comes from which, and where the weights are."""
    nodes, types = [], []
    for number, event in enumerate(events):
        sources = [str(source) for source in sorted(event.sources)]
        nodes.append(
            helper.make_node(
                "MatMul" if event.has_weights else "Submodule", sources, [str(number)], domain="torch"
            )
        )
        types.append(
            helper.make_tensor_value_info(
                str(number), helper.np_dtype_to_tensor_dtype(event.dtype), event.shape
            )
        )
    returned = [types[int(pair.name_a)] for pair in outputs]
    graph = helper.make_graph(nodes, "module", [], returned, value_info=types)
    return Model(helper.make_model(graph, opset_imports=[helper.make_opsetid("torch", 1)]), Origin("module"))


def _by_path(traced: Model, events: list[Event], b: Model) -> dict[Node, Node]:
    """Partners for the submodules with weights, where B's names or metadata still tell their paths."""
    by_block: dict[str, list[Node]] = {}
    for node, block in blocks.assign(b).items():
        if node.scope is b.main and pieces.is_heavy(node):
            by_block.setdefault(block, []).append(node)
    partners: dict[Node, Node] = {}
    for node, event in zip(traced.main.nodes, events, strict=True):
        if event.has_weights and (waiting := by_block.get(_block(event.path))):
            partner = waiting.pop(0)  # A submodule that is called twice has two.
            partners |= {node: partner, partner: node}
    return partners


def _by_submodule(layer: Layer, events: list[Event]) -> Layer:
    """Name a layer after the submodule that does its work, or else the innermost that holds all of it."""
    side = layer.piece.a
    nodes = [side.principal] if side.principal else side.working
    inside = [events[int(node.id)] for node in nodes] or [events[int(side.result)]]
    block = blocks.common(_block(event.path) for event in inside)
    kinds = {event.path: event.kind for event in events}
    path = block.replace("/", ".")
    name = path or kinds.get("", "the module")
    label = Label(Place("", name), kinds.get(path, ""), name)
    return replace(layer, a=label, block=block)


def _block(path: str) -> str:
    """`encoder.layer.3.attention` as the block `encoder/layer.3/attention`."""
    return re.sub(r"\.(?!\d+(\.|$))", "/", path)

"""Cut a model down to the fewest nodes that two runtimes still run differently.

No inner tensor is exposed, so whatever an engine fuses stays fused. Every cut is fed the values that the
whole model had there, and is kept only if it still shows the fault.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from onnxlab import progress
from onnxlab.blame.engines.specimen import Fault, Specimen, on_both
from onnxlab.blame.measuring import capture
from onnxlab.blame.measuring.capture import Capture
from onnxlab.graph import Node
from onnxlab.graph.analysis import flow
from onnxlab.graph.editing import cutting, proto_steps
from onnxlab.runners import Run
from onnxlab.runners.process.worker import Worker

_MOST_TRIED_SINGLY = 48  # nodes


class Excerpt(NamedTuple):
    """The nodes that compute `outputs` from `stops`, and the fault that they show."""

    outputs: tuple[str, ...]
    stops: frozenset[str]
    nodes: list[Node]
    specimen: Specimen
    fault: Fault


class Isolator:
    """Cuts the model that both sides of `whole` run. Its nodes must be in order."""

    def __init__(self, worker: Worker, whole: Specimen) -> None:
        self._worker, self._whole, self._model = worker, whole, whole.a.model
        self._values: dict[str, Any] = dict(whole.a.feed)
        self._varying = {name for scope, name in flow.from_inputs(self._model) if scope is self._model.main}
        self._varying |= whole.a.feed.keys()
        self._is_static = True

    def isolate(self, outputs: Sequence[str], stops: Collection[str] = ()) -> Excerpt | None:
        """None if the nodes between `stops` and `outputs` show no fault."""
        # Some faults show only while the sizes are left open, but fixed sizes make the plainer report.
        has_open_sizes = any(self._open_axes(name) for name in self._model.fed_inputs)
        for self._is_static in (True, False)[: 1 + has_open_sizes]:
            if found := self._try(outputs, stops, None):
                target = found.fault
                found = self._without_start(self._without_end(found, target), target)
                return self._without_single_nodes(found, target)
        return None

    def _without_end(self, found: Excerpt, target: Fault) -> Excerpt:
        nodes, best = self._working(found), found

        def shows(count: int) -> bool:
            nonlocal best
            later = {*found.outputs, *(name for node in nodes[count:] for name in node.reads)}
            ends = [name for node in nodes[:count] for name in node.outputs if name in later]
            best = (shorter := self._try(ends, found.stops, target)) or best
            return shorter is not None

        count = bisect_left(range(len(nodes)), True, lo=1, key=shows)
        last = [name for node in nodes[count - 1 : count] for name in node.outputs if name in best.outputs]
        for alone in ([best.fault.output], last):
            if len(best.outputs) > 1 and any(alone):
                best = self._try(alone, best.stops, target) or best
        return best

    def _without_start(self, found: Excerpt, target: Fault) -> Excerpt:
        nodes, best = self._working(found), found

        def is_lost(count: int) -> bool:
            nonlocal best
            best = (shorter := self._fed_after(nodes[:count], found, target)) or best
            return shorter is None

        bisect_left(range(len(nodes)), True, lo=1, key=is_lost)
        return best

    def _without_single_nodes(self, found: Excerpt, target: Fault) -> Excerpt:
        if len(found.nodes) <= _MOST_TRIED_SINGLY:
            for node in reversed(found.nodes):
                if node in found.nodes and set(node.outputs).isdisjoint(found.outputs):
                    found = self._fed_after([node], found, target) or found
        return found

    def _fed_after(self, nodes: Sequence[Node], found: Excerpt, target: Fault) -> Excerpt | None:
        made = (name for node in nodes for name in node.outputs if name not in found.outputs)
        stops = found.stops.union(name for name in made if name and capture.is_tensor(self._model, name))
        return self._try(found.outputs, stops, target)

    def _working(self, found: Excerpt) -> list[Node]:
        """Weights and sizes stay with the nodes that read them, as an engine folds them into those."""
        return [node for node in found.nodes if not self._varying.isdisjoint(node.outputs)]

    def _try(self, outputs: Sequence[str], stops: Collection[str], target: Fault | None) -> Excerpt | None:
        progress.report("Cutting the graph")
        part = cutting.upstream(self._model, outputs, stops)
        specimen = self._specimen(outputs, [name for name in part.needs if name in stops])
        fault = specimen.observe(self._worker, target) if specimen else None
        if not (specimen and fault) or (target and not target.may_come_from(fault)):
            return None
        nodes = [node for node in part.nodes if node.op != "Constant"]
        return Excerpt(tuple(outputs), frozenset(stops), nodes, specimen, fault)

    def _specimen(self, outputs: Sequence[str], stops: list[str]) -> Specimen | None:
        """What depends on no input's values becomes a weight, since engines need such sizes fixed."""
        values = self._fetched(stops)
        if not all(isinstance(values.get(name), np.ndarray) for name in stops):
            return None
        proto = cutting.cut(
            self._model, outputs, {name: capture.tensor_type(values[name].dtype) for name in stops}
        )
        graph, feed = proto.graph, {}
        for value in graph.input:
            array = values.get(value.name)
            if value.name in self._varying:
                feed[value.name] = array
                if isinstance(array, np.ndarray):
                    value.type.CopyFrom(self._declared(value.name, array))
            elif value.name in stops:
                graph.initializer.append(numpy_helper.from_array(values[value.name], value.name))
        proto_steps.assign(graph.input, (value for value in graph.input if value.name in feed))
        proto_steps.assign(graph.initializer, (each for each in graph.initializer if each.name not in feed))
        proto_steps.raise_ir_version(proto, 4)  # Before that, every weight had to be an input too.
        return on_both(self._model.derive(proto), feed, self._whole)

    def _declared(self, name: str, array: np.ndarray) -> Any:
        open_axes = () if self._is_static else self._open_axes(name, array.ndim)
        shape = [f"size_{size}" if axis in open_axes else size for axis, size in enumerate(array.shape)]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    def _open_axes(self, name: str, rank: int = 1) -> list[int]:
        shape = self._model.shape_of(name)
        return [
            axis
            for axis, size in enumerate([None] * rank if shape is None else shape)
            if not isinstance(size, int)
        ]

    def _fetched(self, names: list[str]) -> dict[str, Any]:
        for run in sorted((self._whole.a, self._whole.b), key=lambda run: not run.runtime.is_usual):
            if missing := [name for name in names if name not in self._values]:
                self._values |= Capture(self._worker, run.unoptimized(), "isolating").values(missing)
        return self._values


def on_two_runtimes(a: Run, b: Run) -> tuple[Literal["a", "b"], Specimen]:
    """The side whose runtime is the more suspect, and its model on both runtimes."""
    is_a = b.runtime.is_usual and (not a.runtime.is_usual or (a.is_optimized and not b.is_optimized))
    suspect = a if is_a else b
    return "a" if is_a else "b", on_both(suspect.model, suspect.feed, Specimen(a, b))

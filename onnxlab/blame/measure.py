"""Measure every paired tensor twice: as B computes it, and as B's piece computes it from A's values.

The first is accumulated error. The second is the layer's own, and takes one run for all layers: B is cut at
every paired tensor, and each cut is fed with A's value.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from onnxlab import progress
from onnxlab.alignment import align
from onnxlab.blame import statistics
from onnxlab.blame.capture import Probe
from onnxlab.blame.layer import Layer, cuts
from onnxlab.graph import Model, Node
from onnxlab.graph.editing import cutting
from onnxlab.graph.ops import types
from onnxlab.graph.ops.quantization import quantization
from onnxlab.metrics import Gap, elements
from onnxlab.runners import Run
from onnxlab.runners.process import shelves
from onnxlab.runners.process.shelves import Held
from onnxlab.runners.process.worker import Worker

_NOT_TENSORS = {"SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceMap"}
_NOT_TENSORS |= {"SplitToSequence", "Optional", "ZipMap"}
_MOST_ROUNDS = 4
_FAR = 4  # times
_EPS = {TensorProto.FLOAT: 2**-23, TensorProto.FLOAT16: 2**-10, TensorProto.BFLOAT16: 2**-7}


class Survey:
    def __init__(
        self, worker: Worker, a: Run, b: Run, outputs: Sequence[str] | None, names: Mapping[str, str]
    ) -> None:
        self._worker = worker
        self._a, self._b = Probe(worker, a, "a"), Probe(worker, b, "b")
        self.layers = _pair(a.model, b.model, outputs, names)
        self.disturbed: dict[str, Gap] = {}  # by side: how exposing its tensors changed an output

    def run(self, budget: int) -> None:
        progress.report("Sizing tensors")
        self._size()
        pending = self.layers
        for _ in range(_MOST_ROUNDS):
            self._find_pieces()
            batches = list(_batches(pending, budget * 3 // 4))  # the rest is for the tensors in flight
            for done, batch in enumerate(batches):
                progress.report("Comparing layers", done, len(batches))
                self._accumulated(batch)
                self._own_errors(batch)
            for layer in self._strangers():
                layer.cancelled = True
            pending = [layer for layer in self.layers if any(each.cancelled for each in layer.inputs)]
            pending = [layer for layer in pending if not layer.cancelled]
            if not pending:
                break
        for layer in self.layers:
            if error := self._a.failed.get(layer.name_a):
                layer.failure = f"A fails here: {error}"
            elif error := self._b.failed.get(layer.name_b):
                layer.failure = f"B fails here: {error}"
            elif layer.name_b in self._b.lost and layer.own_failure:
                layer.failure = f"B fails here on A's values: {layer.own_failure}"

    def _size(self) -> None:
        a, b = self._a.run.model, self._b.run.model
        tensors = [each for each in self.layers if _is_tensor(a, each.name_a) and _is_tensor(b, each.name_b)]
        # A probe of its own, since it is no fault of A's when Shape lacks a kernel for some type.
        probe = Probe(self._worker, self._a.run, "shapes")
        names = probe.capture([layer.name_a for layer in tensors], shapes_only=True)
        shapes = dict(
            zip(names, self._worker.call(shelves.fetch, [probe.at(name) for name in names]), strict=True)
        )
        for layer in (layer for layer in tensors if layer.name_a in shapes):
            known = [_element_type(b, layer.name_b), _element_type(a, layer.name_a)]
            layer.dtype_b = known[0] or known[1] or TensorProto.FLOAT
            width = max(helper.tensor_dtype_to_np_dtype(each or TensorProto.FLOAT).itemsize for each in known)
            layer.size = math.prod(shapes[layer.name_a].tolist()) * width

    def _find_pieces(self) -> None:
        model = self._b.run.model
        stops = {layer.name_b: layer for layer in self.layers if layer.dtype_b and not layer.cancelled}
        stops_a = {layer.name_a for layer in stops.values()}
        for layer in self.layers:
            nodes, needs = cutting.upstream(model, [layer.name_b], stops)
            piece_a = cutting.upstream(self._a.run.model, [layer.name_a], stops_a)[0]
            layer.eps = max(_eps(self._a.run.model, piece_a), _eps(model, nodes))
            layer.inputs = [stops[name] for name in needs if name in stops]
            made = (
                name for node in nodes if node.op != "Constant" for name in node.outputs if name not in stops
            )
            layer.inner = [name for name in made if _element_type(model, name) == TensorProto.FLOAT16]

    def _strangers(self) -> set[Layer]:
        """Tensors that were paired, but are not meant to be equal: a factor or a transpose has moved, say.

        They give themselves away when a later layer does far better on B's values than on A's.
        """
        found: set[Layer] = set()
        for layer in self.layers:
            if layer.gap is None or layer.cancelled:
                continue
            bar = _FAR * layer.gap.badness
            worse = layer.own and not layer.own.rounding and layer.own.badness > bar
            pending = list(layer.inputs) if worse or layer.own_failure else []
            while pending:
                source = pending.pop()
                gap = source.gap
                if source not in found and gap and gap.badness > bar and not (gap.rounding or gap.unmatched):
                    found.add(source)
                    pending += source.inputs if source.own and source.own.rounding else []
        return {layer for layer in found if layer.name_b not in self._b.run.model.main.outputs}

    def _accumulated(self, batch: list[Layer]) -> None:
        self._expose("A", self._a, [each.name_a for layer in batch for each in (layer, *layer.inputs)])
        self._expose("B", self._b, [layer.name_b for layer in batch])
        for layer, gap in self._measure(batch, self._b):
            layer.gap = gap
        self._b.drop()
        for layer in batch:
            dtype = self._b.dtypes.get(layer.name_b)
            if layer.dtype_b and dtype:
                layer.dtype_b = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            layer.unfit = self._overflows(layer)

    def _expose(self, side: str, probe: Probe, names: list[str]) -> None:
        """Capture tensors along with the outputs, to see whether looking has changed them."""
        plain = probe.run.outputs
        held = set(probe.capture([*names, *plain]))
        self._worker.call(shelves.put, "plain", plain)
        gaps = self._worker.call(
            statistics.measure, [(Held("plain", name), probe.at(name), 0) for name in plain if name in held]
        )
        self._worker.call(shelves.drop, "plain")
        if changed := next((gap for gap in gaps if not gap.equal), None):
            self.disturbed.setdefault(side, changed)

    def _measure(self, batch: list[Layer], probe: Probe) -> Iterator[tuple[Layer, Gap]]:
        self._a.restore()
        ready = [each for each in batch if each.name_a not in self._a.lost and each.name_b not in probe.lost]
        pairs = [(self._a.at(layer.name_a), probe.at(layer.name_b), layer.eps) for layer in ready]
        return zip(ready, self._worker.call(statistics.measure, pairs), strict=True)

    def _overflows(self, layer: Layer) -> bool:
        gap = layer.gap
        if (
            not gap
            or gap.problem
            or not layer.dtype_b
            or not 0 < gap.bits < elements.float_bits(np.dtype(gap.dtype_a))
        ):
            return False
        ((peak, _),) = self._worker.call(statistics.peaks, [self._a.at(layer.name_a)])
        return peak > float(ml_dtypes.finfo(np.dtype(gap.dtype_b)).max)

    def _own_errors(self, batch: list[Layer]) -> None:
        own = Probe(self._worker, self._b.run, "own").feed_from(self._a, cuts(batch))
        held = set(own.capture([name for layer in batch for name in (layer.name_b, *layer.inner)]))
        for layer in batch:
            layer.own, layer.own_failure = None, own.failed.get(layer.name_b, "")
        for layer, gap in self._measure(batch, own):
            saturated = any(source.unfit for source in layer.inputs)
            plain = layer.gap or gap
            if saturated and not (gap.rounding or plain.unmatched) and (layer.unfit or plain.rounding):
                continue  # the error comes from squeezing A's values into B's type
            layer.own, layer.steps = gap, self._steps(layer, gap, own)
            inner = [name for name in layer.inner if name in held]
            if inner and not any(each.gap and each.gap.nonfinite_a for each in (layer, *layer.inputs)):
                peaks = self._worker.call(statistics.peaks, [own.at(name) for name in inner])
                layer.overflow = next(
                    (name for name, (_, ok) in zip(inner, peaks, strict=True) if not ok), ""
                )
        own.drop()
        self._a.drop()

    def _steps(self, layer: Layer, own: Gap, probe: Probe) -> float:
        """The own error in quantisation steps, if B's tensor is quantised or has just been dequantised."""
        model = self._b.run.model
        if own.problem or own.shape_b is None:
            return math.nan
        if not own.bits:
            return own.max_abs if quantization(model, layer.name_b) else math.nan
        node = model.main.producers[layer.name_b]
        found = quantization(model, node.inputs[0]) if node.op == "DequantizeLinear" else None
        if found is None or not found.fits(own.shape_b):
            return math.nan
        pair = self._a.at(layer.name_a), probe.at(layer.name_b)
        return self._worker.call(statistics.steps, *pair, found.scale, found.axis, found.block_size)


def _pair(a: Model, b: Model, outputs: Sequence[str] | None, names: Mapping[str, str]) -> list[Layer]:
    """A layer for each tensor that the diff pairs and B computes; with `outputs`, those that lead to them."""
    alignment = align(a, b, names)
    regions = align(a, b).region  # as `diff` numbers them, which knows no `names`
    wanted = set(cutting.upstream(b, outputs, ())[0] if outputs else b.main.nodes)
    layers = []
    for name_a, name_b in alignment.tensors:
        if (node_b := b.main.producers.get(name_b)) in wanted and node_b:
            node_a = a.main.producers.get(name_a, node_b)
            region = regions.get(node_b, regions.get(node_a))
            layers.append(Layer(name_a, name_b, node_a.op, region))
    return layers


def _eps(model: Model, piece: list[Node]) -> float:
    """Types below 16 bits are left out: their error is quantisation, which users want to see."""
    used = {_element_type(model, name) for node in piece for name in (*node.reads, *node.outputs)}
    return max((eps for dtype, eps in _EPS.items() if dtype in used), default=0)


def _batches(layers: list[Layer], budget: int) -> Iterator[list[Layer]]:
    """Runs of layers whose tensors, from both sides and with their pieces' inputs, fit in the budget."""
    batch: list[Layer] = []
    held: set[Layer] = set()
    used = 0
    for layer in layers:
        if batch and used + _cost(layer, held) > budget:
            yield batch
            batch, held, used = [], set(), 0
        used += _cost(layer, held)
        batch.append(layer)
        held.update([layer, *layer.inputs])
    if batch:
        yield batch


def _cost(layer: Layer, held: set[Layer]) -> int:
    return layer.size * (1 + len(layer.inner)) + sum(each.size for each in {layer, *layer.inputs} - held)


def _element_type(model: Model, name: str) -> int:
    return types.element_type(model.type_of(name))


def _is_tensor(model: Model, name: str) -> bool:
    if (type_ := model.type_of(name)) is not None:
        return type_.HasField("tensor_type")
    return name not in model.main.producers or model.main.producers[name].op not in _NOT_TENSORS

"""A changed region of two models as a pair of models of its own, with the inputs that it really had."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from onnxlab import metrics
from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.editing import cutting, tapping
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import elements
from onnxlab.metrics.gap import measure_quickly
from onnxlab.runners import ModelRunner
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.alone.boundaries import Boundaries, Boundary
from onnxlab.verdict.changes import Changes, Region
from onnxlab.verdict.pair import Pair, Side

_MOST_ROUNDS = 3, 12  # for a costly model and a cheap one. Each loads both models up to the pairs in doubt.
_CORNER = 16
_LOOKAHEAD = 12  # pairs that are checked after a refuted one, since few differences are made up for at once


@dataclass(frozen=True)
class Excerpt:
    """Both sides of a region. Its inputs are the `cuts`, and those of the models that it reads."""

    pair: Pair
    values: Mapping[str, Any]  # of its inputs, in the recorded sample
    cuts: Sequence[Port]
    # For each dynamic dimension that is not the models' own: a tensor's axis that has it, and the models'
    # dimensions that it grows with.
    axes: Mapping[str, tuple[Port, int, Sequence[str]]]

    def cropped(self) -> "Excerpt | None":
        """The same on a corner of its fixed axes, but for those that a weight has; None if all are short.

        A corner keeps the remainder that an axis leaves behind a few strides.
        """
        a, b = self.pair.a.model, self.pair.b.model
        kept = {size for model in (a, b) for weight in model.main.weights.values() for size in weight.dims}
        values, shapes = dict(self.values), {}
        for port in (port for port in self.pair.inputs if port in self.cuts or _is_real(values[port.name])):
            shape = (a if port.a else b).shape_of(port.name) or ()
            corner = [
                _CORNER + size % 8
                if isinstance(size, int) and size > 2 * _CORNER and size not in kept
                else size
                for size in shape
            ]
            if corner != list(shape):
                shapes[port] = corner
                values[port.name] = values[port.name][
                    tuple(slice(n if isinstance(n, int) else None) for n in corner)
                ].copy()
        if not shapes:
            return None
        in_a, in_b = ({getattr(port, side): shape for port, shape in shapes.items()} for side in "ab")
        sides = (
            replace(self.pair.a, model=_with_shapes(a, in_a)),
            replace(self.pair.b, model=_with_shapes(b, in_b)),
        )
        pair, cuts = replace(self.pair, a=sides[0], b=sides[1]), list(dict.fromkeys([*self.cuts, *shapes]))
        return replace(self, pair=pair, values=values, cuts=cuts)


class Cutter:
    """Cuts regions out of a pair. `probes` are feeds like `feed`, each with one dimension of another size.

    A pair of tensors is refuted if its values differ, unless it is `trusted`.
    """

    def __init__(
        self,
        pair: Pair,
        changes: Changes,
        feed: Feed,
        probes: Mapping[str, Feed],
        worker: Worker,
        trusted: Collection[Port],
    ) -> None:
        self.pair, self._feed, self._probes, self._worker = pair, feed, probes, worker
        self._trusted = {*trusted, *(Port(port.a, port.b) for port in pair.outputs)}
        self._boundaries = Boundaries(pair, changes)
        self._checked = {Port(port.a, port.b) for port in pair.outputs}
        self._values: dict[tuple[str, str], Any] = {}  # by the side's letter and the tensor's name
        self._probed: dict[tuple[str, str], list[Any]] = {}  # the same in each of the probes

    def excerpts(self, regions: Sequence[Region], to_next_layer: bool) -> dict[int, Excerpt]:
        """By region number. One is missing if its values part for long, or if a model cannot be tapped."""
        is_small = self.pair.is_cheap(sum(getattr(value, "size", 1) for value in self._feed.a.values()))
        ahead: list[Port] = []
        for _ in range(_MOST_ROUNDS[is_small]):
            found = {region.number: self._boundaries.around(region, to_next_layer) for region in regions}
            if not (unchecked := [port for each in found.values() for port in self._unchecked(each)]):
                break
            try:
                ahead = self._check(list(dict.fromkeys([*unchecked, *ahead])))
            except RunError:
                break
        return {
            number: self._excerpt(each)
            for number, each in found.items()
            if each.ends and not self._unchecked(each)
        }

    def size_at(self, port: Port, axis: int, feed: Feed) -> int:
        """How long an axis of a cut is when the models get this feed."""
        side, name = (self.pair.a, port.a) if port.a else (self.pair.b, port.name)
        tapped = tapping.tap(side.model, [name], probe=tapping.shape_of)
        with ModelRunner(self._worker, tapped, side.runtime, lean=True) as runner:
            (shape,) = runner.run(_for(side, feed)).values()
        return int(shape[axis])

    def tapped(self, names: Sequence[str]) -> ModelRunner:
        """A, up to these tensors."""
        side = self.pair.a
        return ModelRunner(self._worker, tapping.tap(side.model, names), side.runtime, lean=True)

    def _unchecked(self, boundary: Boundary) -> list[Port]:
        cuts = [port for port in boundary.cuts if self._key(port) not in self._values]
        return cuts + [port for port in (*boundary.cuts, *boundary.ends) if port not in self._checked]

    def _check(self, ports: list[Port]) -> list[Port]:
        """Record these pairs, and return the next ones that are worth recording with any others."""
        for side in self.pair.sides:
            self._record(side, [name for port in ports if (name := port.a if side.letter == "A" else port.b)])
        self._checked.update(ports)
        refuted = set()
        for port in (port for port in ports if port.a and port.b):
            keys = ("A", port.a or ""), ("B", port.b or "")
            a, b = (self._values[key] for key in keys)
            probed = (self._probed.get(key, ()) for key in keys)
            if port not in self._trusted and not (self._agree(a, b) and all(map(self._agree, *probed))):
                refuted.add(port)
            elif not _is_free(a) or elements.shape(a) != elements.shape(b):
                self._boundaries.uncuttable.add(port)
        self._boundaries.refuted |= refuted
        pairs = self._boundaries.pairs
        places = (place for place, port in enumerate(pairs) if port in refuted)
        return [port for place in places for port in pairs[place:][:_LOOKAHEAD] if port not in self._checked]

    def _record(self, side: Side, names: Iterable[str]) -> None:
        if not (new := [name for name in dict.fromkeys(names) if (side.letter, name) not in self._values]):
            return
        with ModelRunner(self._worker, tapping.tap(side.model, new), side.runtime, lean=True) as runner:
            values = runner.run(_for(side, self._feed)).values()
            self._values |= {(side.letter, name): value for name, value in zip(new, values, strict=True)}
            for probe in self._probes.values():
                probed = [self._values[side.letter, name] for name in new]
                with suppress(RunError):  # Then the model does not take that size alone.
                    probed = list(runner.run(_for(side, probe)).values())
                for name, value in zip(new, probed, strict=True):
                    self._probed.setdefault((side.letter, name), []).append(value)

    def _agree(self, a: Any, b: Any) -> bool:
        """The test is lenient, since rounding has had the whole way here to add up."""
        if (gap := measure_quickly(a, b)).problem or gap.rounding or not gap.bits:
            return gap.equal or gap.rounding
        rtol = max(self.pair.format_of(port, gap).rtol for port in self.pair.outputs)
        x, y = elements.flatten(a)[1], elements.flatten(b)[1]
        return not metrics.failing(x, y, rtol * metrics.typical(x), rtol).size

    def _key(self, port: Port) -> tuple[str, str]:
        return ("A", port.a) if port.a else ("B", port.name)

    def _excerpt(self, boundary: Boundary) -> Excerpt:
        axes: dict[str, tuple[Port, int, Sequence[str]]] = {}
        shapes = {port: self._declared(port, axes) for port in boundary.cuts}
        sides, ends = [], []
        for side in self.pair.sides:
            field = side.letter.lower()
            fed = {
                name: _tensor_type(self._values[side.letter, name].dtype, shape)
                for port, shape in shapes.items()
                if (name := getattr(port, field))
            }
            model = _cut(side.model, [getattr(port, field) for port in boundary.ends], fed)
            sides.append(replace(side, model=model))
            ends.append(model.main.outputs)
        a, b = sides
        own = [
            Port(
                port.a if port.a in a.model.main.inputs else None,
                port.b if port.b in b.model.main.inputs else None,
            )
            for port in self._feed.why
        ]
        inputs = [*(port for port in own if port.a or port.b), *boundary.cuts]
        outputs = [Port(*names) for names in zip(*ends, strict=True)]
        names = {port.a: port.b for port in (*inputs, *outputs) if port.a and port.b}
        values = {
            port.name: (self._feed.a if port.a else self._feed.b)[port.name]
            for port in inputs
            if port not in shapes
        }
        values |= {port.name: self._values[self._key(port)] for port in boundary.cuts}
        return Excerpt(Pair(a, b, inputs, outputs, self.pair.options, names), values, boundary.cuts, axes)

    def _declared(self, port: Port, axes: dict[str, tuple[Port, int, Sequence[str]]]) -> list[int | str]:
        """Axes that grow alike in every probe are one dimension."""
        shape, declared = self._values[self._key(port)].shape, list[int | str]()
        probed = [elements.shape(value) or () for value in self._probed.get(self._key(port), ())]
        probed = [each if len(each) == len(shape) else shape for each in probed]
        for axis, size in enumerate(shape):
            sizes = [size, *(each[axis] for each in probed)]
            drivers = [name for name, other in zip(self._probes, sizes[1:], strict=True) if other != size]
            if not drivers:
                declared.append(size)
            elif sizes == [feed.sizes[drivers[0]] for feed in (self._feed, *self._probes.values())]:
                declared.append(drivers[0])
            else:
                declared.append(name := f"{size} from {', '.join(drivers)}")
                axes.setdefault(name, (port, axis, drivers))
        return declared


def _is_free(value: Any) -> bool:
    """Whether other values may be put in its place: it holds real numbers, or a choice that never varied."""
    if isinstance(value, np.ndarray) and value.dtype == bool:
        return bool(value.all() or not value.any())
    return _is_real(value)


def _is_real(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and elements.kind(value.dtype) == "float"
    return is_float and bool(np.isfinite(value).all())


def _for(side: Side, feed: Feed) -> dict[str, Any]:
    return feed.a if side.letter == "A" else feed.b


def _tensor_type(dtype: np.dtype, shape: Sequence[int | str]) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def _with_shapes(model: Model, shapes: Mapping[str, Sequence[int | str | None]]) -> Model:
    proto = model.copy_proto()
    for value in (value for value in proto.graph.input if value.name in shapes):
        value.type.CopyFrom(
            helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name])
        )
    return model.derive(proto)


def _cut(model: Model, ends: list[str], fed: Mapping[str, TypeProto]) -> Model:
    """Where only the other side has nodes, an end is also a cut, and this side hands it on as it is."""
    proto, fresh = cutting.cut(model, [name for name in ends if name not in fed], fed), FreshNames()
    graph, made = proto.graph, iter([value.name for value in proto.graph.output])
    del graph.output[:]
    for name in ends:
        graph.output.add(name=fresh(model, name) if name in fed else next(made))
        if name in fed:
            graph.node.append(helper.make_node("Identity", [name], [graph.output[-1].name]))
    taken = {value.name for value in graph.input}
    graph.input.extend(
        helper.make_value_info(name, type_) for name, type_ in fed.items() if name not in taken
    )
    if "" not in model.opsets:
        proto.opset_import.add(domain="", version=13)
    return model.derive(proto)

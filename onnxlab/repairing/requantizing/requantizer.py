"""The parts that quantize a layer of B anew, and B with some of them."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from onnxlab import progress
from onnxlab.blame.investigation import Blame
from onnxlab.blame.layer import Layer
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import constants
from onnxlab.graph.storage import weights
from onnxlab.repairing.parts import Part
from onnxlab.repairing.requantizing import activations, calibration, forms, moves
from onnxlab.repairing.requantizing.activations import Activation
from onnxlab.repairing.requantizing.calibration import Observer
from onnxlab.repairing.requantizing.draft import Draft, Stored
from onnxlab.repairing.requantizing.forms import Blocked, Form
from onnxlab.repairing.requantizing.grids import Grid
from onnxlab.repairing.requantizing.simulation import Recipe, Simulation
from onnxlab.verdict.records import Evidence


class _Weighted(NamedTuple):
    """A layer that A computes with a stored weight, and B with its quantized form."""

    layer: Layer
    node_a: Node
    form: Form
    seen: Observer


class _Operands(NamedTuple):
    """What a recipe gives a layer. What it leaves as it is, is empty."""

    weight: Sequence[Stored]
    scale: np.ndarray  # of the weight
    factor: np.ndarray | None
    grid: Grid | None  # of the data, once it has been multiplied by that factor
    drift: np.ndarray | float
    outliers: tuple[np.ndarray, np.ndarray]  # the terms that stay in floats, and their rows of the weight


class _Change(NamedTuple):
    form: Form
    recipe: Recipe
    operands: Callable[[], _Operands]


class Requantizer:
    """`parts` are in graph order. Of several for one layer, the later is the better, and it wins.

    If the result `must_carry_over` to rows that are held out, no weight is fitted to all of the samples.
    """

    def __init__(self, a: Model, b: Model, blame: Blame, evidence: Evidence, must_carry_over: bool) -> None:
        self._a, self._b, self.parts = a, b, list[Part]()
        self._ranges: dict[Part, tuple[Activation, Grid]] = {}
        self._changes: dict[Part, _Change] = {}
        layers = [layer for layer in blame.measured if layer.piece.quantized]
        names_a = {
            layer.piece.pair.name_b: layer.piece.pair.name_a
            for layer in blame.measured
            if not layer.piece.pair.layout
        }
        names_a |= {port.b: port.a for port in blame.case.inputs if port.a and port.b}
        self._weighted = list(self._find_weighted(layers, names_a))
        # B's ranges and biases were fitted to real data, and generated inputs are no ground to change them.
        self._is_real = all("given" in trial.feed.why.values() for trial in evidence.trials.values())
        found = list(activations.find(b, _unclamped(a, names_a))) if self._is_real else []
        is_fitting = any(isinstance(each.form, Blocked) for each in self._weighted)
        self._samples = calibration.chosen_samples(evidence, spares_some=is_fitting and must_carry_over)
        if observers := [
            *dict.fromkeys(each.seen for each in self._weighted),
            *(each.seen for each in found),
        ]:
            calibration.observe(
                observers, blame.case, calibration.feeds_of(evidence, self._samples, is_fitting)
            )
        self._add_ranges(found, layers)
        grids = {name: grid for each, grid in self._ranges.values() for name in each.tensors}
        for done, each in enumerate(self._weighted):
            progress.report("Trying moves", done, len(self._weighted))
            with suppress(LookupError):  # Its weight is in a form that only restoring can mend.
                self._add_moves(each, grids.get(each.form.data))

    def apply(self, chosen: Collection[Part]) -> Model:
        if not chosen:
            return self._b
        draft, grids = Draft(self._b), dict[str, Grid]()
        for activation, grid in (each for part, each in self._ranges.items() if part in chosen):
            activation.write(draft, grid)
            grids |= dict.fromkeys(activation.tensors, grid)
        changes = {each.form.node: each for part, each in self._changes.items() if part in chosen}
        for change in changes.values():
            _write(draft, change, grids.get(change.form.data))
        # An integer bias is counted in steps of the data, so it must follow a new range.
        for node in {node for name in grids for node in _layers_reading(self._b, name)} - changes.keys():
            if (form := forms.form_of(self._b, node)) and form.has_integer_bias and form.data in grids:
                form.write_bias(draft, form.real_bias(), grids[form.data].scale * form.weight_scale)
        return draft.finish()

    def _find_weighted(self, layers: Sequence[Layer], names_a: dict[str, str]) -> Iterator[_Weighted]:
        observers: dict[object, Observer] = {}
        for in_b, layer in {layer.piece.b.principal: layer for layer in reversed(layers)}.items():
            in_a = layer.piece.a.principal
            if not (in_a and in_b and in_a.op in ("MatMul", "Gemm", "Conv")) or in_a.attributes.get("transA"):
                continue
            node = self._a.main.producers[in_a.id]
            form = forms.form_of(self._b, self._b.main.producers[in_b.id])
            shape = self._a.shape_of(node.input(1))
            is_plain = node.attributes.get("alpha", 1) == node.attributes.get("beta", 1) == 1
            if not (
                form and shape and is_plain and constants.is_constant(self._a, node.input(1), node.scope)
            ):
                continue
            dims = [int(size or 0) for size in shape]
            if form.round_trip and names_a.get(form.round_trip.id) != node.id:
                form.round_trip = None  # The quantizer also does the work of a clamp.
            if form.is_conv:
                seen = Observer(
                    node.input(0), math.prod(dims[1:]) * node.attributes.get("group", 1), (node, dims[2:])
                )
            else:
                width = dims[-1] if node.attributes.get("transB") else dims[max(len(dims) - 2, 0)]
                seen = observers.setdefault(node.input(0), Observer(node.input(0), width))
            yield _Weighted(layer, node, form, seen)

    def _add_ranges(self, found: Sequence[Activation], layers: Sequence[Layer]) -> None:
        holders = {node.id: layer for layer in reversed(layers) for node in layer.piece.b.nodes}
        for activation in (each for each in found if each.seen.is_filled and each.tensors[0] in holders):
            if better := activation.better():
                layer, (grid, gain) = holders[activation.tensors[0]], better
                self.parts.append(
                    part := Part(
                        layer.piece.pair.name_a, layer.piece.a.own_nodes, layer, 0, "activation range", gain
                    )
                )
                self._ranges[part] = activation, grid

    def _add_moves(self, weighted: _Weighted, grid: Grid | None) -> None:
        layer, node, form, seen = weighted
        if not seen.is_filled:
            return

        def simulation() -> Simulation:
            return Simulation(form, _weight_of(self._a, node, layer), seen, grid, self._is_real)

        first = simulation()
        (_, before), *better = moves.recipes(first, layer.measurement.breakdown)
        for recipe, error in better:
            grows = any(move.how in recipe.how for move in moves.GROWING)
            # A layer's arrays are too large to keep for all, so they are made again for one that is chosen.
            made = cache(partial(lambda recipe: _operands(simulation(), recipe), recipe))
            cost, how = first.added_bytes(recipe), ", ".join(recipe.how)
            part = Part(
                layer.piece.pair.name_a,
                layer.piece.a.own_nodes,
                layer,
                cost,
                how,
                before - error,
                before,
                frozenset(self._samples if recipe.feeds_back else ()),
                grows,
            )
            self.parts.append(part)
            self._changes[part] = _Change(form, recipe, made)


def _unclamped(a: Model, names_a: dict[str, str]) -> dict[str, str]:
    """A quantizer may do the work of the clamp after such a tensor, which a wider range would undo."""
    clamped = {node.input(0) for node in a.main.nodes if node.op in traits.CLAMPS}
    return {name_b: name_a for name_b, name_a in names_a.items() if name_a not in clamped}


def _layers_reading(b: Model, name: str) -> Iterator[Node]:
    for node in b.main.consumers.get(name, ()):
        yield from b.main.consumers.get(node.id, ()) if node.op == "DequantizeLinear" else [node]


def _weight_of(a: Model, node: Node, layer: Layer) -> np.ndarray:
    """A's weight as a matrix, with the batch norm after it folded in if B's layer has done so."""
    weight = constants.value(a, node.input(1), node.scope).astype(np.float32, copy=False)
    norm = next((each for each in layer.piece.a.nodes if each.op == "BatchNormalization"), None)
    if norm and node.op == "Conv" and all(each.op != norm.op for each in layer.piece.b.nodes):
        stored = [a.constant(norm.input(position)) for position in (1, 4)]
        scale, variance = (
            (weights.to_array(each) for each in stored if each is not None) if all(stored) else (1, 1)
        )
        factor = np.asarray(scale / np.sqrt(variance + norm.attributes["epsilon"]), np.float32)
        weight = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
    return forms.as_matrix(weight, node)


def _operands(layer: Simulation, recipe: Recipe) -> _Operands:
    weight = layer.weight(recipe)
    return _Operands(
        list(map(Stored.of, layer.form.packed(weight, recipe.bits))) if recipe.is_fresh else (),
        weight.scale.reshape(-1) if not weight.block_size else np.ones(1),
        layer.factor(recipe) if recipe.has_factor else None,
        layer.grid(recipe) if recipe.has_factor else None,
        layer.drift(recipe, weight) if recipe.corrects_bias else 0.0,
        (terms := layer.outliers(recipe), layer.exact_rows(terms)),
    )


def _write(draft: Draft, change: _Change, grid: Grid | None) -> None:
    (form, recipe, _), operands = change, change.operands()
    if operands.weight:
        form.write_weight(draft, operands.weight, recipe.block_size, recipe.bits)
    if operands.factor is not None and operands.grid:
        form.write_factor(draft, operands.factor, operands.grid)
    if form.has_integer_bias or recipe.corrects_bias:
        data = operands.grid or grid or form.grid
        form.write_bias(
            draft, form.real_bias() - operands.drift, (data.scale if data else 1) * operands.scale
        )
    if recipe.keeps_result and form.round_trip:
        draft.bypass(form.node, form.round_trip)
    if recipe.outliers:
        form.write_outliers(draft, *operands.outliers)

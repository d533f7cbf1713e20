"""Which layers are at fault, on the sample where two models differ most."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

from onnxlab import progress
from onnxlab.blame import ranking, statistics
from onnxlab.blame.capture import Probe
from onnxlab.blame.case import Case
from onnxlab.blame.layer import Layer, cuts
from onnxlab.blame.measure import Survey
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model
from onnxlab.metrics import Gap
from onnxlab.runners.lending import borrow
from onnxlab.runners.process import shelves
from onnxlab.runners.process.shelves import Held
from onnxlab.runners.process.worker import Worker
from onnxlab.wording import quoted


class Blame:
    """It depends on no tolerance, so a comparison shares it with those that are rejudged from it."""

    def __init__(self, case: Case) -> None:
        self.case, self._timeout = case, case.timeout
        self._sample, self.a, self.b = case.sample, case.a, case.b
        chosen = [port.b for port in case.outputs if port.b]
        chosen = [] if set(chosen) == set(self.b.model.main.outputs) else chosen
        with borrow(self._timeout) as worker:
            survey = Survey(worker, self.a, self.b, chosen, case.names)
            survey.run(case.memory_budget)
        self.layers = survey.layers
        self.culprits = ranking.rank(self.layers, set(self.b.model.main.outputs))
        self.notes = list(self._notes(survey.disturbed))

    def find(self, name: str) -> Layer:
        """The layer for a tensor of A, or else of B. Of several for one tensor, the most guilty."""
        for side in ("name_a", "name_b"):
            for layer in (*self.culprits, *reversed(self.layers)):
                if getattr(layer, side) == name:
                    return layer
        hint = quoted([layer.name_a for layer in self.culprits or self.layers], 3)
        raise OptionError(f"{name!r} is no paired tensor. Use a name from `layers`, such as {hint}.")

    def tensors(self, layer: Layer) -> tuple[Any, Any]:
        return self.fetch("a", [layer.name_a])[0], self.fetch("b", [layer.name_b])[0]

    def fetch(self, side: str, names: list[str]) -> list[Any]:
        with borrow(self._timeout) as worker:
            probe = Probe(worker, getattr(self, side), side)
            probe.capture(names)
            if probe.lost.intersection(names):
                cause = next(iter(probe.failed.values()))
                raise RunError(
                    f"{side.upper()} cannot compute {quoted(names)}: {cause}. Look at an earlier layer."
                )
            return worker.call(shelves.fetch, [probe.at(name) for name in names])

    def impacts(self, top: int) -> Iterator[tuple[Layer, str | None, Gap | None]]:
        """For each top culprit, A's worst output when that layer alone is B's. None if A then fails."""
        with borrow(self._timeout) as worker:
            for done, layer in enumerate(self.culprits[:top]):
                progress.report("Measuring impact", done, len(self.culprits[:top]))
                gaps = self._transplant(worker, layer)
                worst = max(gaps, key=lambda name: gaps[name].badness, default=None)
                yield layer, worst, None if worst is None else gaps[worst]

    def _transplant(self, worker: Worker, layer: Layer) -> dict[str, Gap]:
        """Everything before the layer is A's, so B's piece on A's values is all that the rest of A needs."""
        outputs = [port.a for port in self.case.outputs if port.a and port.a in self.a.outputs]
        if layer.own is None or not outputs:
            return {}
        before = Probe(worker, self.a, "a")
        before.capture([source.name_a for source in layer.inputs])
        piece = Probe(worker, self.b, "own").feed_from(before, cuts([layer]))
        piece.capture([layer.name_b])
        fed = {layer.name_a: (layer.name_b, helper.np_dtype_to_tensor_dtype(np.dtype(layer.own.dtype_a)))}
        rest = Probe(worker, self.a, "rest").feed_from(piece, fed if layer.dtype_b else {})
        if len(rest.capture(outputs)) < len(outputs):
            return {}
        worker.call(shelves.put, "plain", self.a.outputs)
        pairs = [
            (Held("plain", name), piece.at(layer.name_b) if name == layer.name_a else rest.at(name), 0)
            for name in outputs
        ]
        return dict(zip(outputs, worker.call(statistics.measure, pairs), strict=True))

    def _notes(self, disturbed: dict[str, Gap]) -> Iterator[str]:
        layers = self.layers
        alone_a = _computed(self.a.model) - {layer.name_a for layer in layers}
        alone_b = _computed(self.b.model) - {layer.name_b for layer in layers}
        yield f"Layers compare {len(layers):,} paired tensors on sample {self._sample}, the least alike."
        if alone_a or alone_b:
            yield (
                f"Some tensors are unpaired, {len(alone_a):,} in A and {len(alone_b):,} in B; "
                "their nodes count towards the next layer."
            )
        if lost := sum(layer.gap is None for layer in layers):
            yield f"{lost:,} paired tensors could not be captured: a model fails before it makes them."
        if unknown := sum(layer.gap is not None and layer.own is None for layer in layers):
            yield f"The own error of {unknown:,} layers is unknown, because A's values do not fit B's piece."
        for side, gap in disturbed.items():
            size = f"by up to {gap.max_abs:.3g}" if math.isfinite(gap.max_abs) else "outright"
            optimized = getattr(self, side.lower()).runtime.optimization != "none"
            remedy = " It switches optimisations off; use bisect_optimizers for those." if optimized else ""
            yield f"Exposing {side}'s tensors for layers changes its outputs {size}.{remedy}"


def _computed(model: Model) -> set[str]:
    return {name for name, node in model.main.producers.items() if node.op != "Constant"}

"""A's inner tensors, which everything in blame is measured against."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

import numpy as np

from onnxlab.blame import capture, statistics
from onnxlab.blame.capture import Capture
from onnxlab.graph import Model
from onnxlab.metrics import Gap
from onnxlab.runners import Run
from onnxlab.runners.process.shelves import Held
from onnxlab.runners.process.worker import Worker


class Reference(Protocol):
    """The tensors of A on one sample: an ONNX model's, or the outputs of a torch module's submodules."""

    run: Run
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors that can be had
    failed: Mapping[str, str]  # the tensors whose own nodes fail, with the error
    disturbance: Gap | None  # how exposing the tensors changed an output

    def size(self, name: str) -> int:
        """A tensor's bytes."""

    def dtype(self, name: str) -> np.dtype:
        """The element type of a tensor that has been held."""

    def hold(self, names: Collection[str]) -> dict[str, Held]:
        """Have these tensors in the worker, as far as A can compute them. Others may be dropped."""

    def forget(self) -> None:
        """Take note that something else has used the worker's shelves."""


class CapturedReference:
    """A `Reference` for an ONNX model. It holds about `budget` bytes, and runs A again for the rest."""

    def __init__(self, worker: Worker, run: Run, wanted: Iterable[str], budget: int) -> None:
        self.run, self._worker, self._budget = run, worker, budget
        self._capture = Capture(worker, run, "a")
        self._order = capture.in_graph_order(run.model, {*capture.computed_from_inputs(run.model), *wanted})
        self._place = {name: place for place, name in enumerate(self._order)}
        # This run has a capture of its own, since it is no fault of A's when Shape lacks a kernel for a type.
        self.shapes: Mapping[str, tuple[int, ...]] = Capture(worker, run, "shapes").shapes(self._order)
        self._sizes = {name: capture.byte_size(run.model, name, shape) for name, shape in self.shapes.items()}
        self.failed: Mapping[str, str] = self._capture.failed
        self.disturbance: Gap | None = None
        self._held: set[str] = set()
        self._held_in = worker.lives

    def size(self, name: str) -> int:
        return self._sizes.get(name, 0)

    def dtype(self, name: str) -> np.dtype:
        return self._capture.found[name].dtype

    def hold(self, names: Collection[str]) -> dict[str, Held]:
        wanted = {name for name in names if name not in self._capture.lost}
        if wanted and (self._held_in != self._worker.lives or not wanted <= self._held):
            held = self._capture.together(capture.in_graph_order(self.run.model, self._with_next(wanted)))
            self._held, self._held_in = set(held), self._worker.lives
            self.disturbance = self.disturbance or disturbance(self._worker, self.run, self._capture, held)
        return {name: self._capture.at(name) for name in wanted & self._held}

    def forget(self) -> None:
        self._held = set()

    def _with_next(self, wanted: set[str]) -> set[str]:
        """Fill the budget with the tensors that follow, since blame works through the graph in order."""
        if sum(self._sizes.values()) <= self._budget:
            return wanted | self._sizes.keys()
        chosen, room = set(wanted), self._budget - sum(map(self.size, wanted))
        for name in self._order[max(self._place.get(name, 0) for name in wanted) + 1 :]:
            if (room := room - self.size(name)) < 0:
                break
            if name in self._sizes:
                chosen.add(name)
        return chosen


def disturbance(worker: Worker, run: Run, exposed: Capture, held: Collection[str]) -> Gap | None:
    """How an output that was captured along with inner tensors differs from that of the plain run."""
    for name in run.outputs.keys() & held:
        gap = worker.call(statistics.gap_from, run.outputs[name], exposed.at(name))
        if not gap.rounding:
            return gap
    return None


def computed_names(model: Model) -> set[str]:
    return {name for name, node in model.main.producers.items() if node.op != "Constant"}

"""A's inner tensors, which everything in blame is measured against."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from onnxlab.alignment.tensors.pairs import Shape
from onnxlab.blame.measuring import capture, statistics
from onnxlab.blame.measuring.capture import Capture
from onnxlab.graph import Model
from onnxlab.metrics import Gap
from onnxlab.runners import Run
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held
from onnxlab.runners.process.worker import Worker

GROUP = "a"


class Reference(ABC):
    """The tensors of A on one sample.

    About `budget` bytes of them are held, and A runs again for the rest.
    """

    def __init__(
        self, worker: Worker, run: Run, shapes: Mapping[str, Shape], sizes: Mapping[str, int], budget: int
    ) -> None:
        self.run, self._worker, self._budget = run, worker, budget
        self.shapes, self._sizes = shapes, sizes  # of the tensors that can be had, in graph order
        self.failed: Mapping[str, str] = {}  # the tensors whose own nodes fail, with the error
        self.disturbance: Gap | None = None  # how exposing the tensors changed an output
        self._order = list(shapes)
        self._place = {name: place for place, name in enumerate(self._order)}
        self._lost: set[str] = set()
        self._held: set[str] = set()
        self._held_in = worker.lives

    @abstractmethod
    def dtype(self, name: str) -> np.dtype:
        """The element type of a tensor that has been held."""

    @abstractmethod
    def _store(self, names: set[str]) -> Collection[str]:
        """Run A, put as many of these tensors as it makes in the tensor store, and say which."""

    def size(self, name: str) -> int:
        """A tensor's bytes."""
        return self._sizes.get(name, 0)

    def hold(self, names: Collection[str]) -> dict[str, Held]:
        """Have these tensors in the worker, as far as A can compute them. Others may be dropped."""
        wanted = set(names) - self._lost
        if wanted and (self._held_in != self._worker.lives or not wanted <= self._held):
            self._held = set(self._store(self._with_next(wanted)))
            self._held_in = self._worker.lives
            self._lost |= wanted - self._held
        return {name: Held(GROUP, name) for name in wanted & self._held}

    def outputs(self, names: Collection[str]) -> dict[str, Any]:
        """These outputs as they are when tensors are exposed, which may be a little off the judged run's."""
        held = self.hold(names)
        exposed = dict(zip(held, self._worker.call(tensor_store.fetch, list(held.values())), strict=True))
        return {name: self.run.outputs[name] for name in names if name in self.run.outputs} | exposed

    def forget(self) -> None:
        """Take note that something else has used the tensor store."""
        self._held = set()

    def _with_next(self, wanted: set[str]) -> set[str]:
        """Fill the budget with the tensors that follow, since blame works through the graph in order."""
        if sum(self._sizes.values()) <= self._budget:
            return wanted | self._sizes.keys()
        chosen, room = set(wanted), self._budget - sum(map(self.size, wanted))
        for name in self._order[max(self._place.get(name, 0) for name in wanted) + 1 :]:
            if (room := room - self.size(name)) < 0:
                break
            chosen.add(name)
        return chosen


class CapturedReference(Reference):
    """The `Reference` for an ONNX model: the tensors that depend on its inputs, and those `wanted`."""

    def __init__(self, worker: Worker, run: Run, wanted: Iterable[str], budget: int) -> None:
        names = capture.in_graph_order(
            run.model, dict.fromkeys([*capture.computed_from_inputs(run.model), *wanted])
        )
        # This run has a capture of its own, since it is no fault of A's when Shape lacks a kernel for a type.
        shapes = Capture(worker, run, "shapes").shapes(names)
        sizes = {name: capture.byte_size(run.model, name, shape) for name, shape in shapes.items()}
        super().__init__(worker, run, shapes, sizes, budget)
        self._capture = Capture(worker, run, GROUP)
        self.failed = self._capture.failed

    def dtype(self, name: str) -> np.dtype:
        return self._capture.found[name].dtype

    def _store(self, names: set[str]) -> Collection[str]:
        held = self._capture.together(capture.in_graph_order(self.run.model, sorted(names)))
        self.disturbance = self.disturbance or disturbance(self._worker, self.run, self._capture, held)
        return held


def disturbance(worker: Worker, run: Run, exposed: Capture, held: Collection[str]) -> Gap | None:
    """How an output that was captured along with inner tensors differs from that of the plain run."""
    for name in run.outputs.keys() & held:
        gap = worker.call(statistics.gap_from, run.outputs[name], exposed.at(name))
        if not gap.rounding:
            return gap
    return None


def computed_names(model: Model) -> set[str]:
    return {name for name, node in model.main.producers.items() if node.op != "Constant"}

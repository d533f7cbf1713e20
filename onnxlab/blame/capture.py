"""Capture a model's inner tensors in the worker, and find the node at which it fails."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from onnxlab.blame import statistics
from onnxlab.errors import RunError
from onnxlab.graph.editing import cutting
from onnxlab.runners import Run
from onnxlab.runners.ort.session import OrtRunner
from onnxlab.runners.process import shelves
from onnxlab.runners.process.shelves import Held
from onnxlab.runners.process.worker import Timeout, Worker

_MOST_FAILURES = 8  # each one costs a binary search


class Probe:
    """One model on one sample. The tensors that it captures lie on its `shelf` until the next capture."""

    def __init__(self, worker: Worker, run: Run, shelf: str) -> None:
        self.worker, self.run, self.shelf = worker, run, shelf
        self.failed: dict[str, str] = {}  # tensors whose own nodes fail, with the error
        self.lost: set[str] = set()  # those, and all that depend on them
        self.dtypes: dict[str, str] = {}
        self._held: list[str] = []
        self._held_in = worker.lives
        self._source: Probe | None = None
        self._fed: Mapping[str, tuple[str, int]] = {}

    def feed_from(self, source: "Probe", fed: Mapping[str, tuple[str, int]]) -> "Probe":
        """Cut the model at the keys of `fed`, each fed from `source`: (name there, element type here)."""
        self._source, self._fed = source, fed
        return self

    def capture(self, names: Sequence[str], shapes_only: bool = False) -> list[str]:
        """Shelve as many of these tensors as can be computed, and say which."""
        position = {node: index for index, node in enumerate(self.run.model.main.order)}
        producers = self.run.model.main.producers
        names = sorted(
            dict.fromkeys(names), key=lambda name: position[producers[name]] if name in producers else -1
        )
        while names := [name for name in names if name not in self.lost]:
            if (error := self._try(names, shapes_only)) is None:
                return names
            self._isolate(names, shapes_only, error)
        return []

    def restore(self) -> None:
        """Capture again what a crash has swept off the shelf."""
        if self._held_in != self.worker.lives:
            self.capture(self._held)

    def drop(self) -> None:
        self._held = []
        self.worker.call(shelves.drop, self.shelf)

    def at(self, name: str) -> Held:
        return Held(self.shelf, name)

    def _try(self, names: Sequence[str], shapes_only: bool) -> str | None:
        proto = cutting.cut(self.run.model, names, {name: dtype for name, (_, dtype) in self._fed.items()})
        taken = {}
        if self._source:
            self._source.restore()
            needed = {value.name for value in proto.graph.input}
            fed = {
                name: (self._source.at(there), dtype)
                for name, (there, dtype) in self._fed.items()
                if name in needed
            }
            self.worker.call(statistics.fit, "fed", fed)
            taken = {name: Held("fed", name) for name in fed}
        proto = cutting.with_shapes_only(proto) if shapes_only else proto
        try:
            with OrtRunner(self.worker, proto, self.run.runtime, lean=True) as session:
                dtypes = {
                    n: i.dtype.name
                    for n, i in session.capture(self.shelf, names, self.run.feed, taken).items()
                }
        except Timeout:
            raise
        except RunError as error:
            return str(error).rstrip(".")
        self.dtypes |= {} if shapes_only else dtypes
        self._held, self._held_in = list(names), self.worker.lives
        return None

    def _isolate(self, names: list[str], shapes_only: bool, error: str) -> None:
        """A crash names no node, so search for the first tensor that cannot be had."""
        if len(self.failed) >= _MOST_FAILURES:
            self.lost.update(names)
            return
        errors = {len(names) - 1: error}

        def fails(last: int) -> bool:
            if message := self._try(names[: last + 1], shapes_only):
                errors[last] = message
            return last in errors

        first = bisect_left(range(len(names) - 1), True, key=fails)
        self.failed[names[first]] = errors[first]
        self._lose(names[first])

    def _lose(self, name: str) -> None:
        main = self.run.model.main
        pending = list(main.producers[name].outputs) if name in main.producers else [name]
        while pending:
            if (name := pending.pop()) and name not in self.lost:
                self.lost.add(name)
                if name not in self._fed:
                    pending += [output for node in main.consumers.get(name, ()) for output in node.outputs]

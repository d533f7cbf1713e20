"""An ONNX model as a runner: the caller's side of an engine's session in the worker."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from onnx import ModelProto, TypeProto

from onnxlab.errors import RunError
from onnxlab.graph import Model, as_model
from onnxlab.graph.storage import scratch, weights
from onnxlab.runners import engines, serializing
from onnxlab.runners.engines.engine import Description
from onnxlab.runners.pool import borrow
from onnxlab.runners.process import sessions, state
from onnxlab.runners.process.tensor_store import Held
from onnxlab.runners.process.worker import Worker
from onnxlab.runners.runner import Signature, Timeout
from onnxlab.runners.settings import Runtime

_Result = TypeVar("_Result")
_numbers = itertools.count()


class ModelRunner:
    """A `Runner` for a model on the runtime's engine. It loads on first use, and again if the worker died.

    A `lean` session is for a single run: it loads quickly and takes the least memory. One that is not
    `reusable` is never served from a view's warm sessions, which suits a model that draws random numbers.
    """

    def __init__(
        self,
        worker: Worker,
        model: Model | ModelProto,
        runtime: Runtime,
        lean: bool = False,
        reusable: bool = False,
    ) -> None:
        self._worker, self._engine = worker, engines.of(runtime)
        if isinstance(model, Model):
            self._prepared, graph = serializing.prepared(model), model.proto.graph
        else:
            self._prepared, graph = serializing.prepare(model), model.graph
        self._check_files()
        self.signature = Signature(
            {value.name: value.type for value in graph.input}, [value.name for value in graph.output]
        )
        # A function may have been defined anew under its old name, and another environment upgraded.
        is_lasting = isinstance(runtime.engine, str) and not runtime.python
        self._kept = reusable and is_lasting and 0 < self._prepared.size <= worker.keep_bytes
        self._key: Hashable = (self._prepared.fingerprint, repr(runtime)) if self._kept else next(_numbers)
        self._lean = lean and not self._kept  # A session that is kept will run again.
        self._loaded_in: int | None = None

    def __enter__(self) -> "ModelRunner":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None or issubclass(error_type, RunError):
            self.close()

    def load(self, label: str = "the model") -> None:
        """Load now, so that a model that cannot load is told from one that rejects its inputs."""
        if self._loaded_in == self._worker.lives:
            return
        if not (self._kept and self._worker.call(sessions.find, self._key)):
            # This also imports the engine, while the worker is sure to be alive.
            engine = self._worker.call(self._engine.describe).name
            size = self._prepared.size if self._kept else 0
            try:
                self._call(sessions.load, self._key, self._engine, self._prepared.source, self._lean, size)
            except Timeout:
                raise
            except RunError as error:
                raise type(error)(f"{engine} cannot load {label}: {str(error).rstrip('.')}.") from None
        self._loaded_in = self._worker.lives

    def close(self) -> None:
        if self._loaded_in == self._worker.lives and not self._kept:
            self._worker.call(sessions.close, self._key)
        self._loaded_in = None

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name. Entries of `feed` that the model does not take are ignored."""
        return self.run_each([feed])[0]

    def run_each(self, feeds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """As `run` for each feed, in one trip to the worker. The timeout is for all of them together."""
        self.load()
        results = self._call(sessions.run_each, self._key, [self._taken(feed) for feed in feeds])
        return [dict(zip(self.signature.outputs, each, strict=True)) for each in results]

    def capture(
        self, group: str, names: Sequence[str], feed: Mapping[str, Any], overrides: Mapping[str, Held]
    ) -> dict[str, sessions.TensorInfo]:
        """Run, and leave the outputs in the tensor store under `names`. `overrides` are inputs from there."""
        self.load()
        feed = {name: value for name, value in self._taken(feed).items() if name not in overrides}
        return self._call(sessions.capture, self._key, feed, self._taken(overrides), group, names)

    def step(
        self, feed: Mapping[str, Any], group: str, carry: state.Carry, wanted: Sequence[str], last: Any = None
    ) -> dict[str, Any]:
        """Run on the state in the tensor store's `group`, and leave the next there. See `state.step`."""
        self.load()
        arguments = self._taken(feed), self.signature.outputs, group, carry, wanted, last
        return dict(zip(wanted, self._call(state.step, self._key, *arguments), strict=True))

    def turn(self, feed: Mapping[str, Any]) -> tuple[Hashable, dict[str, Any]]:
        """What `sessions.seconds` needs to run this model in the worker."""
        self.load()
        return self._key, self._taken(feed)

    def output_types(self) -> Mapping[str, TypeProto]:
        """The types of the outputs that the engine infers, by name."""
        self.load()
        return self._call(sessions.output_types, self._key)

    def active_optimizers(self) -> dict[str, list[str]]:
        """The optimizers that change the model, in the order in which they run, each with its rules."""
        return self._call(self._engine.active_optimizers, self._prepared.source)

    def optimized(self, folder: Path) -> Model:
        """The graph that the engine would run. Its files go into `folder`, which must outlast its use."""
        target = folder / "optimized.onnx"
        self._call(self._engine.write_optimized, self._prepared.source, str(target))
        return as_model(target)

    def node_seconds(
        self, feed: Mapping[str, Any], runs: int, folder: Path
    ) -> tuple[Model, dict[str, float]]:
        """The graph as `optimized` gives it, and the median time of each of its nodes, by name."""
        target = str(folder / "optimized.onnx")
        times = self._call(self._engine.node_seconds, self._prepared.source, self._taken(feed), runs, target)
        return as_model(target), times

    def _taken(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in feed.items() if name in self.signature.inputs}

    def _call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return self._worker.call(function, *arguments)
        finally:  # A file that was overwritten meanwhile explains any result, and any crash.
            self._check_files()

    def _check_files(self) -> None:
        for place in self._prepared.files:
            weights.check_fresh(place)


def described(runtime: Runtime) -> Description:
    """An engine's version, device and precision. Raises `Unavailable` if it is not there."""
    with borrow(None) as worker:
        return worker.call(engines.of(runtime).describe)


def optimized(model: Model, runtime: Runtime, timeout: float | None = None) -> ModelProto:
    """The graph that the engine makes of a model, with its weights in it."""
    with scratch.folder() as folder, borrow(timeout) as worker:
        return ModelRunner(worker, model, runtime).optimized(folder).to_proto()

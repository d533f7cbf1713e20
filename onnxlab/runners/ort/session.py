"""ONNX Runtime as a runner: the caller's side of a session in the worker."""

import itertools
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from onnx import ModelProto, TypeProto

from onnxlab.errors import RunError
from onnxlab.graph import Model, as_model, walk
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.storage import scratch, weights
from onnxlab.runners.ort import engine, foreign_types, loading, messages
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.tensor_store import Held
from onnxlab.runners.process.worker import Worker
from onnxlab.runners.runner import Crash, Signature, Timeout
from onnxlab.runners.settings import Runtime

_numbers = itertools.count()


class OrtRunner:
    """A `Runner` for a model in the worker. It loads on first use, and again if the worker died in between.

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
        self._worker, self._runtime, self._lean = worker, runtime, lean
        self._prepared = _prepared(model) if isinstance(model, Model) else prepare(model)
        self._check_files()
        graph = (model.proto if isinstance(model, Model) else model).graph
        self.signature = Signature(
            {value.name: value.type for value in graph.input}, [value.name for value in graph.output]
        )
        self._kept = reusable and 0 < self._prepared.size <= worker.keep_bytes
        self._key: Hashable = (self._prepared.fingerprint, repr(runtime)) if self._kept else next(_numbers)
        self._loaded_in: int | None = None

    def __enter__(self) -> "OrtRunner":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None or issubclass(error_type, RunError):
            self.close()

    def load(self, label: str = "the model") -> None:
        """Load now, so that a model that cannot load is told from one that rejects its inputs."""
        if self._loaded_in == self._worker.lives:
            return
        if self._kept and self._worker.call(engine.find_session, self._key):
            self._loaded_in = self._worker.lives
            return
        version = self._worker.call(loading.version)
        size = self._prepared.size if self._kept else 0
        try:
            with self._explained():
                self._worker.call(
                    engine.open_session, self._key, self._prepared.source, self._runtime, self._lean, size
                )
        except Timeout:
            raise
        except RunError as error:
            text = f"ONNX Runtime {version} cannot load {label}: {error}.{messages.remedy(str(error))}"
            raise type(error)(text) from None
        self._loaded_in = self._worker.lives

    def close(self) -> None:
        if self._loaded_in == self._worker.lives and not self._kept:
            self._worker.call(engine.close_session, self._key)
        self._loaded_in = None

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name. Entries of `feed` that the model does not take are ignored."""
        return self.run_each([feed])[0]

    def run_each(self, feeds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """As `run` for each feed, in one trip to the worker. The timeout is for all of them together."""
        self.load()
        with self._explained():
            results = self._worker.call(engine.run_each, self._key, [self._taken(feed) for feed in feeds])
        return [dict(zip(self.signature.outputs, each, strict=True)) for each in results]

    def capture(
        self, shelf: str, names: Sequence[str], feed: Mapping[str, Any], overrides: Mapping[str, Held]
    ) -> dict[str, engine.TensorInfo]:
        """Run, and leave the outputs on a shelf under `names`. `overrides` are inputs on other shelves."""
        self.load()
        feed = {name: value for name, value in self._taken(feed).items() if name not in overrides}
        with self._explained():
            return self._worker.call(engine.capture, self._key, feed, self._taken(overrides), shelf, names)

    def turn(self, feed: Mapping[str, Any]) -> tuple[Hashable, dict[str, Any]]:
        """What `timing.seconds` needs to run this model in the worker."""
        self.load()
        return self._key, self._taken(feed)

    def output_types(self) -> list[TypeProto | None]:
        """Each output's type as the runtime infers it; None for what is no tensor."""
        self.load()
        return self._worker.call(engine.output_types, self._key)

    def _taken(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in feed.items() if name in self.signature.inputs}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (Timeout, Crash):
            raise
        except RunError as error:
            raise RunError(messages.readable(str(error))) from None
        finally:  # A file that was overwritten meanwhile explains any result, and any crash.
            self._check_files()

    def _check_files(self) -> None:
        for place in self._prepared.files:
            weights.check_fresh(place)


def optimized(model: Model, runtime: Runtime) -> ModelProto:
    """The graph that ONNX Runtime makes of a model."""
    with scratch.folder() as folder:
        target = Path(folder, "optimized.onnx")
        try:
            with borrow(None) as worker:
                worker.call(loading.write_optimized, prepare(model.proto).source, runtime, str(target))
        except RunError as error:
            raise RunError(messages.readable(str(error))) from None
        return as_model(target).to_proto()


def active_optimizers(model: Model, runtime: Runtime, timeout: float | None) -> list[str]:
    """The names of the optimizers that change a model under these settings."""
    with borrow(timeout) as worker:
        return worker.call(loading.active_optimizers, prepare(model.proto).source, runtime)


class Prepared(NamedTuple):
    """A model that is ready to be sent to the worker."""

    source: loading.SerializedModel
    files: list[weights.Place]  # one place in each file that the weights are read from
    size: int  # bytes, weights included

    @property
    def fingerprint(self) -> Hashable:
        stamps = tuple((place.location, place.stamp) for place in self.files)
        return xxhash.xxh3_128_intdigest(self.source.model), stamps


def prepare(proto: ModelProto) -> Prepared:
    """Point the model's weights at their files by paths from one folder, as ONNX Runtime wants them."""
    proto = deepcopy(proto)
    inputs = {value.name for value in proto.graph.input}
    for tensor in proto.graph.initializer:
        # The worker converts such a default to float32, so that NumPy arrays can override it.
        if tensor.name in inputs and tensor.data_type in foreign_types.ELEMENT_TYPES:
            weights.inline(tensor)
    stored = [
        (tensor, weights.place_of(tensor)) for tensor, _ in walk.tensors(proto) if weights.is_external(tensor)
    ]
    files = list({(place.location, place.stamp): place for _, place in stored}.values())
    for place in files:
        weights.check_fresh(place)
    reachable = [place.location for place in files if _is_reachable(place.location, files[0].location)]
    root = os.path.commonpath([os.path.dirname(location) for location in reachable]) if reachable else ""
    paths = {location: os.path.relpath(location, root) for location in reachable}
    for tensor, place in stored:
        if place.location not in paths:
            weights.inline(tensor)
            continue
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value=paths[place.location])
        tensor.external_data.add(key="offset", value=str(place.offset))
        tensor.external_data.add(key="length", value=str(place.length))
    model = proto.SerializeToString()
    return Prepared(
        loading.SerializedModel(model, root), files, len(model) + sum(place.length for _, place in stored)
    )


@once_per_model
def _prepared(model: Model) -> Prepared:
    return prepare(model.proto)


def _is_reachable(location: str, first: str) -> bool:
    """Whether the model can name this file. If not, the weights in it travel inside the model.

    No relative path leads to another drive, and protobuf takes no name that is not UTF-8.
    """
    is_text = not any("\ud800" <= character <= "\udfff" for character in location)
    return is_text and Path(location).drive == Path(first).drive

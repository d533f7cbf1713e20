"""The caller's side of an ONNX Runtime session in the worker."""

import itertools
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from onnx import ModelProto, TypeProto

from onnxlab.errors import RunError
from onnxlab.graph import Model, as_model, walk
from onnxlab.graph.storage import weights
from onnxlab.runners.process.worker import Timeout, Worker, borrow
from onnxlab.runners.settings import Runtime

_keys = itertools.count()


class Session:
    """A model in the worker. It is loaded on first use, and again if the worker died in between.

    A `lean` session trades some speed for the smallest memory footprint.
    """

    def __init__(self, worker: Worker, proto: ModelProto, runtime: Runtime, lean: bool = False) -> None:
        self._worker, self._runtime, self._lean = worker, runtime, lean
        self._model, self._folder, self._places = _prepare(proto)
        self._inputs = {value.name for value in proto.graph.input}
        self._key = next(_keys)
        self._loaded_in: int | None = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None or issubclass(error_type, RunError):
            self.close()

    def load(self, label: str = "the model") -> None:
        if self._loaded_in == self._worker.lives:
            return
        try:
            self._call("open", self._key, self._model, self._folder, self._runtime, self._lean)
        except Timeout:
            raise
        except RunError as error:
            version = self._worker.call("version")
            raise RunError(
                f"ONNX Runtime {version} cannot load {label}: {error}.{_remedy(str(error))}"
            ) from None
        self._loaded_in = self._worker.lives

    def close(self) -> None:
        if self._loaded_in == self._worker.lives:
            self._worker.call("close", self._key)
        self._loaded_in = None

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """All outputs, in order. What the model does not take is left out of `feed`."""
        self.load()
        return self._call("run", self._key, self._own(feed))

    def output_types(self) -> list[TypeProto | None]:
        self.load()
        return self._call("output_types", self._key)

    def hold(
        self, shelf: str, names: Sequence[str], feed: Mapping[str, Any], taken: Mapping[str, tuple[str, str]]
    ) -> dict[str, str]:
        """Run, and keep the outputs in the worker under `names`; see `Engine.hold`."""
        self.load()
        feed = {name: value for name, value in self._own(feed).items() if name not in taken}
        return self._call("hold", self._key, feed, self._own(taken), shelf, names)

    def _own(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in feed.items() if name in self._inputs}

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return self._worker.call(method, *arguments)
        finally:  # a file that was overwritten meanwhile explains any result, and any crash
            for place in self._places:
                weights.check_fresh(place)


def optimized(model: Model, runtime: Runtime) -> ModelProto:
    """The graph that ONNX Runtime makes of a model."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "optimized.onnx")
        with borrow(None) as worker:
            worker.call("optimize", *_prepare(model.proto)[:2], runtime, str(target))
        return as_model(target).to_proto()


def active_optimizers(model: Model, runtime: Runtime, timeout: float | None) -> list[str]:
    """The names of the optimisers that change a model under these settings."""
    with borrow(timeout) as worker:
        return worker.call("optimizers", *_prepare(model.proto)[:2], runtime)


def _prepare(proto: ModelProto) -> tuple[bytes, str, list[weights.Place]]:
    """The model with its weights' paths relative to one folder, that folder, and one place in each file."""
    proto = deepcopy(proto)
    stored = [
        (tensor, weights.place_of(tensor)) for tensor, _ in walk.tensors(proto) if weights.is_external(tensor)
    ]
    files = {(place.location, place.stamp): place for _, place in stored}
    for place in files.values():
        weights.check_fresh(place)
    folders = [os.path.dirname(location) for location, _ in files]
    folders = [folder for folder in folders if Path(folder).drive == Path(folders[0]).drive]
    root = os.path.commonpath(folders) if folders else ""
    for tensor, place in stored:
        if os.path.dirname(place.location) not in folders:  # no relative path leads to another drive
            weights.inline(tensor)
            continue
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value=os.path.relpath(place.location, root))
        tensor.external_data.add(key="offset", value=str(place.offset))
        tensor.external_data.add(key="length", value=str(place.length))
    return proto.SerializeToString(), root, list(files.values())


def _remedy(message: str) -> str:
    if re.search(r"official support for domain|IR version|under development", message):
        return " Export it with an older opset and IR version, or upgrade onnxruntime."
    if re.search(r"No Op registered|not a registered function|Could not find an implementation", message):
        return " Upgrade onnxruntime, or pass the operator's library in Runtime(custom_op_libraries=...)."
    if "construct locale" in message:
        return " Install that locale, or set the `locale` attribute of StringNormalizer to one that you have."
    return ""

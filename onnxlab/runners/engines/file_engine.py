"""What the engines share that take a model as a file, and know less of shapes than ONNX Runtime does."""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, shape_inference

from onnxlab.errors import RunError
from onnxlab.graph import walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.storage import scratch, weights
from onnxlab.runners import foreign_types
from onnxlab.runners.engines.engine import Engine, Session
from onnxlab.runners.engines.ort import messages
from onnxlab.runners.runner import Unavailable
from onnxlab.runners.serializing import SerializedModel
from onnxlab.runners.settings import FIXED_SIZES

Loaded = Callable[[dict[str, Any]], Any]  # from a feed to the outputs, as a list or by name

_LARGEST_FILE = 2_000_000_000  # bytes; protobuf holds little more


class FileEngine(Engine):
    """An engine that is handed the path of a whole model."""

    @abstractmethod
    def open(self, path: str) -> Loaded:
        """Load the model in this file, which stays there until `release`."""

    def release(self, path: str) -> None:
        """Give back what dropping the result of `open` does not."""

    def load(self, model: SerializedModel, lean: bool) -> Session:
        return _FileSession(self, model, lean or self.runtime.config.get(FIXED_SIZES) == "1")


class _FileSession(Session):
    """A model that was cut open has inputs of unknown rank, which few engines take.

    Such a model is loaded when its feed shows their shapes, and again when those change. So is a `lean` one,
    since tract cannot hand out a tensor that holds a size which was left open.
    """

    def __init__(self, engine: FileEngine, model: SerializedModel, fixes_sizes: bool) -> None:
        self._engine, self._folder = engine, model.folder
        self._proto = ModelProto.FromString(model.model)
        graph = self._proto.graph
        self._inputs = [value.name for value in graph.input]
        self._defaults = {tensor.name for tensor in graph.initializer}
        self._shaped_by_feed = {
            value.name
            for value in graph.input
            if value.type.HasField("tensor_type")
            and (fixes_sizes or not value.type.tensor_type.HasField("shape"))
        }
        self._files: list[scratch.File] = []
        self._loaded: Loaded | None = None
        self._shapes: dict[str, tuple[int, ...]] = {}
        if not self._shaped_by_feed:
            self._load({})

    def run(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        # An input with a default is a mere weight to most engines, so feeding it takes another model too.
        shapes = {
            name: np.shape(feed[name]) for name in feed.keys() & (self._shaped_by_feed | self._defaults)
        }
        loaded = self._loaded if self._loaded and shapes == self._shapes else self._load(shapes)
        self._loaded = None  # After a run that fails, OpenVINO may fail on any input, so it is loaded anew.
        with _translated():
            made = loaded(
                {name: foreign_types.to_runtime(feed[name]) for name in self._inputs if name in feed}
            )
            self._loaded = loaded
            return [
                result.astype(dtype) if foreign_types.is_foreign(dtype) else result
                for result, dtype in zip(self._in_order(made), self._dtypes, strict=True)
            ]

    def close(self) -> None:
        self._loaded = None
        if self._files:
            self._engine.release(self._files[0].path)
        self._files = []

    def _load(self, shapes: dict[str, tuple[int, ...]]) -> Loaded:
        self.close()
        proto = _with_shapes(self._proto, shapes)
        self._dtypes = [_dtype(value) for value in proto.graph.output]
        if any(map(foreign_types.is_foreign, [*map(_dtype, proto.graph.input), *self._dtypes])):
            proto = ModelProto.FromString(foreign_types.with_casts(proto.SerializeToString(), self._dtypes))
            proto = _with_shapes(proto, {})
        self._outputs = [value.name for value in proto.graph.output]
        self._files = _written(proto, self._folder)
        try:
            with _translated():
                self._loaded, self._shapes = self._engine.open(self._files[0].path), shapes
        except RunError:
            self.close()
            self._require_that_anything_loads()
            raise
        return self._loaded

    def _require_that_anything_loads(self) -> None:
        """A wrong setting or too new an opset is the fault of no node, and so no finding."""
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
        opsets = [each for each in self._proto.opset_import if each.domain in ("", "ai.onnx")]
        simplest = helper.make_model(
            helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "graph", [x], [y]),
            ir_version=self._proto.ir_version,
            opset_imports=opsets or [helper.make_opsetid("", 13)],
        )
        (file,) = _written(simplest, "")
        try:
            with _translated():
                self._engine.open(file.path)
        except Unavailable:
            raise
        except RunError as error:
            raise Unavailable(
                f"{error}. It cannot load even a Relu of this opset, so check its settings and version"
            ) from None
        self._engine.release(file.path)

    def _in_order(self, results: Any) -> list[Any]:
        if isinstance(results, Mapping):
            if missing := [name for name in self._outputs if name not in results]:
                raise RunError(f"it returned no output {missing[0]!r}")
            return [results[name] for name in self._outputs]
        results = list(results) if isinstance(results, list | tuple) else [results]
        if len(results) != len(self._outputs):
            raise RunError(f"it returned {len(results)} outputs, and the model has {len(self._outputs)}")
        return results


def _dtype(value: onnx.ValueInfoProto) -> np.dtype | None:
    element_type = value.type.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(element_type) if element_type else None


def _with_shapes(source: ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> ModelProto:
    """A copy in which these inputs have these shapes and no default, and the outputs have types."""
    proto = ModelProto()
    proto.CopyFrom(source)
    graph = proto.graph
    for value in graph.input:
        if value.name in shapes:
            value.type.CopyFrom(
                helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name])
            )
    if any(tensor.name in shapes for tensor in graph.initializer):
        proto_steps.assign(graph.initializer, (each for each in graph.initializer if each.name not in shapes))
    # tract forgets the type of an input that is an output too, as a tapped one is.
    for value in (value for value in graph.output if value.name in shapes):
        graph.node.append(helper.make_node("Identity", [value.name], [f"{value.name}/tapped"]))
        value.name = graph.node[-1].output[0]
    if not all(value.HasField("type") for value in graph.output):
        with suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = shape_inference.infer_shapes(proto).graph
            known = {value.name: value.type for value in (*inferred.output, *inferred.value_info)}
            for value in graph.output:
                # A shape is left to the engine, which may be at fault in just that.
                if not value.HasField("type") and (element_type := known[value.name].tensor_type.elem_type):
                    value.type.tensor_type.elem_type = element_type
    return proto


def _written(proto: ModelProto, folder: str) -> list[scratch.File]:
    """The model in a file with its weights. Only if they are too large for that do they get a second."""
    stored = [tensor for tensor, _ in walk.tensors(proto) if weights.is_external(tensor)]
    is_large = sum(int(weights.entries(tensor)["length"]) for tensor in stored) > _LARGEST_FILE
    files = [scratch.File(".onnx"), *[scratch.File(".data")] * is_large]
    for tensor in stored:
        place = weights.entries(tensor)
        with open(os.path.join(folder, place["location"]), "rb") as source:
            source.seek(int(place["offset"]))
            tensor.raw_data = source.read(int(place["length"]))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    with scratch.writing():
        onnx.save(
            proto, files[0].path, save_as_external_data=is_large, location=os.path.basename(files[-1].path)
        )
    return files


@contextmanager
def _translated() -> Iterator[None]:
    """Turn what an engine raises into a `RunError`."""
    try:
        yield
    except (MemoryError, RunError):
        raise
    except Exception as error:
        raise (Unavailable if isinstance(error, ImportError) else RunError)(cause_of(error)) from None


def cause_of(error: Exception) -> str:
    """An engine's error on one line, without its source positions, its stack and temporary paths."""
    text = str(error).partition("Stack backtrace:")[0]
    text = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:|\S*onnxlab-scratch-\S+", "", text)
    return messages.readable(text) or type(error).__name__

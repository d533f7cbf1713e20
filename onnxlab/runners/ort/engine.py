"""What the worker process can do: open and run ONNX Runtime sessions, and hold and measure their tensors."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
import psutil
from onnx import TypeProto, helper

from onnxlab import metrics
from onnxlab.metrics import elements
from onnxlab.runners.ort import foreign_types
from onnxlab.runners.settings import Runtime

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_INFO, _FATAL = 1, 4  # log severities

Held = tuple[str, str]  # a shelf, and a tensor's name on it


class Engine:
    def __init__(self) -> None:
        ort.set_default_logger_severity(_FATAL)
        self.reset()

    def reset(self) -> None:
        self._sessions: dict[int, _Session] = {}
        self._shelves: dict[str, dict[str, Any]] = {}

    def version(self) -> str:
        return ort.__version__

    def open(self, key: int, model: bytes, folder: str, runtime: Runtime, lean: bool) -> None:
        self._sessions[key] = _Session(model, folder, runtime, lean)

    def close(self, key: int) -> None:
        self._sessions.pop(key, None)

    def output_types(self, key: int) -> list[TypeProto | None]:
        """Each output's type as the runtime infers it; None for what is no tensor."""
        return self._sessions[key].output_types()

    def run(self, key: int, feed: Mapping[str, Any]) -> list[Any]:
        return _sendable(self._sessions[key].run(feed))

    def hold(
        self, key: int, feed: Mapping[str, Any], taken: Mapping[str, Held], shelf: str, names: Sequence[str]
    ) -> dict[str, str]:
        """Run with some inputs `taken` from the shelves, and shelve the outputs. Returns their dtypes."""
        self.drop(shelf)
        session = self._sessions[key]
        feed = {**feed, **{name: session.fit(name, self._get(held)) for name, held in taken.items()}}
        self._shelves[shelf] = dict(zip(names, session.run(feed), strict=True))
        return {name: v.dtype.name for name, v in self._shelves[shelf].items() if isinstance(v, np.ndarray)}

    def shelve(self, shelf: str, contents: dict[str, Any]) -> None:
        self._shelves[shelf] = contents

    def drop(self, shelf: str) -> None:
        self._shelves.pop(shelf, None)

    def fetch(self, wanted: Sequence[Held]) -> list[Any]:
        return _sendable([self._get(held) for held in wanted])

    def measure(self, pairs: Sequence[tuple[Held, Held, float]]) -> list[metrics.Gap]:
        return [metrics.measure(self._get(a), self._get(b), eps) for a, b, eps in pairs]

    def steps(self, a: Held, b: Held, scale: np.ndarray, axis: int | None, block: int) -> float:
        """The largest error in units of a quantisation scale: one in all, along `axis`, or per block."""
        error = np.abs(self._get(a).astype(np.float64) - self._get(b).astype(np.float64))
        if axis is not None and block:
            scale = scale.take(np.arange(error.shape[axis]) // block, axis)
        elif axis is not None:
            error, scale = np.moveaxis(error, axis, -1), scale.reshape(-1)
        return float((error / np.abs(scale)).max(initial=0))

    def peaks(self, wanted: Sequence[Held]) -> list[tuple[float, bool]]:
        """Each float tensor's largest finite magnitude, and whether all of it is finite."""
        magnitudes = (np.abs(self._get(held).astype(np.float64)) for held in wanted)
        return [(m.max(initial=0, where=np.isfinite(m)), bool(np.isfinite(m).all())) for m in magnitudes]

    def optimize(self, model: bytes, folder: str, runtime: Runtime, target: str) -> None:
        """Write the graph that the runtime would run to `target`."""
        options = _options(folder, runtime)
        options.optimized_model_filepath = target
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        _load(model, options, runtime)

    def optimizers(self, model: bytes, folder: str, runtime: Runtime) -> list[str]:
        """The optimisers that change this model. No call lists them, so they are read from the log."""
        options = _options(folder, runtime)
        options.log_severity_level = _INFO
        with _captured_log() as log:
            try:
                _load(model, options, runtime)
            except Exception as error:  # an optimiser that breaks the model is just what the caller seeks
                log.append(str(error))
        return list(dict.fromkeys(re.findall(r"GraphTransformer (\S+) modified: 1", "\n".join(log))))

    def _get(self, held: Held) -> Any:
        return self._shelves[held[0]][held[1]]


class _Session:
    def __init__(self, model: bytes, folder: str, runtime: Runtime, lean: bool) -> None:
        options = _options(folder, runtime)
        if lean:  # give memory back at once, and run each Shape as soon as it can, which frees its input
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        self._session = _load(model, options, runtime)
        self._inputs = {arg.name: foreign_types.dtype(arg.type) for arg in self._session.get_inputs()}
        self._outputs = [foreign_types.dtype(arg.type) for arg in self._session.get_outputs()]
        if any(map(foreign_types.is_foreign, [*self._inputs.values(), *self._outputs])):
            del self._session
            self._session = _load(foreign_types.with_casts(model, self._outputs), options, runtime)

    def output_types(self) -> list[TypeProto | None]:
        return [
            None
            if dtype is None
            else helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), arg.shape)
            for dtype, arg in zip(self._outputs, self._session.get_outputs(), strict=True)
        ]

    def fit(self, name: str, value: np.ndarray) -> np.ndarray:
        """Another model's value in this input's type. It saturates, so that no infinity is made up."""
        dtype = np.dtype(self._inputs[name])
        if 0 < elements.float_bits(dtype) < elements.float_bits(value.dtype):
            largest = float(ml_dtypes.finfo(dtype).max)
            value = np.where(np.isinf(value), value, value.clip(-largest, largest))
        return value.astype(dtype, copy=False)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        feed = {name: foreign_types.to_runtime(value) for name, value in feed.items()}
        # For an output that is also an input, older runtimes return a view that dangles after the call.
        made = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
        results = [feed.get(arg.name, result) for arg, result in made]
        return [
            result.astype(dtype) if foreign_types.is_foreign(dtype) else result
            for result, dtype in zip(results, self._outputs, strict=True)
        ]


def _options(folder: str, runtime: Runtime) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = _LEVELS[runtime.optimization]
    options.log_severity_level = _FATAL
    # Several sessions take turns, and the idle ones' spinning threads would slow the busy one.
    config = {"session.intra_op.allow_spinning": "0", **runtime.config}
    if folder:
        config["session.model_external_initializers_file_folder_path"] = folder
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    for library in runtime.custom_op_libraries:
        options.register_custom_ops_library(library)
    return options


def _load(model: bytes, options: ort.SessionOptions, runtime: Runtime) -> ort.InferenceSession:
    _require(runtime, ort.get_available_providers(), "is not available")
    session = ort.InferenceSession(
        model,
        options,
        providers=list(runtime.providers),
        disabled_optimizers=set(runtime.disabled_optimizers),
        enable_fallback=False,
    )
    _require(runtime, session.get_providers(), "could not start")
    return session


def _require(runtime: Runtime, present: Sequence[str], fault: str) -> None:
    """ONNX Runtime falls back to the CPU with a mere warning, and the CPU would be compared with itself."""
    for provider in runtime.providers:
        if (name := provider if isinstance(provider, str) else provider[0]) not in present:
            raise ValueError(f"the provider {name} {fault}; install its build, or use {', '.join(present)}")


def _sendable(results: list[Any]) -> list[Any]:
    size = sum(getattr(leaf, "nbytes", 0) for r in results for leaf in (r if isinstance(r, list) else [r]))
    if size > psutil.virtual_memory().available // 4:
        raise MemoryError(f"its results take {size / 2**30:.1f} GiB, which is too much for the free memory")
    return results


@contextmanager
def _captured_log() -> Iterator[list[str]]:
    lines: list[str] = []
    original = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            os.close(original)
        file.seek(0)
        lines.append(file.read().replace(b"\0", b"").decode(errors="replace"))  # Windows logs wide text


def explain(error: Exception) -> str:
    """An error without ONNX Runtime's status codes and C++ source positions."""
    text = " ".join(str(error).split()) or type(error).__name__
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    signature = r"[\w:<>,*& ]*?::[^\s(]+\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])?"
    text = re.sub(rf"\S*[/\\]\w+\.(?:cc|h|cpp):\d+ {signature} |(?<!\S)\w+\.(?:cc|h|cpp):\d+ \w+ ", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:",
        lambda found: f"{found[1]} node" + (f" {found[2]!r}:" if found[2] else ":"),
        text,
    )
    return text[:700].rstrip(". ")

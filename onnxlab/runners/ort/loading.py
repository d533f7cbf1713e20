"""Load a model into ONNX Runtime with the user's settings. These functions run in the worker.

onnxruntime is imported inside them, because the caller's process imports this module to name them.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from onnxlab.runners.settings import CUDA_PROVIDERS, Runtime

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_INFO, _FATAL = 1, 4  # log severities


class SerializedModel(NamedTuple):
    """A model as the worker gets it: its protobuf, and the folder that its weights' paths start from."""

    model: bytes
    folder: str


@cache
def onnxruntime() -> ModuleType:
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL)
    return onnxruntime


def version() -> str:
    return onnxruntime().__version__


def options(source: SerializedModel, runtime: Runtime) -> Any:
    """The `SessionOptions` for these settings."""
    ort = onnxruntime()
    chosen = ort.SessionOptions()
    chosen.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[runtime.optimization])
    chosen.log_severity_level = _FATAL
    chosen.intra_op_num_threads = int(runtime.threads or 0)
    # Several sessions take turns, and threads that went on spinning after a run would slow the next one.
    config = {"session.force_spinning_stop": "1", **runtime.config}
    if source.folder:
        config["session.model_external_initializers_file_folder_path"] = source.folder
    for key, value in config.items():
        chosen.add_session_config_entry(key, value)
    for library in runtime.custom_op_libraries:
        chosen.register_custom_ops_library(library)
    return chosen


def load(model: bytes, chosen: Any, runtime: Runtime) -> Any:
    """An `InferenceSession` on exactly the providers that were asked for."""
    ort = onnxruntime()
    _require(runtime, ort.get_available_providers(), "is not available")
    if not CUDA_PROVIDERS.isdisjoint(runtime.provider_options):
        _preload_cuda()
    session = ort.InferenceSession(
        model,
        chosen,
        providers=list(runtime.provider_options.items()),
        disabled_optimizers=set(runtime.disabled_optimizers),
        enable_fallback=False,
    )
    _require(runtime, session.get_providers(), "could not start")
    return session


def write_optimized(source: SerializedModel, runtime: Runtime, target: str) -> None:
    """Write the graph that the runtime would run to `target`."""
    load(source.model, saving_optimized(options(source, runtime), target), runtime)


def saving_optimized(chosen: Any, target: str) -> Any:
    """Set these options to write the optimized graph to `target`, with its weights beside it."""
    chosen.optimized_model_filepath = target
    chosen.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    return chosen


def active_optimizers(source: SerializedModel, runtime: Runtime) -> list[str]:
    """The optimizers that change this model. No call lists them, so they are read from the log."""
    chosen = options(source, runtime)
    chosen.log_severity_level = _INFO
    with _captured_log() as log:
        try:
            load(source.model, chosen, runtime)
        except Exception as error:  # An optimizer that breaks the model is just what the caller seeks.
            log.append(str(error))
    return list(dict.fromkeys(re.findall(r"GraphTransformer (\S+) modified: 1", "\n".join(log))))


@cache
def _preload_cuda() -> None:
    """The CUDA libraries that pip installs lie where the system's loader does not look."""
    onnxruntime().preload_dlls()


def _require(runtime: Runtime, present: Sequence[str], fault: str) -> None:
    """ONNX Runtime falls back to the CPU with a mere warning, and the CPU would be compared with itself."""
    for name in runtime.provider_options:
        if name not in present:
            raise ValueError(f"the provider {name} {fault}; install its build, or use {', '.join(present)}")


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
        lines.append(file.read().replace(b"\0", b"").decode(errors="replace"))  # Windows logs wide text.

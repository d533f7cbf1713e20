"""Load a model into ONNX Runtime with the user's settings. These functions run in the worker.

onnxruntime is imported inside them, because the caller's process imports this module to name them.
"""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from onnxlab.errors import RunError
from onnxlab.runners.engines.ort import messages
from onnxlab.runners.serializing import SerializedModel
from onnxlab.runners.settings import CUDA_PROVIDERS, Runtime

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_INFO, _FATAL = 1, 4  # log severities


@cache
def onnxruntime() -> ModuleType:
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL)
    return onnxruntime


def options(source: SerializedModel, runtime: Runtime, save_to: str = "") -> Any:
    """The `SessionOptions` for these settings. The optimized graph may be saved, beside its weights."""
    ort = onnxruntime()
    chosen = ort.SessionOptions()
    chosen.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[runtime.optimization])
    chosen.log_severity_level = _FATAL
    chosen.intra_op_num_threads = int(runtime.threads or 0)
    # Several sessions take turns, and threads that went on spinning after a run would slow the next one.
    config = {"session.force_spinning_stop": "1", **runtime.config}
    if source.folder:
        config["session.model_external_initializers_file_folder_path"] = source.folder
    if save_to:
        chosen.optimized_model_filepath = save_to
        config["session.optimized_model_external_initializers_file_name"] = "weights"
    for key, value in config.items():
        chosen.add_session_config_entry(key, value)
    for library in runtime.custom_op_libraries:
        with messages.translated():
            chosen.register_custom_ops_library(library)
    return chosen


def load(model: bytes, chosen: Any, runtime: Runtime) -> Any:
    """An `InferenceSession` on exactly the providers that were asked for."""
    ort = onnxruntime()
    _require(runtime, ort.get_available_providers(), "is not available")
    if not CUDA_PROVIDERS.isdisjoint(runtime.provider_options):
        _preload_cuda()
    with messages.translated():
        session = ort.InferenceSession(
            model,
            chosen,
            providers=list(runtime.provider_options.items()),
            disabled_optimizers=set(runtime.disabled_optimizers),
            enable_fallback=False,
        )
    _require(runtime, session.get_providers(), "could not start")
    return session


def log_of_loading(source: SerializedModel, runtime: Runtime) -> str:
    """What the runtime logs while it loads a model, whether or not that succeeds."""
    chosen = options(source, runtime)
    chosen.log_severity_level = _INFO
    original = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            with suppress(RunError):  # An optimizer that breaks the model is just what the caller seeks.
                load(source.model, chosen, runtime)
        finally:
            os.dup2(original, 2)
            os.close(original)
        file.seek(0)
        return file.read().replace(b"\0", b"").decode(errors="replace")  # Windows logs wide text.


@cache
def _preload_cuda() -> None:
    """The CUDA libraries that pip installs lie where the system's loader does not look."""
    onnxruntime().preload_dlls()


def _require(runtime: Runtime, present: Sequence[str], fault: str) -> None:
    """ONNX Runtime falls back to the CPU with a mere warning, and the CPU would be compared with itself."""
    for name in runtime.provider_options:
        if name not in present:
            raise RunError(f"the provider {name} {fault}; install its build, or use {', '.join(present)}")

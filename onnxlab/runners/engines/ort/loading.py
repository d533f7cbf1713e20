"""Load a model into ONNX Runtime with the user's settings. These functions run in the worker."""

import os
import tempfile
from contextlib import suppress
from functools import cache
from typing import Any

from onnxlab.errors import RunError
from onnxlab.runners.engines.ort import messages
from onnxlab.runners.engines.standalone import on_onnxruntime
from onnxlab.runners.serializing import SerializedModel
from onnxlab.runners.settings import CUDA_PROVIDERS, Runtime

_INFO = 1  # a log severity


def options(source: SerializedModel, runtime: Runtime, save_to: str = "") -> Any:
    """The `SessionOptions` for these settings. The optimized graph may be saved, beside its weights."""
    # Several sessions take turns, and threads that went on spinning after a run would slow the next one.
    config = {"session.force_spinning_stop": "1", **runtime.config}
    if source.folder:
        config["session.model_external_initializers_file_folder_path"] = source.folder
    if save_to:
        config["session.optimized_model_external_initializers_file_name"] = "weights"
    with messages.translated():
        chosen = on_onnxruntime.session_options(runtime.settings | {"config": config})
    chosen.optimized_model_filepath = save_to
    return chosen


def load(model: bytes, chosen: Any, runtime: Runtime) -> Any:
    """An `InferenceSession` on exactly the providers that were asked for."""
    if CUDA_PROVIDERS.intersection(runtime.provider_options, on_onnxruntime.built_in_providers()):
        _preload_cuda()
    with messages.translated():
        return on_onnxruntime.open_session(model, chosen, runtime.settings)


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
    on_onnxruntime.onnxruntime().preload_dlls()

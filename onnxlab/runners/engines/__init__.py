"""The engines that run ONNX models. A new one is a file in `standalone/`, named in `settings.ENGINES`."""

from onnxlab.runners.engines.engine import Engine
from onnxlab.runners.engines.named import Elsewhere, Installed
from onnxlab.runners.engines.ort.engine import OnnxRuntime
from onnxlab.runners.engines.own import OwnEngine
from onnxlab.runners.settings import Runtime


def of(runtime: Runtime) -> Engine:
    """The engine that these settings ask for."""
    if runtime.is_built_in:
        return OnnxRuntime(runtime)
    if callable(runtime.engine):
        return OwnEngine.of(runtime)
    return Elsewhere(runtime) if runtime.python else Installed(runtime)

"""The engines that run ONNX models. A new one is a subclass of `Engine` in this folder, which `of` picks."""

from onnxlab.runners.engines.engine import Engine
from onnxlab.runners.engines.ort.engine import OnnxRuntime
from onnxlab.runners.settings import Runtime


def of(runtime: Runtime) -> Engine:
    """The engine that these settings ask for."""
    return OnnxRuntime(runtime)

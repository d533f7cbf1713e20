"""Things that run. ONNX Runtime itself is only ever imported by the worker process."""

from onnxlab.runners.run import Run
from onnxlab.runners.runner import Crash, Runner, Signature, Timeout
from onnxlab.runners.settings import Runtime

__all__ = ["Crash", "Run", "Runner", "Runtime", "Signature", "Timeout"]

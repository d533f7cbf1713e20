"""Things that run. An engine itself is only ever imported by the worker process."""

from onnxlab.runners.model_runner import ModelRunner
from onnxlab.runners.run import Run
from onnxlab.runners.runner import (
    Crash,
    OutOfMemory,
    Runner,
    Signature,
    Timeout,
    Unavailable,
    retry_after_crash,
)
from onnxlab.runners.settings import Runtime

__all__ = [
    "Crash",
    "ModelRunner",
    "OutOfMemory",
    "Run",
    "Runner",
    "Runtime",
    "Signature",
    "Timeout",
    "Unavailable",
    "retry_after_crash",
]

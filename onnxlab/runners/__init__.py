"""Inputs and execution. ONNX Runtime itself is only ever imported by the worker process."""

from onnxlab.runners.settings import Runtime

__all__ = ["Runtime"]

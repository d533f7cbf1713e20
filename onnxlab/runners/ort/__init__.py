"""ONNX Runtime as a runner. Only the worker process ever imports onnxruntime."""

"""ONNX Runtime as an engine. Only the worker process ever imports onnxruntime."""

"""The old name of `ModelRunner`, until the executor has moved on."""

from onnxlab.runners import ModelRunner

OrtRunner = ModelRunner

"""Run a model on onnx's reference evaluator."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np


def describe(settings: dict[str, Any]) -> tuple[str, str]:
    import onnx

    if settings["config"]:
        raise ValueError("it takes no config")
    return f"onnx's evaluator {onnx.__version__}", "CPU, the model's own precision"


def load(path: str, settings: dict[str, Any]) -> Any:
    import onnx
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(path))

    def run(feed: dict[str, Any]) -> list[Any]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = evaluator.run(None, feed)
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]

    return run

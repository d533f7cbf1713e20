"""Compute constants in the worker, where one that never ends or fills the memory costs only an error."""

import warnings
from typing import Any

import numpy as np
from onnx import ModelProto

from onnxlab.errors import ModelError, RunError
from onnxlab.graph import Model
from onnxlab.graph.editing.upgrade import upgrade
from onnxlab.graph.ops import schemas
from onnxlab.runners.model_runner import ModelRunner
from onnxlab.runners.pool import borrow
from onnxlab.runners.runner import Crash, Timeout
from onnxlab.runners.settings import Runtime


def evaluate(model: Model, feed: dict[str, Any], seconds: float, most_bytes: int) -> dict[str, Any]:
    """The model's outputs by name. It is the `Engine` of `graph.ops.computing`.

    ONNX Runtime is the judge of what an operator computes. It has no kernel for some types and opsets, and
    only then does onnx's reference implementation stand in.
    """
    with (
        borrow(seconds, most_bytes) as worker,
        ModelRunner(worker, model.proto, Runtime("none"), lean=True) as runner,
    ):
        try:
            runner.load()
        except (Timeout, Crash):
            raise
        except RunError:
            return worker.call(_by_reference, up_to_date(model).to_proto(), feed)
        return runner.run(feed)


def up_to_date(model: Model) -> Model:
    """The reference implementation lacks many operators' early versions, or gives them a later meaning."""
    if model.opsets.get("", schemas.DEFAULT_OPSET) >= schemas.DEFAULT_OPSET:
        return model
    try:
        return upgrade(model, schemas.DEFAULT_OPSET)
    except ModelError as error:
        raise RunError(f"ONNX Runtime cannot load it, and it cannot be upgraded. {error}") from error


def _by_reference(proto: ModelProto, feed: dict[str, Any]) -> dict[str, Any]:
    from onnx.reference import ReferenceEvaluator

    with warnings.catch_warnings(action="ignore"):
        results: Any = ReferenceEvaluator(proto).run(None, feed)
    arrays = (np.asarray(result) if isinstance(result, np.generic) else result for result in results)
    return dict(zip((value.name for value in proto.graph.output), arrays, strict=True))

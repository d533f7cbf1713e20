"""Helpers for testing graph passes."""

from onnxlab.testing.assertions import assert_consistent, assert_outputs_close, assert_same_graph
from onnxlab.testing.builder import ModelBuilder
from onnxlab.testing.checks import check_optimization, check_transform
from onnxlab.testing.strict import compare_strict

__all__ = [
    "ModelBuilder",
    "assert_consistent",
    "assert_outputs_close",
    "assert_same_graph",
    "check_optimization",
    "check_transform",
    "compare_strict",
]

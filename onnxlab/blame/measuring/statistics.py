"""Figures about tensors that lie in the worker. These functions run there."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.graph.ops.quantization import Quantization
from onnxlab.metrics import Gap, measure_output
from onnxlab.metrics.gap import measure_quickly
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held


class Question(NamedTuple):
    """Two tensors to compare. `eps` is the precision of a narrower float type that they went through."""

    pair: TensorPair
    a: Held
    b: Held
    eps: float = 0

    def values(self) -> tuple[Any, Any]:
        return self.pair.comparable(tensor_store.get(self.a), tensor_store.get(self.b))


class Conversion(NamedTuple):
    """One side's value of a pair, and the element type in which the other side reads it."""

    pair: TensorPair
    value: Held
    dtype: np.dtype


def gaps(questions: Sequence[Question]) -> list[Gap]:
    return [measure_quickly(*question.values(), question.eps) for question in questions]


def gap_from(reference: Any, held: Held) -> Gap:
    return measure_output(reference, tensor_store.get(held))


def store_for_b(group: str, wanted: Mapping[str, Conversion]) -> None:
    """Store A's values in the form that B reads."""
    tensor_store.put(
        group,
        {name: each.pair.for_b(tensor_store.get(each.value), each.dtype) for name, each in wanted.items()},
    )


def store_for_a(group: str, wanted: Mapping[str, Conversion]) -> None:
    """Store B's values in the form that A reads."""
    tensor_store.put(
        group,
        {name: each.pair.for_a(tensor_store.get(each.value), each.dtype) for name, each in wanted.items()},
    )


def store_rounded(group: str, wanted: Mapping[str, Conversion]) -> None:
    """Store A's values as they are after B's quantization and back."""
    rounded = {}
    for name, each in wanted.items():
        value = tensor_store.get(each.value)
        rounded[name] = each.pair.for_a(each.pair.for_b(value, each.dtype), value.dtype)
    tensor_store.put(group, rounded)


def largest_step(question: Question, quantization: Quantization) -> float:
    """The largest error, in steps of B's quantization."""
    a, b = question.values()
    scale, _ = quantization.parameters(b.shape)
    with np.errstate(all="ignore"):
        return float((np.abs(a.astype(np.float64) - b) / np.abs(scale)).max(initial=0))


def exceeds(held: Held, dtype: np.dtype) -> bool:
    """Whether a finite element is too large for a float type."""
    magnitudes = np.abs(tensor_store.get(held).astype(np.float64))
    return bool(magnitudes.max(initial=0, where=np.isfinite(magnitudes)) > float(ml_dtypes.finfo(dtype).max))


def first_nonfinite(wanted: Sequence[Held]) -> str:
    """The name of the first of these float tensors that holds a NaN or an infinity, or nothing."""
    return next((held.name for held in wanted if not np.isfinite(tensor_store.get(held)).all()), "")

"""Recognise one tensor in another, whatever its layout. These functions run in the worker."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxlab import metrics
from onnxlab.alignment.tensors.pairs import Layout, Shape, TensorPair, dequantized
from onnxlab.blame.measuring.statistics import Question
from onnxlab.graph.ops.quantization import Quantization
from onnxlab.metrics import Gap, elements
from onnxlab.metrics.gap import measure_quickly
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held

_BLOCKS = (8, 16, 4)  # the channels in a block of ONNX Runtime's NCHWc layout, which depend on the processor
_MOST_AXES = 5  # that are permuted; there are 120 orders of five
_PROBES = 256  # elements on which a layout is tried
_LEAST_DISTINCT = 6  # A tensor with fewer different values agrees with others by accident.
_LEAST_IRREGULAR = 3


class Summary(NamedTuple):
    """Figures that no permutation, reshape or padding with zeros changes."""

    norm: float
    total: float  # of the magnitudes


class Fit(NamedTuple):
    """A pair with the layout that suits it best, and how far apart its tensors then are."""

    pair: TensorPair
    gap: Gap


def summaries(wanted: Sequence[tuple[Held, Quantization | None]]) -> list[Summary | None]:
    """None for a tensor that proves nothing: one that is tiny, nearly constant, or not of real numbers."""
    return [_summary(dequantized(tensor_store.get(held), coding), coding is None) for held, coding in wanted]


def fits(questions: Sequence[Question]) -> list[Fit | None]:
    """For each pair, the layout under which it agrees best; None where the shapes allow none."""
    return [_fit(question) for question in questions]


def possible(shape_a: Shape, shape_b: Shape) -> Iterator[Layout | None]:
    """The ways in which B may arrange a tensor, the plainest first. None stands for A's own."""
    if shape_a == shape_b:
        yield None
    if not (shape_a and shape_b) or 0 in shape_a:
        return
    yield from _blocked(shape_a, shape_b)
    same_size = math.prod(shape_a) == math.prod(shape_b)
    for order in _orders(shape_b):
        permuted = tuple(shape_b[axis] for axis in order)
        if same_size:
            yield Layout(shape_b, shape_b, order, shape_a, shape_a)
        elif len(permuted) == len(shape_a) and all(b >= a for a, b in zip(shape_a, permuted, strict=True)):
            yield Layout(shape_b, shape_b, order, permuted, shape_a)
    # B may also have merged axes after it permuted them, as exporters do with batch and heads.
    for order in _orders(shape_a) if same_size else ():
        view = tuple(shape_a[axis] for axis in order)
        yield Layout(shape_b, view, tuple(np.argsort(order).tolist()), shape_a, shape_a)


def _blocked(shape_a: Shape, shape_b: Shape) -> Iterator[Layout]:
    """NCHWc declares the shape N×C×H×W, with C padded, and stores N×(C/c)×H×W×c."""
    if len(shape_b) < 3 or (shape_a[:1], shape_a[2:]) != (shape_b[:1], shape_b[2:]):
        return
    batch, channels, *space = shape_b
    for block in _BLOCKS:
        if channels % block == 0 and 0 <= channels - shape_a[1] < block:
            view = (batch, channels // block, math.prod(space), block)
            yield Layout(shape_b, view, (0, 1, 3, 2), shape_b, shape_a)


def _orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    if len(shape) > _MOST_AXES:
        return iter([tuple(range(len(shape)))])
    return itertools.permutations(range(len(shape)))


def _is_telling(probes: np.ndarray, is_exact: bool) -> bool:
    """A few values are enough if they use all their digits, as a squeeze layer's do after its Relu."""
    distinct = np.unique(probes.astype(np.float64))
    irregular = np.count_nonzero(np.frexp(distinct[np.isfinite(distinct)])[0] * 2**12 % 1) if is_exact else 0
    return len(distinct) >= _LEAST_DISTINCT or int(irregular) >= _LEAST_IRREGULAR


def _summary(value: np.ndarray, is_exact: bool) -> Summary | None:
    if not isinstance(value, np.ndarray) or elements.kind(value.dtype) != "float" or value.dtype.kind == "c":
        return None
    flat = value.reshape(-1)
    if not _is_telling(flat[_probes(flat.size)], is_exact):
        return None
    norm = total = 0.0
    for start in range(0, flat.size, metrics.CHUNK):
        chunk = np.abs(flat[start : start + metrics.CHUNK].astype(np.float64))
        chunk[~np.isfinite(chunk)] = 0
        norm, total = (
            math.hypot(norm, math.sqrt(np.einsum("i,i->", chunk, chunk))),
            total + float(chunk.sum()),
        )
    return Summary(norm, total) if 0 < norm < math.inf else None


def _probes(size: int) -> np.ndarray:
    return np.arange(size) if size <= _PROBES else np.random.default_rng(0).integers(size, size=_PROBES)


def _fit(question: Question) -> Fit | None:
    a, b = question._replace(pair=replace(question.pair, layout=None)).values()
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or "O" in (a.dtype.kind, b.dtype.kind):
        return None
    positions = _probes(a.size)
    wanted, flat_b = a.reshape(-1)[positions].astype(np.float64), b.reshape(-1)
    errors: dict[Layout | None, float] = {}
    with np.errstate(all="ignore"):
        for layout in possible(a.shape, b.shape):
            found = flat_b[layout.positions_in_b(positions) if layout else positions].astype(np.float64)
            # Each error counts by its own element, so that a few huge mask values do not decide.
            errors[layout] = float(np.nansum(np.abs(wanted - found) / (np.abs(wanted) + np.abs(found))))
            if errors[layout] < 1e-4 * positions.size:
                break
    if not errors:
        return None
    best = min(errors, key=errors.__getitem__)
    gap = measure_quickly(a, best.to_a(b) if best else b, question.eps)
    return Fit(replace(question.pair, layout=best), gap)

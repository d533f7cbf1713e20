"""Measure what rounding, clipping and saturation do to a tensor. These functions run in the worker."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxlab.alignment.tensors.pairs import dequantized, quantized
from onnxlab.blame.measuring import statistics
from onnxlab.blame.measuring.statistics import Question
from onnxlab.blame.quantization import saturation
from onnxlab.graph.ops.quantization import Quantization
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held

ROUNDING = 1 / 12  # the mean square of a rounding error, in steps
_MOST_ROWS = 64  # of a product, on which saturation is computed


class Coding(NamedTuple):
    """How a tensor is quantized. A dynamic quantizer has no `quantization`: it takes the tensor's range."""

    quantization: Quantization | None
    dtype: np.dtype


class Request(NamedTuple):
    """The tensors of one quantized piece, and how B quantizes them."""

    result: Question
    result_coding: Coding | None
    operand: Held | None  # what the weight is applied to
    operand_coding: Coding | None


class Squares(NamedTuple):
    """The mean squares of a tensor, and of what rounding and clipping do to it."""

    signal: float = 1
    rounding: float = 0
    clipping: float = 0


def mean_square(values: np.ndarray) -> float:
    flat = values.reshape(-1).astype(np.float64, copy=False)
    return float(np.einsum("i,i->", flat, flat)) / max(flat.size, 1)


def measure_squares(requests: Sequence[Request]) -> list[tuple[Squares, Squares, float]]:
    """For each request, the squares of the result and of the operand, and the error in steps.

    In the worker.
    """
    answers = []
    for request in requests:
        wanted, made = request.result.values()
        coding, steps = request.result_coding, math.nan
        if coding and (found := coding.quantization) and found.fits(made.shape):
            if wanted.dtype.kind in "iu":  # Both sides hold integers, so a step is 1.
                steps, coding = float(np.abs(wanted.astype(np.int64) - made).max(initial=0)), None
            else:
                steps = statistics.largest_step(request.result, found)
        operand = (
            _squares(tensor_store.get(request.operand), request.operand_coding)
            if request.operand
            else Squares()
        )
        answers.append((_squares(wanted, coding), operand, steps))
    return answers


def saturated_share(request: Request, product: saturation.Product, tapped: Mapping[str, Held]) -> float:
    """The share of a result's squared error that the computed saturation accounts for, in its worst rows.

    It is 0 on a processor that does not saturate, since the result then lacks what the computation adds.
    """
    wanted, made = request.result.values()
    if product.is_conv:
        wanted, made = np.moveaxis(wanted, 1, -1), np.moveaxis(made, 1, -1)
    if wanted.shape[-1:] != (product.channels,):
        return 0
    coding = request.result_coding
    if coding and coding.quantization and wanted.dtype.kind in "iu":  # Both sides hold integers.
        wanted, made = (dequantized(each, coding.quantization) for each in (wanted, made))
    wanted, made = wanted.reshape(-1, product.channels), made.reshape(-1, product.channels)
    error = made.astype(np.float32, copy=False) - wanted
    rows = np.argsort(np.einsum("ij,ij->i", error, error))[-_MOST_ROWS:]
    values = {name: tensor_store.get(held) for name, held in tapped.items()}
    if (added := saturation.real_error(product, values, rows, len(error))) is None:
        return 0
    exact, made = wanted[rows].astype(np.float64), made[rows]
    saturated = exact + added
    if coding and (found := coding.quantization) and found.axis is None:
        exact, saturated = (
            dequantized(quantized(each, found, coding.dtype), found) for each in (exact, saturated)
        )
        # A clamp hides how far below it a value was, so there the saturation may have changed nothing.
        saturated = np.where(made == exact, exact, saturated)
    explained = mean_square(made - exact) - mean_square(made - saturated)
    return float(np.clip(explained / (mean_square(error[rows]) or math.inf), 0, 1))


def _squares(values: np.ndarray, coding: Coding | None) -> Squares:
    if not isinstance(values, np.ndarray) or values.dtype.kind in "OSU" or not values.size:
        return Squares()
    with np.errstate(all="ignore"):
        signal = mean_square(values)
        if coding is None or (coding.quantization and not coding.quantization.fits(values.shape)):
            return Squares(signal)
        if coding.quantization is None:
            step = (max(float(values.max()), 0) - min(float(values.min()), 0)) / 255
            return Squares(signal, step**2 * ROUNDING)
        restored = dequantized(quantized(values, coding.quantization, coding.dtype), coding.quantization)
        errors = np.abs(values.astype(np.float64) - restored)
        clipped = errors > np.abs(coding.quantization.parameters(values.shape)[0])
        return Squares(signal, mean_square(errors * ~clipped), mean_square(errors * clipped))

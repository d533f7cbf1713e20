"""A tensor's range and a few of its rows. They are taken in the worker, so that the tensor can stay there."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxlab.blame.quantization import saturation
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held


class RowForm(NamedTuple):
    """How a tensor is read as rows of `width` terms. For a convolution, a row is a window that it reads."""

    width: int
    conv: tuple[Sequence[int], Mapping[str, Any]] | None  # its kernel's sizes, and its attributes


class Glimpse(NamedTuple):
    """`low` and `high` are by term, except for a convolution."""

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray


def of_value(value: np.ndarray, form: RowForm, count: int, seed: int) -> Glimpse | None:
    """None for an empty tensor."""
    if not value.size:
        return None
    if form.conv:
        rows = saturation.windows(value, *form.conv, 0)
        places, low, high = rows.shape[: value.ndim - 1], value.min(), value.max()
    else:
        rows = value.reshape(-1, form.width)
        places, low, high = rows.shape[:1], rows.min(axis=0), rows.max(axis=0)
    total = math.prod(places)
    chosen = np.random.default_rng(seed).choice(total, min(count, total), replace=False)
    return Glimpse(low, high, rows[np.unravel_index(chosen, places)].astype(np.float32))


def of_held(wanted: Sequence[tuple[Held, RowForm]], count: int, seed: int) -> list[Glimpse | None]:
    return [of_value(tensor_store.get(held), form, count, seed) for held, form in wanted]

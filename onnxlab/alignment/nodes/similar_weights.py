"""Recognise a layer by its weight, after that was rounded, quantized or scaled."""

from collections.abc import Iterator

import numpy as np

from onnxlab.alignment.nameless_graph import Vertex
from onnxlab.alignment.weight_ids import HEAD, Values

_FEWEST = 32  # elements; fewer may correlate by chance
_MOST_LAYERS = 2000  # of one shape; each is compared with each
_ALIKE = 0.8  # the least correlation of a pair
_LEAD = 0.15  # by how much it must beat every rival


def resembling(left: list[Vertex], right: list[Vertex], values: Values) -> Iterator[tuple[Vertex, Vertex]]:
    """Among vertices whose main weights have one shape, those that clearly correlate with just each other."""
    weight = left[0].main_weight
    if not weight or weight.size < _FEWEST or max(len(left), len(right)) > _MOST_LAYERS:
        return
    size = min(weight.size, HEAD)
    correlations = _samples(left, size, values) @ _samples(right, size, values).T
    for row, column in enumerate(correlations.argmax(axis=1)):
        best = correlations[row, column]
        close_in_b, close_in_a = correlations[row] > best - _LEAD, correlations[:, column] > best - _LEAD
        if best > _ALIKE and close_in_a.sum() == close_in_b.sum() == 1:
            yield left[row], right[column]


def _samples(vertices: list[Vertex], size: int, values: Values) -> np.ndarray:
    """The first values of each main weight, centred and of length 1; zeros where they say nothing."""
    samples = np.zeros((len(vertices), size))
    with np.errstate(all="ignore"):
        for sample, vertex in zip(samples, vertices, strict=True):
            tensor = vertex.main_weight
            assert tensor and tensor.weight is not None
            first = values.head(tensor.weight) if tensor.value > 0 else np.empty(0)
            if first.size == size and first.dtype.kind not in "Oc":
                sample[:] = first
        samples -= samples.mean(axis=1, keepdims=True)
        return np.nan_to_num(samples / np.linalg.norm(samples, axis=1, keepdims=True), posinf=0, neginf=0)

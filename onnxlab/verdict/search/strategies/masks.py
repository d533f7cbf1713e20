"""The ways in which a batch may be padded."""

from collections.abc import Iterator

import numpy as np

from onnxlab.inputs import decoder
from onnxlab.verdict.search import tracing
from onnxlab.verdict.search.edge_cases import Attempt, EdgeCase, each, filled, first_row
from onnxlab.verdict.search.input_space import InputSpace


def edges(space: InputSpace) -> Iterator[EdgeCase]:
    if any(map(decoder.reads_only_a_length, space.models)):
        return
    masks = space.ports("mask")
    left = each(
        masks, "{0} {1} padded on the left", lambda array, _: np.flip(array, -1) if array.ndim else array
    )
    if masks and any(map(tracing.counts_from_first_column, space.models)):
        # Fusions for such encoders turn the mask into a length, as their operators' documents say.
        why = "the model counts positions from the first column, so it is not meant to be padded on the left"
        yield EdgeCase("left padding", why, left, "doubtful")
    else:
        yield EdgeCase("left padding", "decoders pad their prompts on the left", left)
    extreme = each(space.ports("mask", "flags"), "there is no padding in {0}", filled(1))
    extreme += each(masks, "a row of {0} has only one token", _one_token)
    yield EdgeCase("mask lengths", "a batch may have no padding, or hardly anything else", extreme)


def empty_mask_row(space: InputSpace) -> list[Attempt]:
    if any(map(decoder.reads_only_a_length, space.models)):
        return []  # Its last position would be −1, on which ONNX Runtime 1.23 may never return.
    return each(space.ports("mask", "flags"), "a row of {0} is all zero", first_row(0))


def _one_token(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    result = first_row(0)(array, random)
    result.flat[0] = 1
    return result


def with_holes(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    keeps = (random.random(array.shape) < 0.6).astype(array.dtype)
    if array.ndim:
        keeps[..., [0, -1]] = 1
    return keeps

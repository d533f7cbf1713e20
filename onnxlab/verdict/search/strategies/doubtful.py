"""Inputs that nothing in the graphs provides for. A difference on one is only a warning."""

from collections.abc import Iterator

import numpy as np

from onnxlab.verdict.search.edge_cases import EdgeCase, each, scaled, shifted, sprinkled
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import masks, sizes


def edges(space: InputSpace) -> Iterator[EdgeCase]:
    why = "nothing suggests that it occurs, so a difference is only a warning"
    floats = space.free_ports("float")
    integers = space.free_ports("integer")
    unbounded = [port for port in space.ports("position") if not space.feeds.specs[port].bounds]
    padded, indices = space.ports("mask"), space.ports("index")
    attempts = {
        "large values": each(floats, "there are large values in {0}", scaled(100)),
        "small values": each(floats, "there are only tiny values in {0}", scaled(1e-3)),
        "NaN": each(floats, "there is NaN in {0}", sprinkled(np.nan, share=0.05)),
        "infinity": each(floats, "there is an infinity in {0}", sprinkled(np.inf, -np.inf, share=0.05)),
        "large integers": each(
            integers, "there are large integers in {0}", sprinkled(2**24 + 1, 1_700_000_001)
        ),
        "far positions": each(unbounded, "the positions in {0} pass 1,000", shifted(1000)),
        "index −1": each(indices, "there is an index of −1 in {0}", sprinkled(-1), leaves_bounds=True),
        "empty mask row": masks.empty_mask_row(space),
        "mask with holes": each(padded, "there are holes in {0}", masks.with_holes),
        "empty tensor": sizes.empty(space),
    }
    if not space.pair.has_two_graphs:
        # A function runs in the user's own process, and on a GPU a bad index spoils that for good.
        del attempts["index −1"], attempts["empty tensor"]
    return (EdgeCase(name, why, tried, "doubtful", is_extreme=True) for name, tried in attempts.items())

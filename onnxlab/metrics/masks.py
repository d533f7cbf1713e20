"""Mask values, such as a logit of −1e9. They dwarf the real values, and would hide any error in those."""

import numpy as np

LEAST_MASK = 9000  # the smallest mask value in use is -10,000, to which scores are added
_GAP = 20  # times; real logits reach a few hundred
_POSITIVE_GAP = 1e4  # times; a large positive value is far more often a real one


def masked(values: np.ndarray) -> np.ndarray | None:
    """Where the finite values lie that are huge, and far from all the others. None if there are none."""
    if values.dtype.kind == "c":
        return None
    if values.dtype.itemsize < 4:
        values = values.astype(np.float32)
    magnitudes = np.abs(values)
    if magnitudes.max(initial=0) <= LEAST_MASK:
        return None
    magnitudes[~np.isfinite(magnitudes)] = 0
    is_huge = magnitudes > LEAST_MASK
    # Masks are added to scores and to each other, so there may be many huge values above the gap.
    ladder = np.append(magnitudes.max(initial=0, where=~is_huge), np.unique(magnitudes[is_huge]))
    below, above = ladder[:-1], ladder[1:]
    gap = np.where(above > magnitudes.max(initial=0, where=values > 0), _GAP, _POSITIVE_GAP)
    starts = above[(below > 0) & (above / gap >= below)]
    return magnitudes >= starts[0] if starts.size else None

"""The next step, in a sentence."""

import pandas as pd

from onnxlab.comparing import Comparison
from onnxlab.diffing import Diff
from onnxlab.verdict.judging.reason import FOUND


def next_step(comparison: Comparison, culprits: pd.DataFrame | None, diff: Diff | None) -> str:
    """`culprits` is None while blame has not run."""
    has_graphs = diff is not None
    if comparison.reservations:
        return "Next: Inputs says what was tried, and what was not."
    if comparison.verdict == "match":
        return f"Next: Inputs says what was tried{', and Speed whether B is faster' if has_graphs else ''}."
    if comparison.verdict == "inconclusive":
        return "Next: Inputs says what was fed. Give real inputs, or other sizes."
    if culprits is None and comparison.reason.startswith(FOUND):
        return "Next: Inputs has the input that the search found, and Culprits the node at fault."
    if culprits is None:
        return "Next: open Culprits to find the node at fault."
    if len(culprits) and diff is not None and diff.same_graph:
        return "Next: the runtimes differ on one model. comparison.minimize(folder) writes a repro."
    if len(culprits) and has_graphs:
        return "Next: click a culprit to see it, or open Repair to change B as little as it takes."
    return "Next: Outputs says which samples differ, and by how much."

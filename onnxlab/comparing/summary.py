"""What a report says of a comparison, as plain data."""

from dataclasses import dataclass

import pandas as pd

from onnxlab.comparing.subject import Subject


@dataclass(frozen=True)
class Summary:
    """The fields are those of `Comparison`. `layers` and `culprits` are None while blame has not run."""

    verdict: str
    reason: str
    outputs: pd.DataFrame
    inputs: pd.DataFrame
    notes: list[str]
    layers: pd.DataFrame | None
    culprits: pd.DataFrame | None
    subject: Subject
    tolerances: pd.DataFrame
    edges: pd.DataFrame
    coverage: pd.DataFrame | None  # None where it would cost a run
    scores: pd.DataFrame
    flipped: pd.DataFrame

"""The tables of a comparison."""

from collections.abc import Sequence

import pandas as pd

from onnxlab.verdict.judging import Finding, Judge
from onnxlab.verdict.records import Evidence
from onnxlab.views.tables import frame

_NAMES = {"name_a": "string", "name_b": "string"}

OUTPUTS = {
    **_NAMES,
    "status": "string",
    **dict.fromkeys(("shape_a", "shape_b"), "object"),
    **dict.fromkeys(("max_abs", "max_rel", "rel_l2", "cosine", "mismatch_fraction"), "float64"),
    **dict.fromkeys(("nonfinite_a", "nonfinite_b"), "int64"),
}
SAMPLES = {"sample": "int64", **OUTPUTS}
INPUTS = {
    "sample": "int64",
    "name": "string",
    "dtype": "string",
    "shape": "object",
    "range": "object",
    "why": "string",
}
TOLERANCES = {"output": "string", **dict.fromkeys(("atol", "rtol", "max_rel_l2", "min_cosine"), "float64")}


def tolerances(judge: Judge) -> pd.DataFrame:
    rows = ((each.port.name, *judge.limits(each.port, each.reading)) for each in judge.outputs)
    return frame(rows, TOLERANCES)


def outputs(findings: Sequence[Finding]) -> pd.DataFrame:
    return frame(map(_finding, findings), OUTPUTS)


def samples(findings: Sequence[Finding], metrics: Sequence[str]) -> pd.DataFrame:
    rows = (_finding(each) | dict(zip(metrics, each.reading.metrics, strict=False)) for each in findings)
    return frame(rows, SAMPLES | dict.fromkeys(metrics, "float64"))


def inputs(evidence: Evidence) -> pd.DataFrame:
    return frame(evidence.fed, INPUTS)


def _finding(finding: Finding) -> dict[str, object]:
    return finding.reading.gap._asdict() | {
        "sample": finding.sample.number,
        "name_a": finding.port.a,
        "name_b": finding.port.b,
        "status": finding.status,
        "mismatch_fraction": finding.fraction,
    }

"""The tables of a comparison."""

import math
from collections.abc import Iterable, Sequence

import pandas as pd

from onnxlab.blame.layer import Layer
from onnxlab.metrics.elements import Gap
from onnxlab.verdict.judging import Finding
from onnxlab.verdict.records import Evidence
from onnxlab.views.tables import frame

_NAMES = {"name_a": "string", "name_b": "string"}
_ERRORS = dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64")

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
LAYERS = {
    **_NAMES,
    "op": "string",
    "region": "Int64",
    **_ERRORS,
    "own_rel_l2": "float64",
    "status": "string",
    "own_steps": "float64",
    "detail": "string",
}
IMPACT = {**_NAMES, "op": "string", "own_rel_l2": "float64", "output": "string", **_ERRORS}

_UNKNOWN = Gap(None, None)


def outputs(findings: Sequence[Finding]) -> pd.DataFrame:
    return frame(map(_finding, findings), OUTPUTS)


def samples(findings: Sequence[Finding], metrics: Sequence[str]) -> pd.DataFrame:
    rows = (_finding(each) | dict(zip(metrics, each.reading.metrics, strict=False)) for each in findings)
    return frame(rows, SAMPLES | dict.fromkeys(metrics, "float64"))


def inputs(evidence: Evidence) -> pd.DataFrame:
    return frame(evidence.fed, INPUTS)


def layers(rows: Iterable[Layer]) -> pd.DataFrame:
    return frame((_layer(layer) | (layer.gap or _UNKNOWN)._asdict() for layer in rows), LAYERS)


def impact(rows: Iterable[tuple[Layer, str | None, Gap | None]]) -> pd.DataFrame:
    """Worst first. A layer that breaks the rest of the model, or an output's shape, has infinite impact."""
    broken = _UNKNOWN._replace(max_abs=math.inf, rel_l2=math.inf)
    records = (
        _layer(layer) | (gap if gap and not gap.problem else broken)._asdict() | {"output": output}
        for layer, output, gap in rows
    )
    return frame(records, IMPACT).sort_values("rel_l2", ascending=False, kind="stable", ignore_index=True)


def _finding(finding: Finding) -> dict[str, object]:
    return finding.reading.gap._asdict() | {
        "sample": finding.sample.number,
        "name_a": finding.port.a,
        "name_b": finding.port.b,
        "status": finding.status,
        "mismatch_fraction": finding.fraction,
    }


def _layer(layer: Layer) -> dict[str, object]:
    return vars(layer) | {"own_rel_l2": (layer.own or _UNKNOWN).rel_l2, "own_steps": layer.steps}

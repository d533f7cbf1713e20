"""The tables of a comparison."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from onnxlab.graph.ports import Port
from onnxlab.metrics.scores import Score
from onnxlab.verdict.judging.criteria import Finding
from onnxlab.verdict.judging.judge import Judge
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
_WORST = {"cosine": min} | dict.fromkeys(
    ("max_abs", "max_rel", "rel_l2", "mismatch_fraction", "nonfinite_a", "nonfinite_b"), max
)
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
EDGES = {"edge": "string", "why": "string", "samples": "int64", "status": "string", "detail": "string"}
SCORES = {
    **dict.fromkeys(("output", "metric"), "string"),
    **dict.fromkeys(("mean", "low", "high", "worst"), "float64"),
    "rows": "int64",
}
FLIPPED = {"sample": "int64", "row": "int64", "output": "string"}
FLIPPED |= dict.fromkeys(("class_a", "class_b", "label"), "object")
BOXES = dict.fromkeys(("sample", "row", "kept", "lost", "new"), "int64")


def tolerances(judge: Judge) -> pd.DataFrame:
    criteria, rows = judge.criteria, []
    for _, port, reading, *_ in judge.outputs:
        limits = criteria.limits(port, reading)
        is_exact = not reading.gap.bits and not criteria.is_covered(port, reading)
        if not (is_exact or criteria.has_element_test(port, reading)):
            limits = limits._replace(atol=math.nan, rtol=math.nan)
        rows.append((port.name, *limits))
    return frame(rows, TOLERANCES)


def outputs(findings: Sequence[Finding]) -> pd.DataFrame:
    return frame(map(_finding, findings), OUTPUTS)


def worst_figures(judge: Judge) -> pd.DataFrame:
    """A figure that the worst sample lacks stays missing, since the other samples would flatter it."""
    by_port: dict[Port, list[dict[str, Any]]] = defaultdict(list)
    for each in judge.findings:
        by_port[each.port].append(_finding(each))

    def row(output: Finding) -> dict[str, Any]:
        found = _finding(output)
        for name, worst in _WORST.items():  # No comparison with NaN is true, so the first figure stays.
            found[name] = worst(found[name], *(each[name] for each in by_port[output.port]))
        return found

    return frame(map(row, judge.outputs), OUTPUTS)


def samples(findings: Sequence[Finding], metrics: Collection[str]) -> pd.DataFrame:
    def row(finding: Finding) -> dict[str, object]:
        tallies = zip(metrics, finding.reading.tallies, strict=False)
        means = {name: tally.mean for name, tally in tallies if tally and name not in SAMPLES}
        return _finding(finding) | {"file": ", ".join(dict.fromkeys(finding.sample.files)) or None} | means

    return frame(map(row, findings), SAMPLES | dict.fromkeys(metrics, "float64") | _file_column(findings))


def inputs(evidence: Evidence) -> pd.DataFrame:
    return frame(((sample.number, *fed) for sample in evidence.samples for fed in sample.fed), INPUTS)


def edges(evidence: Evidence) -> pd.DataFrame:
    return frame((edge._asdict() for edge in (evidence.search.edges if evidence.search else ())), EDGES)


def scores(judge: Judge) -> pd.DataFrame:
    metrics = judge.criteria.pair.options.metrics
    # Only a requirement tells which end of the user's own metric is the bad one. Most measure an error.
    wants_high = {each.metric: each.wants_high for each in judge.criteria.required}
    wants_high |= {name: each.higher_is_better for name, each in metrics.items() if isinstance(each, Score)}
    rows = []
    beside_boxes = {name for each in judge.findings for name in each.reading.answers.together[1:]}
    for port, tallies in judge.tallies.items():
        for name, tally in zip(metrics, tallies, strict=True):
            if tally and tally.rows and not (name == "boxes" and port.name in beside_boxes):
                worst = tally.least if wants_high.get(name) else tally.greatest
                if name == "boxes" and port in (by_image := _least_f1(judge.findings)):
                    worst = by_image[port]
                rows.append((port.name, name, tally.mean, *judge.interval(port, name), worst, tally.rows))
    return frame(rows, SCORES)


def flipped(findings: Sequence[Finding]) -> pd.DataFrame:
    rows, earlier = [], Counter[object]()
    for each in findings:
        where = {"sample": each.sample.number, "output": each.port.name}
        rows += [
            where | flip._asdict() | {"row": earlier[each.port] + flip.row, "file": _file(each, flip.row)}
            for flip in each.reading.flips
        ]
        earlier[each.port] += max(each.sample.rows, each.reading.rows)
    return frame(rows, FLIPPED | _file_column(findings)).infer_objects()


def boxes(findings: Sequence[Finding]) -> pd.DataFrame:
    rows: list[dict[str, object]] = []
    for each in findings:
        if each.port.name in each.reading.answers.together[:1]:
            for row, counts in enumerate(each.reading.answers.boxes):
                where = {"sample": each.sample.number, "row": len(rows), "file": _file(each, row)}
                rows.append(where | counts._asdict())
    return frame(rows, BOXES | _file_column(findings))


def _least_f1(findings: Sequence[Finding]) -> dict[Port, float]:
    """For each output with boxes, the F1 score of its worst image."""
    least: dict[Port, float] = {}
    for each in findings:
        for counts in filter(any, each.reading.answers.boxes):
            least[each.port] = min(least.get(each.port, 1), counts.f1)
    return least


def _file_column(findings: Sequence[Finding]) -> dict[str, str]:
    return {"file": "string"} if any(each.sample.files for each in findings) else {}


def _file(finding: Finding, row: int) -> str | None:
    """The file behind a row of an output, which may have several rows for each of the input's."""
    files = finding.sample.files
    rows = len(finding.reading.answers.boxes) or finding.reading.rows
    return files[row * len(files) // rows] if files else None


def _finding(finding: Finding) -> dict[str, Any]:
    return finding.reading.gap._asdict() | {
        "sample": finding.sample.number,
        "name_a": finding.port.a,
        "name_b": finding.port.b,
        "status": finding.status,
        "mismatch_fraction": finding.fraction,
    }

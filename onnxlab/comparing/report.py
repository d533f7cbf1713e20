"""A comparison for reading: as text, in a notebook and as a page."""

import os
from typing import Any

import pandas as pd

from onnxlab.comparing.subject import Subject
from onnxlab.views import html, text

Summary = Any

TONES = {"match": "good", "mismatch": "bad", "inconclusive": "warn"}

_LAYERS = ["name_a", "name_b", "op", "status", "own_rel_l2", "own_steps", "rel_l2", "max_abs", "detail"]


def brief_outputs(outputs: pd.DataFrame) -> pd.DataFrame:
    """The outputs, failing ones first, without the columns that say nothing here."""
    table = outputs.sort_values("status", key=lambda status: status == "match", kind="stable")
    return brief_samples(table)


def brief_samples(table: pd.DataFrame) -> pd.DataFrame:
    counts = ["nonfinite_a", "nonfinite_b"]
    idle = [] if table[counts].any(axis=None) else counts
    return _without_twins(table.drop(columns=[*idle, "max_rel"]))


def brief_layers(table: pd.DataFrame) -> pd.DataFrame:
    """Layers or culprits, without the columns that say nothing here."""
    table = table[_LAYERS]
    idle = [name for name in ("own_steps", "detail") if (table[name].isna() | (table[name] == "")).all()]
    return _without_twins(table.drop(columns=idle))


def _without_twins(table: pd.DataFrame) -> pd.DataFrame:
    for stem in ("name", "shape"):
        if f"{stem}_b" in table and table[f"{stem}_a"].equals(table[f"{stem}_b"]):
            table = table.drop(columns=f"{stem}_b").rename(columns={f"{stem}_a": stem})
    return table


def search(summary: Summary) -> html.Html:
    """What the search tried, and which changes it reached."""
    return html.Html()


def as_text(summary: Summary) -> str:
    headline = text.plain(f"{summary.verdict.capitalize()}: {summary.reason}")
    return f"{headline}\n{text.table(brief_outputs(summary.outputs), 10)}"


def as_html(summary: Summary, with_layers: bool | None = None, full: bool = False) -> html.Html:
    """A page is `full`: it has room for every culprit."""
    parts = [
        html.verdict(summary.verdict.capitalize(), summary.reason, TONES[summary.verdict]),
        html.table(brief_outputs(summary.outputs), 500 if full else 20),
    ]
    if with_layers is not False and summary.culprits is not None:
        from onnxlab.views import plots
        from onnxlab.views.figure import png

        culprits = summary.culprits
        figure = plots.error_by_depth(summary.layers, culprits)
        plot = html.image(png(figure), "Accumulated and own error by depth")
        table = html.table(brief_layers(culprits), len(culprits) if full else 10)
        parts.append(html.section(f"Culprits ({len(culprits)})", html.join(plot, table)))
    parts.append(html.section("Inputs", html.table(summary.inputs), open=False))
    return html.join(*parts, html.bullets(summary.notes))


def as_page(summary: Summary, path: str | os.PathLike[str] | None) -> str:
    subject: Subject = summary.subject
    tolerances = html.section("Tolerances", html.table(summary.tolerances.dropna(axis=1, how="all")))
    body = html.join(as_html(summary, full=True), tolerances, subject.as_html())
    return html.page(f"{subject.a.name} against {subject.b.name}", body, path)

"""A comparison for reading."""

from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.views import html, text

if TYPE_CHECKING:
    from onnxlab.comparing.comparison import Comparison

TONES = {"match": "good", "mismatch": "bad", "inconclusive": "warn"}


def brief_outputs(comparison: "Comparison") -> pd.DataFrame:
    """The outputs, failing ones first, without the columns that say nothing here."""
    table = comparison.outputs.sort_values("status", key=lambda status: status == "match", kind="stable")
    counts = ["nonfinite_a", "nonfinite_b"]
    idle = [] if table[counts].any(axis=None) else counts
    return _without_twins(table.drop(columns=[*idle, "max_rel"]))


def brief_layers(table: pd.DataFrame) -> pd.DataFrame:
    """Layers or culprits, without the columns that say nothing here."""
    table = table[
        ["name_a", "name_b", "op", "status", "own_rel_l2", "own_steps", "rel_l2", "max_abs", "detail"]
    ]
    idle = [name for name in ("own_steps", "detail") if (table[name].isna() | (table[name] == "")).all()]
    return _without_twins(table.drop(columns=idle))


def _without_twins(table: pd.DataFrame) -> pd.DataFrame:
    for stem in ("name", "shape"):
        if f"{stem}_b" in table and table[f"{stem}_a"].equals(table[f"{stem}_b"]):
            table = table.drop(columns=f"{stem}_b").rename(columns={f"{stem}_a": stem})
    return table


def as_text(comparison: "Comparison") -> str:
    headline = text.plain(f"{comparison.verdict.capitalize()}: {comparison.reason}")
    return f"{headline}\n{text.table(brief_outputs(comparison), 10)}"


def as_html(comparison: "Comparison", with_layers: bool) -> html.Html:
    parts = [
        html.verdict(comparison.verdict.capitalize(), comparison.reason, TONES[comparison.verdict]),
        html.table(brief_outputs(comparison)),
    ]
    if with_layers:
        from onnxlab.views.figure import png

        culprits = comparison.culprits
        plot = html.image(png(comparison.plot()), "Accumulated and own error by depth")
        parts.append(
            html.section(
                f"Culprits ({len(culprits)})", html.join(plot, html.table(brief_layers(culprits), 10))
            )
        )
    parts.append(html.section("Inputs", html.table(comparison.inputs), open=False))
    return html.join(*parts, html.bullets(comparison.notes))

"""A comparison for reading: as text, in a notebook and as a page."""

import os

import pandas as pd

from onnxlab.comparing.summary import Summary
from onnxlab.views import html, text
from onnxlab.wording import count

TONES = {"match": "good", "mismatch": "bad", "inconclusive": "warn"}

_LAYERS = [
    *("name_a", "name_b", "op", "op_b", "status", "own_rel_l2", "own_steps", "rel_l2", "max_abs"),
    *("span", "scope", "detail"),
]
_MOST_ROWS = 1_000  # of a table on a page


def brief_outputs(outputs: pd.DataFrame) -> pd.DataFrame:
    """The outputs, failing ones first, without the columns that say nothing here."""
    if len(outputs) > 1:
        outputs = outputs.sort_values("status", key=lambda status: status == "match", kind="stable")
    return brief_samples(outputs)


def brief_samples(table: pd.DataFrame) -> pd.DataFrame:
    counts = ["nonfinite_a", "nonfinite_b"]
    idle = [] if any(table[name].to_numpy().any() for name in counts) else counts
    return _without(table, [*idle, "max_rel"])


def brief_layers(table: pd.DataFrame) -> pd.DataFrame:
    """Layers or culprits, without the columns that say nothing here."""
    table = table[_LAYERS]
    idle = [name for name in ("own_steps", "scope", "detail") if _is_blank(table[name])]
    if (table.op_b.eq(table.op) | table.op_b.isna() | table.op_b.eq("")).all():
        idle.append("op_b")
    if table.span.le(1).all():
        idle.append("span")
    return _without(table, idle)


def _is_blank(column: pd.Series) -> bool:
    return bool((column.isna() | column.eq("")).all())


def _without(table: pd.DataFrame, idle: list[str]) -> pd.DataFrame:
    """The table less those columns, and with one column where A's and B's say the same."""
    twins = [
        stem
        for stem in ("name", "shape")
        if f"{stem}_b" in table and table[f"{stem}_a"].equals(table[f"{stem}_b"])
    ]
    left_out, stems = {*idle, *(f"{stem}_b" for stem in twins)}, {f"{stem}_a": stem for stem in twins}
    return pd.DataFrame(
        {stems.get(name, name): table[name] for name in table.columns if name not in left_out}
    )


def scores(means: pd.DataFrame, flipped: pd.DataFrame, limit: int) -> html.Html:
    """The metrics, and the rows on which the models choose different classes. Empty if there are none."""
    rows = html.table(flipped.dropna(axis=1, how="all"), limit)
    return html.join(
        html.table(means, 50) if len(means) else "",
        html.section(f"{count(len(flipped), 'row')} flipped", rows, open=False) if len(flipped) else "",
    )


def edges(table: pd.DataFrame) -> html.Html:
    """What the search tried, unfolded if it found something."""
    return _by_status("Edges that the search tried", table, ("differs", "warning"))


def coverage(table: pd.DataFrame) -> html.Html:
    """The changed regions, unfolded if one never ran."""
    return _by_status("Changed regions", table, ("unreached",), first=("unreached", "differs"))


def _by_status(
    title: str, table: pd.DataFrame, alarming: tuple[str, ...], first: tuple[str, ...] = ()
) -> html.Html:
    if table.empty:
        return html.Html()
    order = {status: place for place, status in enumerate(first or alarming)}
    table = table.sort_values(
        "status", key=lambda column: column.map(order).fillna(len(order)), kind="stable"
    )
    plural = {"agrees": "agree", "differs": "differ", "warning": "warnings"}
    counts = ", ".join(
        f"{number:,} {status if number == 1 else plural.get(str(status), status)}"
        for status, number in table.status.value_counts(sort=False).items()
    )
    return html.section(f"{title} ({counts})", html.table(table, 40), open=any(table.status.isin(alarming)))


def as_text(summary: Summary) -> str:
    headline = text.plain(f"{summary.verdict.capitalize()}: {summary.reason}")
    parts = [f"{headline}\n{text.table(brief_outputs(summary.outputs), 10)}"]
    if len(summary.scores):
        parts.append(text.table(summary.scores, 10))
    return "\n\n".join(parts)


def as_html(summary: Summary, full: bool = False) -> html.Html:
    """A page is `full`: it has room for every culprit, and says which tolerances were in force."""
    limit = _MOST_ROWS if full else 10
    parts = [
        html.verdict(summary.verdict.capitalize(), summary.reason, TONES[summary.verdict]),
        html.table(brief_outputs(summary.outputs), max(limit, 20)),
        scores(summary.scores, summary.flipped, limit),
    ]
    if full:
        parts.append(
            html.section("Tolerances", html.table(summary.tolerances.dropna(axis=1, how="all"), limit))
        )
    if summary.layers is not None and (culprits := summary.culprits) is not None:
        from onnxlab.views import plots
        from onnxlab.views.figure import png

        plot = html.image(png(plots.error_by_depth(summary.layers, culprits)), "Error by depth")
        table = html.table(brief_layers(culprits), max(limit, len(culprits)) if full else limit)
        parts.append(html.section(f"Culprits ({len(culprits)})", html.join(plot, table)))
    parts.append(edges(summary.edges))
    if summary.coverage is not None:
        parts.append(coverage(summary.coverage))
    parts.append(html.section("Inputs", html.table(summary.inputs), open=False))
    return html.join(*parts, html.bullets(summary.notes))


def as_page(summary: Summary, path: str | os.PathLike[str] | None) -> str:
    subject = summary.subject
    body = html.join(as_html(summary, full=True), subject.as_html())
    return html.page(f"{subject.a.name} against {subject.b.name}", body, path)

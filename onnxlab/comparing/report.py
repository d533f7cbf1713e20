"""The report of a `Comparison`, and the pieces of it that the widgets show on their own."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.views.report import (
    Notes,
    Part,
    Picture,
    Section,
    Sentence,
    Table,
)
from onnxlab.wording import count

if TYPE_CHECKING:
    from onnxlab.comparing.result import Comparison

_LAYERS = [
    *("name_a", "name_b", "op", "op_b", "status", "own_rel_l2", "own_steps", "rel_l2", "max_abs"),
    *("span", "scope", "follows_spec", "detail", "step"),
]


def parts(
    result: "Comparison", full: bool, regions: pd.DataFrame | None, steps: Iterable[Part] = ()
) -> Iterator[Part]:
    """It runs no model, so it has the culprits only if they were computed."""
    yield headline(result)
    yield Section.of_table("Outputs, at their worst", Table(brief_outputs(result.worst_figures)))
    yield from scores(result)
    yield from steps
    if full:
        limits = result.tolerances.dropna(thresh=2).dropna(axis=1, how="all")  # The name is one of the two.
        yield Section.of_table("Tolerances", Table(limits))
    if result.has_layers:
        yield from _culprits(result)
    yield edges(result.edges)
    if regions is not None:
        yield coverage(regions)
    yield Section.of_table("Inputs", Table(result.inputs, rows_in_full=200), folded=True)
    yield Notes(result.notes)


def headline(result: "Comparison", text: str | None = None) -> Sentence:
    """The verdict, with its reason or another text."""
    return Sentence(result.verdict.capitalize(), text or result.reason, tone(result))


def tone(result: "Comparison") -> str:
    """Only a match without reservations is green."""
    if result.verdict == "mismatch":
        return "bad"
    return "good" if result and not result.reservations else "warn"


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
    idle = [
        name for name in ("own_steps", "scope", "follows_spec", "detail", "step") if _is_blank(table[name])
    ]
    if (table.op_b.eq(table.op) | table.op_b.isna() | table.op_b.eq("")).all():
        idle.append("op_b")
    if table.span.le(1).all():
        idle.append("span")
    return _without(table, idle)


def _is_blank(column: pd.Series) -> bool:
    return bool((column.isna() | column.astype(object).isin([""])).all())


def _without(table: pd.DataFrame, idle: list[str]) -> pd.DataFrame:
    """The table less those columns, and with one column where A's and B's say the same."""
    twins = [
        stem
        for stem in ("name", "shape")
        if f"{stem}_b" in table and table[f"{stem}_a"].equals(table[f"{stem}_b"])
    ]
    left_out, stems = {*idle, *(f"{stem}_b" for stem in twins)}, {f"{stem}_a": stem for stem in twins}
    places = [place for place, name in enumerate(table.columns.tolist()) if name not in left_out]
    kept = table.take(places, axis=1)
    kept.columns = pd.Index([stems.get(name, name) for name in kept.columns.tolist()])
    return kept


def scores(result: "Comparison") -> Iterator[Part]:
    yield Section.of_table("Scores", Table(result.scores, 50))
    if result.can_draw:
        yield Picture(result.draw, "What both models made of the worst image")
    for (title, rows), is_folded in ((other_boxes(result), False), (flipped(result), True)):
        yield Section.of_table(title, Table(rows, 10), folded=is_folded)


def other_boxes(result: "Comparison") -> tuple[str, pd.DataFrame]:
    """A title, and the images in which the models find other boxes."""
    changed = (boxes := result.boxes)[boxes.lost + boxes.new > 0]
    return f"{count(len(changed), 'image')} with other boxes", changed


def flipped(result: "Comparison") -> tuple[str, pd.DataFrame]:
    """A title, and the rows on which the models choose different classes."""
    rows = result.flipped.dropna(axis=1, how="all")
    return f"{count(len(rows), 'row')} flipped", rows


def edges(table: pd.DataFrame) -> Section:
    """What the search tried, unfolded if it found something."""
    return _by_status("Edges that the search tried", table, ("differs", "warning"))


def coverage(table: pd.DataFrame) -> Section:
    """The changed regions, unfolded if one never ran."""
    return _by_status("Changed regions", table, ("unreached",), first=("unreached", "differs"))


def _by_status(
    title: str, table: pd.DataFrame, alarming: tuple[str, ...], first: tuple[str, ...] = ()
) -> Section:
    """The alarming rows stand alone, and the rest are folded away."""
    order = {status: place for place, status in enumerate(first or alarming)}
    table = table.sort_values(
        "status", key=lambda column: column.map(order).fillna(len(order)), kind="stable"
    )
    plural = {"agrees": "agree", "differs": "differ", "warning": "warnings"}
    counts = ", ".join(
        f"{number:,} {status if number == 1 else plural.get(str(status), status)}"
        for status, number in table.status.value_counts(sort=False).items()
    )
    title, is_alarming = f"{title} ({counts})", table.status.isin(alarming)
    if not is_alarming.any():
        return Section.of_table(title, Table(table, 40, 200), folded=True)
    others = Section.of_table("The others", Table(table[~is_alarming], 40, 200), folded=True)
    return Section(title, [Table(table[is_alarming], 40, 200), others])


def _culprits(result: "Comparison") -> Iterator[Part]:
    culprits, plot = result.culprits, Picture(result.plot, "Error by depth")
    if culprits.empty:
        yield from (Sentence("No culprit", "no layer adds error beyond rounding."), plot)
    else:
        table = Table(brief_layers(culprits), 10, len(culprits), minor=("name_b", "max_abs"))
        yield Section(f"Culprits ({len(culprits):,})", [plot, table])

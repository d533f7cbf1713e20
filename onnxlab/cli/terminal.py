"""A diff and a comparison together, as the command reports them: tables, JSON or a page."""

import json
import math
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from onnxlab.comparing import Comparison, compare
from onnxlab.comparing import report as numerics_report
from onnxlab.diffing import diff, headline
from onnxlab.diffing import report as structure_report
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.graph import ModelLike, as_model
from onnxlab.views import html, text
from onnxlab.views.palette import TONES


class Report:
    """With `options` None the models do not run. If they cannot, `error` says why and the diff stands."""

    def __init__(self, a: ModelLike, b: ModelLike, options: dict[str, Any] | None, layers: bool) -> None:
        self._a, self._b = as_model(a), as_model(b)
        self.diff = diff(self._a, self._b)
        self.comparison: Comparison | None = None
        self.error: OnnxLabError | None = None
        self._culprits: pd.DataFrame | None = None
        try:
            if options is not None:
                self.comparison = compare(self._a, self._b, **options)
                self._culprits = self.comparison.culprits if layers else None
        except OptionError:
            raise
        except OnnxLabError as error:
            self.error = error

    def print(self, structure: bool, detail: bool) -> None:
        console = Console(highlight=False)

        def say(word: str, line: str, tone: str) -> None:
            lead = Text(word, f"bold {TONES[tone].colour}")
            console.print(Text.assemble(lead, ": ", text.plain(line)), soft_wrap=True)

        def show(title: str, table: pd.DataFrame, limit: int = 20) -> None:
            if len(table):
                console.print("", text.rich_table(table, title, 200 if detail else limit))

        if structure:
            say(*headline(self.diff), "good" if self.diff.same_graph else "warn")
            show("Summary", self.diff.summary)
            show("Changes", self.diff.changes[["count", "kind"]])
            for title, table in structure_report.differences(self.diff, full=detail):
                if detail or len(table) <= 10:
                    show(title, table)
            for side, row in self.diff.validity.iterrows():
                if not row.valid:
                    console.print()
                    say(f"{str(side).upper()} fails the checker", row.message, "warn")
        if (comparison := self.comparison) is None:
            return
        console.print(end="\n" * bool(structure))
        say(comparison.verdict.capitalize(), comparison.reason, numerics_report.TONES[comparison.verdict])
        show("Outputs", numerics_report.brief_outputs(comparison.outputs))
        if detail:
            show("Inputs", comparison.inputs)
        if self._culprits is not None:
            table = numerics_report.brief_layers(self._culprits)
            show("Culprits", table.drop(columns=["name_b", "max_abs"], errors="ignore"), 10)
            console.print("\nNo layer adds error beyond rounding." * table.empty, end="\n" * table.empty)
        for note in comparison.notes:
            console.print()
            say("Note", note, "neutral")

    def as_json(self) -> str:
        result, comparison = self.diff, self.comparison
        fields: dict[str, Any] = {"a": str(self._a.path), "b": str(self._b.path)}
        fields |= {name: getattr(result, name) for name in ("identical", "same_graph", "score")}
        fields |= {name: getattr(result, name).to_dict("index") for name in ("summary", "validity")}
        fields["changes"] = result.changes
        for name in ("verdict", "reason", "outputs", "inputs", "notes"):
            fields[name] = getattr(comparison, name, None)
        fields |= {"culprits": self._culprits, "error": self.error and str(self.error)}
        return json.dumps(_jsonable(fields), indent=2)

    def write_html(self, path: str) -> None:
        parts = [html.verdict("Not run", str(self.error), "warn")] if self.error else []
        if self.comparison is not None:
            parts.append(numerics_report.as_html(self.comparison, with_layers=self._culprits is not None))
        parts.append(structure_report.as_html(self.diff, full=True))
        html.page(f"{self._a.name} → {self._b.name}", html.join(*parts), path)


def _jsonable(value: Any) -> Any:
    """Strict JSON has no NaN or infinity: the first becomes null, the second the text "inf"."""
    if isinstance(value, pd.DataFrame):
        return _jsonable(value.to_dict("records"))
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return None if value is pd.NA else value

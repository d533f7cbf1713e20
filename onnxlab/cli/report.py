"""All that the command finds out, and how it reports that: printed, as JSON or as a page."""

import json
import math
from pathlib import Path
from typing import Any

import pandas as pd

from onnxlab.cli.printing import Printer
from onnxlab.comparing import Comparison, compare
from onnxlab.comparing import report as numerics_report
from onnxlab.comparing.subject import Subject
from onnxlab.diffing import diff, headline
from onnxlab.diffing import report as structure_report
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.graph import Model, walk
from onnxlab.graph.storage import weights
from onnxlab.profiling import Profile, profile
from onnxlab.repairing import Repair, repair
from onnxlab.views import html, naming
from onnxlab.wording import count

_TIMING = ("inputs", "seed", "dims", "fill", "batch_size", "labels", "runtime_b")  # the options that apply


class Report:
    """With `options` None the models do not run. If they cannot, `error` says why and the diff stands."""

    def __init__(self, a: Model, b: Model, options: dict[str, Any] | None, layers: bool) -> None:
        self._a, self._b, self._options = a, b, options
        self.diff, self._withheld = diff(a, b), _about_withheld(a, b)
        self.comparison: Comparison | None = None
        self.error: OnnxLabError | None = None
        self._culprits: pd.DataFrame | None = None
        self.repair: Repair | None = None
        self._saved: Path | None = None
        self._profile: Profile | None = None
        try:
            if options is not None and not self._withheld:
                self.comparison = compare(a, b, **options)
                self._culprits = self.comparison.culprits if layers else None
        except OptionError:
            raise
        except OnnxLabError as error:
            self.error = error

    def mend(self, target: Path) -> None:
        """Repair B, and save the result if it meets the target."""
        self.repair = repair(self._a, self._b, **self._options or {})
        if self.repair:
            self.repair.graph.save(target)
            self._saved = target

    def time(self) -> None:
        options = {name: value for name, value in (self._options or {}).items() if name in _TIMING}
        self._profile = profile(self._a, self._b, **options)

    def print_repair(self, printer: Printer) -> None:
        if (found := self.repair) is None:
            return
        saved = f"Saved as {naming.discreet(self._saved)}." if self._saved else "Nothing was saved."
        printer.say(
            "Repaired" if found else "Not repaired", f"{found.reason} {saved}", "good" if found else "bad"
        )
        if len(found.restored):
            printer.show("Restored", found.restored, 20)

    def print_profile(self, printer: Printer) -> None:
        if (found := self._profile) is not None:
            printer.say("Speed", found.reason, "neutral")
            printer.show("Whole runs", found.summary, 2)
            printer.show("Largest changes in time", found.regions, 10)

    def print(self, printer: Printer, structure: bool, detail: bool) -> None:
        def show(title: str, table: pd.DataFrame, limit: int = 20) -> None:
            if len(table):
                printer.show(title, table, 200 if detail else limit)

        if structure:
            if self._withheld and self.diff.same_graph:
                printer.say("Same structure", "no difference in what could be compared.", "neutral")
            else:
                printer.say(*headline(self.diff), "good" if self.diff.same_graph else "warn")
            show("Summary", self.diff.summary)
            show("Changes", self.diff.changes[["count", "kind"]])
            for title, table in structure_report.differences(self.diff, full=detail):
                if detail or len(table) <= 10:
                    show(title, table)
            for side, row in self.diff.validity.iterrows():
                if not row.valid:
                    printer.say(f"{str(side).upper()} fails the checker", row.message, "warn")
        if self._withheld:
            printer.say("Not compared", self._withheld, "warn")
        if (comparison := self.comparison) is None:
            return
        printer.say(
            comparison.verdict.capitalize(), comparison.reason, numerics_report.TONES[comparison.verdict]
        )
        show("Outputs", numerics_report.brief_outputs(comparison.outputs))
        show("Scores", comparison.scores)
        edges = comparison.edges
        show("Edges", edges if detail else edges[edges.status.isin(["differs", "warning"])])
        if detail:
            show("Inputs", comparison.inputs)
        if self._culprits is not None and self._culprits.empty:
            printer.say("No culprit", "no layer adds error beyond rounding.", "neutral")
        elif self._culprits is not None:
            table = numerics_report.brief_layers(self._culprits)
            show("Culprits", table.drop(columns=["name_b", "max_abs"], errors="ignore"), 10)
        for note in comparison.notes:
            printer.say("Note", note, "neutral")

    def as_json(self) -> str:
        result, comparison = self.diff, self.comparison
        fields: dict[str, Any] = {"a": str(self._a.path), "b": str(self._b.path)}
        fields |= {name: getattr(result, name) for name in ("identical", "same_graph", "score")}
        fields |= {name: getattr(result, name).to_dict("index") for name in ("summary", "validity")}
        fields["changes"] = result.changes
        for name in ("verdict", "reason", "outputs", "inputs", "notes"):
            fields[name] = getattr(comparison, name, None)
        fields |= {"culprits": self._culprits, "error": self.error and str(self.error)}
        if self._withheld:
            fields |= {
                "identical": False,
                "same_graph": result.same_graph and None,
                "notes": [self._withheld],
            }
        fields["changed_blocks"] = result.outline.changed_blocks
        fields |= {name: getattr(comparison, name, None) for name in ("tolerances", "edges", "scores")}
        fields["repair"] = fields["profile"] = None
        if (mended := self.repair) is not None:
            fields["repair"] = {"passes": bool(mended), "saved": self._saved and str(self._saved)}
            fields["repair"] |= {name: getattr(mended, name) for name in ("reason", "restored", "steps")}
        if self._profile is not None:
            fields["profile"] = {
                name: getattr(self._profile, name) for name in ("reason", "summary", "regions")
            }
        return json.dumps(_jsonable(fields), indent=2)

    def write_html(self, path: str) -> None:
        parts = (
            [html.verdict("Not run", naming.without_folders(str(self.error)), "warn")] if self.error else []
        )
        if self._withheld:
            parts.append(html.verdict("Not compared", self._withheld, "warn"))
        if self.comparison is not None:
            subject = self.comparison.subject
            parts.append(numerics_report.as_html(self.comparison.summarize(), full=True))
        else:
            subject = Subject.of(self._a, self._b, self._options or {})
        parts += [html.Html(each._repr_html_()) for each in (self.repair, self._profile) if each is not None]
        parts.append(structure_report.as_html(self.diff, full=True))
        parts.append(subject.as_html("diff" if self._options is None else "compare"))
        html.page(subject.title, html.join(*parts), path)


def _about_withheld(*models: Model) -> str:
    """What must be said if git handed over no data file; empty otherwise."""
    most = max(sum(weights.is_withheld(tensor) for tensor, _ in walk.tensors(each.proto)) for each in models)
    if not most:
        return ""
    return (
        f"the values of {count(most, 'weight')} in a separate data file, which git does not hand over. "
        "They may differ, and no model was run. Check out both versions, and give them to onnxdiff."
    )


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

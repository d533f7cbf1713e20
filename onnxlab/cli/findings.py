"""All that the command finds out: as the parts of a report, as a page and as JSON."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from onnxlab.comparing import Comparison, compare
from onnxlab.comparing.subject import Subject
from onnxlab.diffing import diff
from onnxlab.diffing import report as diff_report
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.graph import Model, walk
from onnxlab.graph.storage import weights
from onnxlab.profiling import Profile, profile
from onnxlab.profiling.result import FEEDING
from onnxlab.repairing import Repair, repair
from onnxlab.views import html, naming
from onnxlab.views.report import (
    Part,
    Remark,
    Sentence,
    as_html,
    describe,
)
from onnxlab.wording import count

_TIMING = (*FEEDING, "runtime_a", "runtime_b")


class Findings:
    """With `options` None the models do not run. If they cannot, `error` says why and the diff stands."""

    def __init__(self, a: Model, b: Model, options: dict[str, Any] | None, layers: bool) -> None:
        self._a, self._b, self._options = a, b, options
        self.diff, self._withheld = diff(a, b), _about_withheld(a, b)
        self.comparison: Comparison | None = None
        self.error: OnnxLabError | None = None
        self._culprits: pd.DataFrame | None = None
        self._divergences: pd.DataFrame | None = None
        self.repair: Repair | None = None
        self._saved: Path | None = None
        self._profile: Profile | None = None
        self._minimized: str | None = None  # the folder of the bug report
        try:
            if options is not None and not self._withheld:
                self.comparison = compare(a, b, **options)
                self._divergences = self.comparison.divergences  # This lets B write its own text.
                self._culprits = self.comparison.culprits if layers else None
        except OptionError:
            raise
        except OnnxLabError as error:
            self.error = error

    def mend(self, target: Path, requantize: bool, holdout: float | None) -> None:
        """Repair B, and save the result if it meets the target."""
        self.repair = repair(self._a, self._b, requantize=requantize, holdout=holdout, **self._options or {})
        if self.repair:
            self.repair.graph.save(target)
            self._saved = target

    def minimize(self, folder: str, keep_weights: bool) -> None:
        """If that cannot be done, `error` says why, and the verdict stands."""
        if self.comparison is not None and self.comparison.verdict == "mismatch":
            try:
                self.comparison.minimize(folder, keep_weights)
                self._minimized = folder
            except OnnxLabError as error:
                self.error = type(error)(str(error).replace("keep_weights=True", "--keep-weights"))

    def time(self) -> None:
        options = {name: value for name, value in (self._options or {}).items() if name in _TIMING}
        self._profile = profile(self._a, self._b, **options)

    def structure(self, full: bool, with_rules: bool = False) -> Iterator[Part]:
        may_run = self._options is not None and not self._withheld
        headline, *rest = diff_report.parts(self.diff, full, with_rules=may_run and (full or with_rules))
        if self._withheld and self.diff.same_graph:
            headline = Sentence("Same structure", "no difference in what could be compared.")
        yield from (headline, *rest)
        if not full:  # A full report has them already.
            yield from diff_report.checker_failures(self.diff)

    def verdict(self, full: bool) -> Iterator[Part]:
        if self._withheld:
            yield Sentence("Not compared", self._withheld, "warn")
        if self.comparison is not None:
            yield from describe(self.comparison, full)

    def speed_and_repair(self, full: bool) -> Iterator[Part]:
        if self._minimized:
            yield Remark(f"A minimal bug report is in {naming.discreet(Path(self._minimized).absolute())}.")
        if self._profile is not None:
            yield from describe(self._profile, full)
        if self.repair is not None:
            yield from describe(self.repair, full)
            yield Remark(f"Saved as {naming.discreet(self._saved)}." if self._saved else "Nothing was saved.")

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
        fields["boxes"] = getattr(comparison, "boxes", None)
        fields |= {"steps": getattr(comparison, "steps", None), "divergences": self._divergences}
        fields["repair"] = fields["profile"] = None
        if (mended := self.repair) is not None:
            fields["repair"] = {"passes": bool(mended), "saved": self._saved and str(self._saved)}
            fields["repair"] |= {name: getattr(mended, name) for name in ("reason", "restored", "steps")}
        if self._profile is not None:
            fields["profile"] = {
                name: getattr(self._profile, name) for name in ("reason", "summary", "regions")
            }
        fields["minimized"] = self._minimized
        return json.dumps(jsonable(fields), indent=2)

    def write_html(self, path: str) -> None:
        if self.comparison is None:
            subject = Subject.of(self._a, self._b, self._options or {})
        else:
            subject = self.comparison.subject
        parts = [
            *self.verdict(full=True),
            *self.speed_and_repair(full=True),
            *self.structure(full=True),
            subject.reproduction("diff" if self._options is None else "compare"),
        ]
        if self.error:
            parts.insert(0, Sentence("Not run", naming.without_folders(str(self.error)), "warn"))
        html.page(subject.title, as_html(parts, full=True), path)


def _about_withheld(*models: Model) -> str:
    """What must be said if git handed over no data file; empty otherwise."""
    most = max(sum(weights.is_withheld(tensor) for tensor, _ in walk.tensors(each.proto)) for each in models)
    if not most:
        return ""
    return (
        f"the values of {count(most, 'weight')} in a separate data file, which git does not hand over. "
        "They may differ, and no model was run. Check out both versions, and give them to onnxdiff."
    )


def jsonable(value: Any) -> Any:
    """Strict JSON has no NaN or infinity: the first becomes null, the second the text "inf"."""
    if isinstance(value, pd.DataFrame):
        return jsonable(value.to_dict("records"))
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return None if value is pd.NA else value

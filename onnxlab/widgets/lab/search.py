"""What a pattern's text comes to on one model, and how that reads."""

import warnings
from functools import cached_property

import networkx as nx
import pandas as pd

from onnxlab.errors import OnnxLabError, PatternError
from onnxlab.graph import Model
from onnxlab.graph.names import find_nodes
from onnxlab.graph.picture import neighbourhood
from onnxlab.patterns import Pattern, Rewrite, rewrite
from onnxlab.views import html
from onnxlab.widgets.common.table import without_blanks
from onnxlab.wording import count


class Search:
    def __init__(self, model: Model, text: str, applied: Rewrite | None) -> None:
        """`applied` is the rewrite that made the model, if this text was its rule."""
        with warnings.catch_warnings(action="ignore"):  # they are shown in place
            self.pattern = Pattern(text)
        self.model, self.matches = model, self.pattern.find(model)
        self._applied = None if self.matches else applied

    @cached_property
    def table(self) -> pd.DataFrame:
        """The matches or, failing those, the near misses."""
        if self.matches:
            table = self.matches.to_frame()
            alike = len(set(table.ops)) == 1  # the picture shows them
            return without_blanks(table.drop(columns=["nodes", "ops"] if alike else "nodes"))
        return pd.DataFrame() if self._applied else without_blanks(self._explained[~self._is_count])

    @property
    def report(self) -> html.Html:
        found = count(len(self.matches), "match", "matches")
        hints = [html.verdict("Warning", warning, "warn") for warning in self.pattern.warnings]
        if self.matches:
            return html.join(html.verdict(found, f"in {self.model.name}", "good"), *hints)
        if self._applied:
            return html.verdict(found, "left: the rule has been applied.", "neutral")
        lines, counts = self.pattern.text.split("\n"), self._explained[self._is_count]
        funnel = (
            f"{reason.split()[0]:>5}  {lines[line - 1].strip()}"
            for line, reason in zip(counts.line, counts.reason, strict=True)
        )
        banner = html.verdict(found, "Candidates left after each line, and near misses:", "warn")
        return html.join(banner, *hints, html.code("\n".join(funnel)))

    def picture(self, row: int) -> tuple[nx.DiGraph, str] | None:
        """A row of the table in its neighbourhood, and a caption."""
        if self.matches:
            return self.matches.to_networkx(row), f"Match {row}"
        if self._applied:
            return self._applied.to_networkx(), "Where match 0 was"
        if row < len(self._explained) and pd.notna(node := self._explained.node[row]) and node:
            graph = neighbourhood(self.model, find_nodes(self.model, node), "near miss")
            return graph, f"Near miss on line {self._explained.line[row]}"
        return None

    @property
    def preview(self) -> Rewrite | None:
        """The rewrite, if this is a rule that replaces something."""
        result = self._rewritten
        return result if isinstance(result, Rewrite) and result.count else None

    @property
    def outlook(self) -> html.Html:
        """What applying the rule would do."""
        if (result := self._rewritten) is None:
            return html.Html()
        if isinstance(result, OnnxLabError):
            return html.verdict("Cannot rewrite", str(result), "bad")
        skipped, found = result.skipped, count(result.count, "match", "matches")
        text = f"{found} would be replaced, and {len(skipped):,} skipped."
        banner = html.verdict("Preview", text, "warn" if len(skipped) else "neutral")
        return html.join(banner, html.table(without_blanks(skipped), 5) if len(skipped) else "")

    @cached_property
    def _rewritten(self) -> Rewrite | OnnxLabError | None:
        try:
            return rewrite(self.model, self.pattern) if self.pattern.is_rule and self.matches else None
        except OnnxLabError as error:
            return error.with_traceback(None)

    @cached_property
    def _explained(self) -> pd.DataFrame:
        return self.pattern.explain(self.model)

    @property
    def _is_count(self) -> pd.Series:
        return self._explained.node.isna() & self._explained.reason.str.match(r"[\d,]+ candidate")


def mistake(error: PatternError) -> html.Html:
    """The error, then its line with a mark under the place."""
    message, _, excerpt = str(error).partition("\n")
    return html.join(html.verdict("Pattern error", message, "bad"), html.code(excerpt) if excerpt else "")

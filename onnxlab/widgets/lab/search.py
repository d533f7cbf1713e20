"""What a pattern's text comes to on one model, and how that reads."""

import warnings
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import networkx as nx
import pandas as pd

from onnxlab.errors import OnnxLabError, PatternError
from onnxlab.graph import Model
from onnxlab.graph.names import find_scope
from onnxlab.graph.picture import key_of, neighbourhood
from onnxlab.patterns import Pattern, Rewrite, rewrite
from onnxlab.views import html
from onnxlab.widgets.common.elements import problem
from onnxlab.widgets.common.table import without_blanks
from onnxlab.wording import count


class Shown(NamedTuple):
    """A picture, and the key of the node in it that is to be brought on screen."""

    graph: nx.DiGraph
    caption: str
    focus: str | None = None


class Search:
    """One text on one model. What it takes time to work out is kept."""

    def __init__(self, model: Model, text: str, applied: Rewrite | None) -> None:
        """`applied` is the rewrite that made the model, if this text was its rule."""
        with warnings.catch_warnings(action="ignore"):  # they are shown in place
            self.pattern = Pattern(text)
        self.model, self.matches, self.applied = model, self.pattern.find(model), applied

    @cached_property
    def table(self) -> pd.DataFrame:
        """The matches or, failing those, the near misses."""
        if self.matches:
            alike = len(set(self._matched.ops)) == 1  # the picture shows them
            return without_blanks(self._matched.drop(columns=["nodes", "ops"] if alike else "nodes"))
        if self.applied:
            return pd.DataFrame()
        return without_blanks(self._explained[self._explained.survivors.isna()])

    @cached_property
    def keys(self) -> list[str]:
        """For each match, the map's key of its last node."""
        return list(map(key_of, self._matched.node, self._matched.scope))

    @property
    def report(self) -> html.Html:
        found = count(len(self.matches), "match", "matches")
        hints = [html.verdict("Warning", warning, "warn") for warning in self.pattern.warnings]
        if self.applied:
            return html.verdict(found, "left: the rule has been applied.", "neutral")
        if self.matches:
            return html.join(html.verdict(found, f"in {self.model.name}", "good"), *hints)
        lines, counts = self.pattern.text.split("\n"), self._explained.dropna(subset="survivors")
        funnel = (
            f"{line:>4} {survivors:>6,}  {lines[line - 1].strip()}"
            for line, survivors in zip(counts.line, counts.survivors, strict=True)
        )
        rules = self._rule_of(len(lines)) + 1
        which = f" of the closest of {rules:,} rules" if rules > 1 else ""
        banner = html.verdict(found, f"Candidates left after each line{which}, and near misses:", "warn")
        return html.join(banner, *hints, html.code("\n".join(["line   left", *funnel])))

    def row_of(self, nodes: Collection[str], scope: str) -> int:
        """The match that has the most of these nodes."""
        wanted, table = set(nodes), self._matched
        shared = [
            len(wanted.intersection(each)) * (at == scope)
            for each, at in zip(table.nodes, table.scope, strict=True)
        ]
        return shared.index(max(shared)) if shared else 0

    def picture(self, row: int) -> Shown | None:
        """A row of the table in its neighbourhood."""
        if self.matches:
            return Shown(self.matches.to_networkx(row), f"Match {row}")
        if self.applied:
            return Shown(self.applied.to_networkx(), "Where match 0 was")
        if row >= len(self._explained) or pd.isna((miss := self._explained.iloc[row]).node) or not miss.node:
            return None
        node = find_scope(self.model, miss.scope).producers[miss.node]
        caption = f"Near miss on line {miss.line}" + f", in {miss.scope}" * bool(miss.scope)
        return Shown(neighbourhood(self.model, [node], "near miss"), caption, key_of(miss.node, miss.scope))

    @property
    def preview(self) -> Rewrite | None:
        """The rewrite, if this is a rule that replaces something."""
        result = self._rewritten
        return result if isinstance(result, Rewrite) and result.count else None

    @property
    def needs_opset(self) -> int | None:
        """The later opset without which some matches are skipped."""
        return self._rewritten.needs_opset if isinstance(self._rewritten, Rewrite) else None

    @property
    def outlook(self) -> html.Html:
        """What applying the rule would do."""
        if (result := self._rewritten) is None:
            return html.Html()
        if isinstance(result, OnnxLabError):
            return problem(result, "Cannot rewrite")
        skipped, found = result.skipped, count(result.count, "match", "matches")
        text = f"{found} would be replaced, and {len(skipped):,} skipped."
        banner = html.verdict("Preview", text, "warn" if len(skipped) else "neutral")
        losses = (html.verdict("Warning", warning, "warn") for warning in result.warnings)
        reasons = html.table(without_blanks(skipped), 200)
        listing = html.section("Skipped", reasons, open=len(skipped) <= 5) if len(skipped) else ""
        return html.join(banner, *losses, listing)

    @cached_property
    def _rewritten(self) -> Rewrite | OnnxLabError | None:
        # A rule that matches its own result is not offered again. Checking it against itself would hide
        # the verdict on what it did.
        if self.applied or not (self.pattern.is_rule and self.matches):
            return None
        try:
            with warnings.catch_warnings(action="ignore"):  # they are shown in place
                return rewrite(self.model, self.pattern)
        except OnnxLabError as error:
            return error.with_traceback(None)

    @cached_property
    def _explained(self) -> pd.DataFrame:
        """Of several rules, only the one that has candidates for the most lines."""
        table = self.pattern.explain(self.model)
        rules = table.line.map(self._rule_of)
        closest = table.survivors.fillna(0).gt(0).groupby(rules).sum().idxmax()
        return table[rules == closest].reset_index(drop=True)

    def _rule_of(self, line: int) -> int:
        """Which of the text's rules a line belongs to, from 0."""
        return sum(each.lstrip().startswith("---") for each in self.pattern.text.split("\n")[:line])

    @cached_property
    def _matched(self) -> pd.DataFrame:
        return self.matches.to_frame()


def mistake(error: PatternError) -> html.Html:
    """The error, then its line with a mark under the place."""
    message, _, excerpt = str(error).partition("\n")
    return html.join(html.verdict("Pattern error", message, "bad"), html.code(excerpt) if excerpt else "")

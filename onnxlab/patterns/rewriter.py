"""`rewrite`: replace what a pattern matches."""

from functools import cached_property
from typing import TYPE_CHECKING

from onnx import NodeProto

from onnxlab.errors import OptionError, RewriteError
from onnxlab.graph import Graph, Model, ModelLike, Node, as_model, picture
from onnxlab.graph.names import detached
from onnxlab.patterns import passes
from onnxlab.patterns.matches import checked_index, without_empty_scope
from onnxlab.patterns.pattern import Pattern
from onnxlab.views import html, text
from onnxlab.views.tables import frame
from onnxlab.wording import count

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

COLUMNS = {"match": "int64", "node": "string", "scope": "string", "reason": "string"}
_GROWTH, _SMALL_MODEL = 10, 1000  # repeating may multiply the nodes by ten, counting from at least a thousand


def rewrite(
    model: ModelLike,
    rule: str | Pattern,
    replacement: passes.Replacement | None = None,
    *,
    repeat: bool = False,
    max_passes: int = 100,
) -> "Rewrite":
    """Apply rules, or a pattern and a function, to a copy of the model.

    The function takes a match and returns new `NodeProto`s and `TensorProto`s that redefine outputs of the
    matched nodes, or None to decline. With `repeat`, passes follow until one replaces nothing.
    """
    pattern = rule if isinstance(rule, Pattern) else Pattern(rule)
    if pattern.is_rule and replacement is not None:
        raise OptionError("The text has '=>' and a replacement was given too. Leave one of them out.")
    if not pattern.is_rule and not callable(replacement):
        raise RewriteError("This is a pattern, not a rule. Add '=>' and a right side, or pass a function.")
    before = as_model(model)
    first, outcomes = after, latest = passes.run(before, pattern._rules, replacement)
    count, done, largest = _applied(outcomes), 1, _GROWTH * max(_size(before), _SMALL_MODEL)
    while repeat and _applied(latest):
        after, latest = passes.run(after, pattern._rules, replacement, again=True)
        count, done = count + _applied(latest), done + 1
        if _applied(latest) and (done > max_passes or _size(after) > largest):
            raise RewriteError(
                f"The rules still match after {done - 1} passes, and the model has {_size(after):,} nodes. "
                "Make sure that a right side does not match again, or raise max_passes."
            )
    return Rewrite(before, after, count, latest, (first, outcomes))


def _applied(outcomes: list[passes.Outcome]) -> int:
    return sum(not outcome.reason for outcome in outcomes)


def _size(model: Model) -> int:
    return sum(len(scope.nodes) for scope in model.scopes)


class Rewrite:
    """A rewritten model. Matches are numbered as `Pattern.find` numbers them."""

    def __init__(
        self,
        before: Model,
        after: Model,
        count: int,
        last_pass: list[passes.Outcome],
        first_pass: tuple[Model, list[passes.Outcome]],
    ) -> None:
        self._before, self._after, self._count = before, after, count
        self._last_pass, self._first_pass = last_pass, first_pass

    @cached_property
    def graph(self) -> Graph:
        return Graph(self._after)

    @property
    def count(self) -> int:
        """How many matches were replaced."""
        return self._count

    @property
    def skipped(self) -> "pd.DataFrame":
        """The matches that the last pass left alone: match, node, scope and reason."""
        rows = (
            (index, outcome.found.nodes[-1].id, outcome.found.nodes[-1].scope.path, outcome.reason)
            for index, outcome in enumerate(self._last_pass)
            if outcome.reason
        )
        return frame(rows, COLUMNS)

    def new_nodes(self, i: int) -> list[NodeProto]:
        """The nodes that the first pass put in for match `i`; none for a bypass or a skipped match."""
        return [detached(node) for node in self._place(i)[0]]

    def to_networkx(self, i: int = 0) -> "nx.DiGraph":
        """The place of match `i` after the first pass, to set beside `Matches.to_networkx(i)`."""
        added, around = self._place(i)
        return picture.neighbourhood(self._first_pass[0], added or around, "added" if added else "same")

    def _place(self, i: int) -> tuple[list[Node], list[Node]]:
        """The nodes that were put in, and the nodes that are now where the match was."""
        model, outcomes = self._first_pass
        outcome = outcomes[checked_index(i, len(outcomes))]
        old = outcome.found.nodes
        scope = next((scope for scope in model.scopes if scope.path == old[0].scope.path), None)
        if scope is None:
            return [], []
        applied = outcome.change if not outcome.reason else None
        defined = applied.defined if applied else []
        added = [scope.producers[name] for name in defined if name in scope.producers]
        if applied:  # a bypass may hand an output's name to an old node
            ops = {node.op_type for node in applied.nodes}
            added = [node for node in dict.fromkeys(added) if node.op in ops]
        readers = [r for node in old for name in node.outputs for r in node.scope.consumers.get(name, ())]
        names = (node.id for node in (*old, *(readers if applied else ())))
        return added, list(dict.fromkeys(scope.producers[name] for name in names if name in scope.producers))

    def _headline(self) -> tuple[str, str]:
        skipped = sum(bool(outcome.reason) for outcome in self._last_pass)
        sizes = f"in {self._before.name}: {_size(self._before):,} → {_size(self._after):,} nodes"
        return f"{count(self.count, 'match', 'matches')} replaced", f"{sizes}, {skipped:,} skipped"

    def __repr__(self) -> str:
        headline, skipped = text.plain(" ".join(self._headline())), without_empty_scope(self.skipped)
        return f"{headline}\n{text.table(skipped, 5)}" if len(skipped) else headline

    def _repr_html_(self) -> str:
        skipped = without_empty_scope(self.skipped)
        banner = html.verdict(*self._headline(), "good" if self.count and not len(skipped) else "warn")
        return html.join(banner, html.section("Skipped", html.table(skipped, 10)) if len(skipped) else "")

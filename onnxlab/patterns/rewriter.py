"""`rewrite`: replace what a pattern matches."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from onnx import NodeProto

from onnxlab.errors import OptionError, RewriteError
from onnxlab.graph import Graph, Model, ModelLike, Node, Scope, as_model, picture
from onnxlab.graph.editing.upgrade import upgrade as upgraded
from onnxlab.graph.names import detached
from onnxlab.patterns.language import parser
from onnxlab.patterns.matches import checked_index, without_empty_scope
from onnxlab.patterns.pattern import Pattern
from onnxlab.patterns.rewriting import inheriting, passes
from onnxlab.views.report import (
    Part,
    Reported,
    Section,
    Sentence,
    Table,
)
from onnxlab.views.tables import frame
from onnxlab.wording import count, plain

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

COLUMNS = {"match": "int64", "node": "string", "scope": "string", "reason": "string"}
_GROWTH, _SMALL_MODEL = 10, 1000  # repeating may multiply the nodes by ten, counting from at least a thousand


def rewrite(
    model: ModelLike,
    rule: str | Pattern,
    replacement: passes.Function | None = None,
    *,
    repeat: bool = False,
    max_passes: int = 100,
    upgrade: bool = False,
) -> "Rewrite":
    """Replace what a pattern matches, in a copy of the model.

    It warns if a node is made anew and loses an attribute that was not at its default.

    Args:
        model: A path, a `ModelProto`, a `Graph` or any other model argument.
        rule: Text with `=>`, such as one of `onnxlab.rules`, or else a pattern for `replacement`.
        replacement: A function that takes a match. It returns the `NodeProto`s and `TensorProto`s that
            redefine outputs of the matched nodes, or None to leave the match alone.
        repeat: Run passes until one replaces nothing.
        max_passes: The most passes that `repeat` may take.
        upgrade: If the new nodes need a later opset, move the model to it first.

    Raises:
        PatternError: The text is malformed.
        RewriteError: The result would be invalid, or the rules never stop matching.
        ModelError: The model cannot be read, or cannot be upgraded.

    Example:
        >>> result = rewrite("model.onnx", "y = Pow(x, 2)\\n=>\\ny = Mul(x, x)")
        >>> result.graph.save("rewritten.onnx")
    """
    pattern = rule if isinstance(rule, Pattern) else Pattern(rule)
    if pattern.is_rule and replacement is not None:
        raise OptionError("The text has '=>' and a replacement was given too. Leave one of them out.")
    if not pattern.is_rule and not callable(replacement):
        raise RewriteError("This is a pattern, not a rule. Add '=>' and a right side, or pass a function.")
    rules = parser.parse(pattern.text)

    def run(model: Model, again: bool) -> passes.Pass:
        done = passes.run(model, rules, replacement, again)
        # Only the first node of a right side that needs a later opset is reported, so another may follow.
        while upgrade and done.needs_opset > done.before.opsets.get("", 0):
            done = passes.run(upgraded(model, done.needs_opset), rules, replacement, again)
        return done

    before = as_model(model)
    first = last = run(before, again=False)
    total, number, lost = first.count, 1, _losses(first)
    largest = _GROWTH * max(_size(before), _SMALL_MODEL)
    while repeat and last.count:
        last = run(last.after, again=True)
        total, number, lost = total + last.count, number + 1, lost or _losses(last)
        if last.count and (number > max_passes or _size(last.after) > largest):
            raise RewriteError(
                f"The rules still match after {number - 1} passes, and the model has {_size(last.after):,} "
                "nodes. Make sure that a right side does not match again, or raise max_passes."
            )
    for message in lost:
        warnings.warn(message, stacklevel=2)
    return Rewrite(before, first, last, total, lost)


def _losses(done: passes.Pass) -> tuple[str, ...]:
    """One warning for each operator and set of attributes that are lost."""
    found: dict[tuple[str, ...], str] = {}
    for outcome in done.outcomes:
        if outcome.replacement:
            for loss in inheriting.losses(outcome.found, outcome.replacement.change.nodes):
                found.setdefault((loss.node.op, *loss.attributes), loss.message)
    return tuple(found.values())


def _size(model: Model) -> int:
    return sum(len(scope.nodes) for scope in model.scopes)


class Rewrite(Reported):
    """A rewritten model, as `rewrite` returns it. Matches are numbered as `Pattern.find` numbers them."""

    def __init__(
        self, before: Model, first: passes.Pass, last: passes.Pass, count: int, warnings: tuple[str, ...]
    ) -> None:
        self._before, self._first, self._last = before, first, last
        self._count, self._warnings = count, warnings

    @cached_property
    def graph(self) -> Graph:
        """The new model."""
        return Graph(self._last.after)

    @property
    def count(self) -> int:
        """How many matches were replaced."""
        return self._count

    @property
    def warnings(self) -> tuple[str, ...]:
        """A message for each kind of node that was made anew and lost an attribute."""
        return self._warnings

    @property
    def needs_opset(self) -> int | None:
        """The opset that skipped matches need, and that `upgrade=True` would move to; None if none does."""
        return self._last.needs_opset or None

    @property
    def skipped(self) -> "pd.DataFrame":
        """The matches that the last pass left alone: match, node, scope and reason."""
        rows = (
            (index, outcome.found.nodes[-1].id, outcome.found.nodes[-1].scope.path, plain(outcome.reason))
            for index, outcome in enumerate(self._last.outcomes)
            if outcome.reason
        )
        return frame(rows, COLUMNS)

    def new_nodes(self, i: int) -> list[NodeProto]:
        """The nodes that the first pass put in for match `i`; none for a bypass or a skipped match.

        Raises:
            OptionError: There is no such match.

        Example:
            >>> [node.op_type for node in result.new_nodes(0)]
            ['Mul']
        """
        added, _ = self._place(i)
        return [detached(node) for node in added]

    def to_networkx(self, i: int = 0) -> "nx.DiGraph":
        """The place of match `i` after the first pass, to set beside `Matches.to_networkx(i)`.

        Raises:
            OptionError: There is no such match.
        """
        added, around = self._place(i)
        return picture.neighbourhood(self._first.after, added or around, "added" if added else "same")

    def _place(self, i: int) -> tuple[list[Node], list[Node]]:
        """The nodes that were put in, and the nodes that are now where the match was."""
        outcome = self._first.outcomes[checked_index(i, len(self._first.outcomes))]
        old = list(outcome.found.nodes)
        scope = next((scope for scope in self._first.after.scopes if scope.path == old[0].scope.path), None)
        if scope is None:
            return [], []
        added = []
        if outcome.replacement:
            change = outcome.replacement.change
            # A bypass may hand an output's name to an old node, which its operator gives away.
            ops = {node.op_type for node in change.nodes}
            added = [node for node in _producers(scope, change.defined) if node.op in ops]
            old += [
                consumer
                for node in old
                for name in node.outputs
                for consumer in node.scope.consumers.get(name, ())
            ]
        return added, _producers(scope, [node.id for node in old])

    def _describe(self, full: bool) -> Iterator[Part]:
        skipped = without_empty_scope(self.skipped)
        yield Sentence(
            f"{count(self.count, 'match', 'matches')} replaced in {self._before.name}",
            f"{_size(self._before):,} → {_size(self._last.after):,} nodes, {len(skipped):,} skipped",
            "good" if self.count and skipped.empty else "warn",
        )
        yield from (Sentence("An attribute was lost", message, "warn") for message in self.warnings)
        yield Section.of_table("Skipped", Table(skipped, 10))

    def _title(self) -> str:
        return f"Rewrite of {self._before.name}"


def _producers(scope: Scope, names: list[str]) -> list[Node]:
    return list(dict.fromkeys(scope.producers[name] for name in names if name in scope.producers))

"""The edges that the graphs point to. Because something in a graph provides for them, they count as real."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.graph.ports import Port
from onnxlab.inputs import constraints
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.search import tracing
from onnxlab.verdict.search.edge_cases import (
    Attempt,
    Change,
    EdgeCase,
    each,
    filled,
    literal,
    scaled,
    sprinkled,
)
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import guards, operands, sizes
from onnxlab.verdict.search.strategies.operands import Aim
from onnxlab.verdict.search.tracing import Endpoint, Wish
from onnxlab.wording import quote

_MOST_ATTEMPTS = 24  # for one edge
_MOST_GUESSED_DIMS = 3
_RARITY = 16  # One in so many elements is taken to be counted.
_LARGEST_COUNT = 5000  # for an input that sets a size, or how long a loop runs
_NARROW = 70_000  # Only for types that end below this are sizes and floats made too large on purpose.
_HUGE = 2048  # From here on, float16 does not even hold every integer.
_EXTREME = {"large values", "large integers", "small values", "infinity"}
_CLAUSES = {
    "NaN": "there is NaN in {0}",
    "infinity": "there is an infinity in {0}",
    "large values": "there are large values in {0}",
    "large integers": "there are large integers in {0}",
    "small values": "there are only tiny values in {0}",
    "rounding": "there are exact halves, or other values on a step of rounding, in {0}",
    "index −1": "there is an index of −1 in {0}",
}


class Targeting:
    """Turns the aims of nodes into edges. With one graph, or with equal ones, any node may be at fault."""

    def __init__(self, space: InputSpace, changes: Changes) -> None:
        self._space, self._changes = space, changes
        self._tried: set[object] = set()
        self._influenced = {model: self._by_floats(model) for model in space.models}

    def edges(self) -> Iterator[EdgeCase]:
        """One edge of each name. What the changed nodes ask for comes first."""
        found: dict[str, EdgeCase] = {}
        for edge in (*guards.edges(self._space, self._changes, self.changed), *self._from_aims()):
            if edge.attempts and (earlier := found.setdefault(edge.name, edge)) is not edge:
                attempts = [*earlier.attempts, *edge.attempts][:_MOST_ATTEMPTS]
                found[edge.name] = EdgeCase(
                    edge.name, earlier.why, attempts, earlier.standing, earlier.is_extreme
                )
        return iter(found.values())

    @cached_property
    def changed(self) -> dict[Node, Model]:
        """The nodes of the changed regions, and their consumers, whose operands may mean something new."""
        everything = {node: model for model in self._space.models for node in model.nodes}
        if not self._changes.regions:
            return everything
        inside = [node for region in self._changes.regions for node in region.a + region.b]
        consumers = [
            r
            for node in inside
            for name in node.outputs
            for r, _ in uses.consumers(everything[node], node.scope, name)
        ]
        partners = [self._changes.partner[node] for node in consumers if node in self._changes.partner]
        return {node: everything[node] for node in (*inside, *consumers, *partners)}

    def reads_floats(self, model: Model, node: Node, position: int) -> bool:
        """Whether an operand depends on the values of a float input."""
        name = node.inputs[position] if position < len(node.inputs) else ""
        return (node.scope.home(name), name) in self._influenced[model]

    def _by_floats(self, model: Model) -> set[flow.Value]:
        floats = set(self._space.ports("float"))
        names = (name for name in model.fed_inputs if self._space.port(model, name) in floats)
        return flow.downstream(model, ((model.main, name) for name in names))

    def _from_aims(self) -> Iterator[EdgeCase]:
        for node, model in self.changed.items():
            # Asking a Cast takes type inference, which is slow, and only a free integer can be made huge.
            may_overflow = self._space.ports("integer") or operands.casts_narrowly(node)
            casts = operands.of_cast(model, node) if may_overflow else ()
            for aim in (*operands.of_any_node(model, node), *operands.of_changed_node(model, node), *casts):
                yield self._edge(model, node, aim, is_changed=True)
        for model in self._space.models:
            for node in (node for node in model.nodes if node not in self.changed):
                yield from (self._edge(model, node, aim, False) for aim in operands.of_any_node(model, node))

    def _edge(self, model: Model, node: Node, aim: Aim, is_changed: bool) -> EdgeCase:
        sources = tracing.trace(model, node, aim.position, aim.values)
        attempts: list[Attempt] = []
        for source in sources:
            port = self._space.port(model, source.name or "") if source.kind == "input" else None
            if port and port in self._space.ports("mask", "flags") and source.wish.spread == "sum":
                attempts += self._token_counts(node, aim, port, source)
            elif port:
                attempts += self._values(node, aim, port, source.wish, is_changed)
            elif source.kind == "size":
                attempts += self._sizes(node, aim, source)
            elif source.wish.spread == "sum" and is_changed:  # A count needs many things to count.
                many = replace(source.wish, values=_RARITY * source.wish.values[:1])
                attempts += self._sizes(node, aim, Endpoint("size", None, many))
        # A long row is the more telling counterexample than a large batch.
        attempts.sort(key=lambda attempt: not attempt.sizes.keys().isdisjoint(self._space.dims("batch")))
        is_traced = sources and all(source.kind != "blocked" for source in sources)
        if (
            not is_traced
            and self.reads_floats(model, node, aim.position)
            and (is_changed or _steers(model, node))
        ):
            attempts += self._guesses(aim)
        is_huge = any(
            source.kind == "input" and (abs(source.wish.values) > _HUGE).any() for source in sources
        )
        is_extreme = aim.edge in _EXTREME or (aim.edge == "limits" and (is_huge or not is_traced))
        name = "values past a limit" if is_extreme and aim.edge == "limits" else aim.edge
        return EdgeCase(name, f"{node.op} {quote(node.id)} {aim.why}", attempts, is_extreme=is_extreme)

    def _is_new(self, *key: object) -> bool:
        """Layers repeat, and both models ask for much the same."""
        is_new = key not in self._tried
        self._tried.add(key)
        return is_new

    def _sizes(self, node: Node, aim: Aim, source: Endpoint) -> Iterator[Attempt]:
        if aim.edge not in ("limits", "large integers"):
            return
        space, dimensions = self._space, self._space.feeds.dimensions
        name = source.name and dimensions.main(source.name)
        if name in dimensions.roles and name not in dimensions.following():
            names = [name] if name in space.sizes else []
        else:
            names = (space.dims("other", "image", "audio") or list(space.sizes))[:_MOST_GUESSED_DIMS]
        # A size of 0 is only meant where that is the very thing that a node tests for or prevents.
        provides_for_empty = aim.values[0] == 0 or (aim.values[0] == 1 and node.op in _BELOW_ONE)
        values = source.wish.values[:1] if aim.edge == "large integers" else source.wish.values
        if aim.edge == "large integers" and not values.max() < _NARROW:
            return
        for size in sorted({int(size) for size in np.ceil(values[np.isfinite(values)])}):
            for name in names:
                # A decoder is never called without a token.
                may_be_empty = provides_for_empty and (dimensions.is_cache(name) or not dimensions.has_cache)
                if size >= (0 if may_be_empty else 1) and self._is_new(name, size):
                    yield Attempt(
                        f"{{0}} {{1}} {size:,}",
                        sizes={name: size},
                        beside=space.small_batch() if size > sizes.LONG else {},
                    )

    def _token_counts(self, node: Node, aim: Aim, mask: Port, source: Endpoint) -> Iterator[Attempt]:
        """A mask's sum is a count of tokens, which only a longer input can raise."""
        for attempt in self._sizes(node, aim, source._replace(name=None)):
            when = f"a row of {{0}} has {max(attempt.sizes.values()):,} tokens"
            yield replace(attempt, when=when, changes={mask: filled(1)})

    def _values(self, node: Node, aim: Aim, port: Port, wish: Wish, is_changed: bool) -> list[Attempt]:
        space, values = self._space, wish.values.tolist()
        spec = space.feeds.specs[port]
        if spec.role not in _ROLES.get(aim.edge, ("float",)):
            return []
        if aim.edge == "large integers" and spec.role == "float":
            values = [value for value in values if abs(value) < _NARROW]
        if port in space.sizing:
            values = [value for value in values if abs(value) <= _LARGEST_COUNT]
        if not values or not self._is_new(port, repr(values), wish.spread, wish.count):
            return []
        if spec.role == "float" or wish.spread == "sum":
            at_limit = literal(f"is at or beside a limit ({node.op} {quote(node.id)} {aim.why})")
            when = _CLAUSES.get(aim.edge, f"a value of {{0}} {at_limit}")
            return each([port], when, *_changes(values, wish, aim, space.elements(port)))
        # Integers are tried one at a time, because A may reject some of them.
        is_habit = bool(spec.bounds) and all(bound.kind == "habit" for bound in spec.bounds)
        whole = (int(rounded(v)) for v in values for rounded in (np.floor, np.ceil) if np.isfinite(v))
        attempts = []
        for value in dict.fromkeys(whole):
            when = _CLAUSES.get(aim.edge, f"{{0}} holds {value:,}".replace("-", "−"))
            leaves_bounds = (is_changed and spec.role == "index" and bool(self._changes.regions)) or (
                is_habit and value > 0
            )
            change = filled(value) if wish.spread == "all" else sprinkled(value)
            room = self._room_for(port, value)
            room |= {
                name: wish.count
                for name in space.dims("other")
                if space.sizes[name] < wish.count <= _LARGEST_COUNT
            }
            attempts += each([port], when, change, leaves_bounds=leaves_bounds, beside=room)
        return attempts

    def _room_for(self, port: Port, value: int) -> dict[str, int]:
        """The sizes that let an input which holds lengths hold this one."""
        space, highs = self._space, {bound.high for bound in self._space.feeds.specs[port].bounds}
        named = {space.feeds.dimensions.main(high) for high in highs if isinstance(high, str)}
        names = space.dims("other", "audio") if constraints.LONGEST in highs else named & space.sizes.keys()
        return {name: value + 1 for name in names if space.sizes[name] <= value <= _LARGEST_COUNT}

    def _guesses(self, aim: Aim) -> Iterator[Attempt]:
        ports = self._space.free_ports("float")
        when = _CLAUSES.get(aim.edge, _CLAUSES["large values"])
        if aim.edge in ("NaN", "infinity") and self._is_new(aim.edge):
            yield from each(ports, when, sprinkled(*aim.values, share=0.05))
        for factor in aim.factors:
            if self._is_new("factor", round(np.log(factor))):
                yield from each(ports, when, scaled(factor), is_whole=factor < 1)


_BELOW_ONE = {"Less", "GreaterOrEqual", "Max", "Clip"}
# The inputs whose values an edge may set. It is only floats for those that are not listed.
_ROLES = {
    "limits": ("float", "integer", "index", "bounded", "position", "category"),
    "large integers": ("integer", "float"),
    "index −1": ("index",),
}


def _changes(values: Sequence[float], wish: Wish, aim: Aim, room: int) -> list[Change]:
    if wish.spread == "sum":
        return [_summing_to(value) for value in values[:3]] + [filled(value) for value in values[:3]]
    if wish.spread == "all" or room < 2 * len(values):
        return [filled(value) for value in values]
    # Filling the input reaches every column, and makes all the terms of a sum underflow together.
    share = 0.05 if aim.edge in ("NaN", "infinity") else 0.5
    return [sprinkled(*values, share=share), *map(filled, values[: 1 if aim.edge == "limits" else 2])]


def _summing_to(total: float) -> Change:
    return lambda array, _: np.full(array.shape, total / array.size)


def _steers(model: Model, node: Node) -> bool:
    """Whether a comparison may pick a branch, and so decide whether a changed node counts."""
    return traits.orders(node) and any(
        len(model.scopes) > 1 or r.op == "Where" for r, _ in uses.consumers(model, node.scope, node.id)
    )

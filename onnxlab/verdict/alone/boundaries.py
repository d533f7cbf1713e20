"""Where to cut a changed region out of two models: at tensors that stand for each other."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.editing import cutting
from onnxlab.graph.ops import constants, types
from onnxlab.graph.ports import Port
from onnxlab.verdict.changes import Changes, Region
from onnxlab.verdict.pair import Pair


class Boundary(NamedTuple):
    """The tensors that an excerpt is fed in place of computing them, and those that it gives."""

    cuts: list[Port]  # One that only one side reads is read for its shape alone.
    ends: list[Port]


class _Side:
    """One model, as seen from a region in it. A node in a body counts as the one that runs the body."""

    def __init__(self, model: Model, nodes: Iterable[Node]) -> None:
        self.model, self.main = model, model.main
        self.starts = [name for node in nodes for name in _outermost(node).outputs if name]
        self.after = _following(model, self.starts, lambda _: False)

    @cached_property
    def behind_layers(self) -> set[str]:
        """The tensors that depend on the region by way of a learnt layer outside it."""
        made = self.after.difference(self.starts)
        return _following(
            self.model, (n for n in made if _is_learnt(self.model, self.main.producers[n])), lambda _: False
        )

    def leads_to_layer(self, name: str) -> bool:
        return any(
            not self.behind_layers.isdisjoint(node.outputs) for node in self.main.consumers.get(name, ())
        )

    def reads(self, ends: Collection[str], cuts: Collection[str]) -> dict[str, bool]:
        """The cuts that it takes to compute these, and for each whether its values are needed."""
        part = cutting.upstream(self.model, [name for name in ends if name not in cuts], cuts)
        valued = {
            name for node in part.nodes if not traits.has(node.op, Trait.MEASURES) for name in node.reads
        }
        return {name: name in valued or name in ends for name in (*part.needs, *ends) if name in cuts}


class Boundaries:
    """The structure proposes pairs of tensors. The caller takes out those that their values `refute`."""

    def __init__(self, pair: Pair, changes: Changes) -> None:
        self._a, self._b = pair.a.model, pair.b.model
        self._outputs = [port for port in pair.outputs if port.a and port.b]
        partners = (
            (a, b)
            for a, b in changes.alignment.partner.items()
            if a.scope is self._a.main and b.scope is self._b.main
        )
        proposed = [
            *changes.alignment.tensors,
            *(each for a, b in partners for each in zip(a.outputs, b.outputs, strict=False)),
        ]
        self.pairs = [
            Port(a, b)
            for a, b in dict.fromkeys(proposed)
            if a in self._a.main.producers and b in self._b.main.producers
        ]
        self.refuted: set[Port] = set()
        self.uncuttable: set[Port] = (
            set()
        )  # They agree, but hold no real numbers that could be varied freely.

    def around(self, region: Region, in_context: bool) -> Boundary:
        """The nearest pairs; or, `in_context`, the furthest that no learnt layer lies in front of.

        What lies between two learnt layers may keep a tensor from values, or flatten a difference.
        """
        a, b = _Side(self._a, region.a), _Side(self._b, region.b)
        standing = [port for port in self.pairs if port not in self.refuted]
        later = [port for port in standing if port.a in a.after or port.b in b.after]
        if in_context:
            later = [
                port
                for port in later
                if a.leads_to_layer(port.a or "")
                or b.leads_to_layer(port.b or "")
                or port.a in a.behind_layers
                or (port.a not in a.after and self._feeds_layer(port))
            ]
        later += [Port(port.a, port.b) for port in self._outputs]
        first_a = _following(self._a, a.starts, {port.a for port in later}.__contains__)
        first_b = _following(self._b, b.starts, {port.b for port in later}.__contains__)
        ends = _one_to_one([port for port in reversed(later) if port.a in first_a or port.b in first_b])
        cuts = [
            port
            for port in standing
            if port.a not in a.after and port.b not in b.after and self._may_cut(port)
        ]
        if in_context:
            cuts = self._first_after_layers(cuts)
        return Boundary(self._shared(a, b, ends, cuts), ends)

    def _feeds_layer(self, port: Port) -> bool:
        return any(_is_learnt(self._a, node) for node in self._a.main.consumers.get(port.a or "", ()))

    def _may_cut(self, port: Port) -> bool:
        element_type = types.element_type(self._a.type_of(port.a or ""))
        is_real = not element_type or "float" in types.dtype_name(element_type)
        return is_real and port not in self.uncuttable and (self._a.main, port.a) in flow.from_inputs(self._a)

    def _first_after_layers(self, cuts: list[Port]) -> list[Port]:
        learnt = (name for node in self._a.main.nodes if _is_learnt(self._a, node) for name in node.outputs)
        first = _following(self._a, learnt, {port.a for port in cuts}.__contains__)
        return [port for port in cuts if port.a in first]

    def _shared(self, a: _Side, b: _Side, ends: list[Port], cuts: list[Port]) -> list[Port]:
        """A tensor that only one side reads depends on those that the other does, and so is no free input."""
        ends_a, ends_b = {port.a or "" for port in ends}, {port.b or "" for port in ends}
        while True:
            in_a = a.reads(ends_a, {port.a or "" for port in cuts})
            in_b = b.reads(ends_b, {port.b or "" for port in cuts})
            shared = _one_to_one([port for port in cuts if port.a in in_a and port.b in in_b])
            lone_a = in_a.keys() - {port.a for port in shared}
            lone_b = in_b.keys() - {port.b for port in shared}
            # The latest goes first, since computing it may well lead to the others.
            valued = [
                port
                for port in cuts
                if (port.a in lone_a and in_a[port.a]) or (port.b in lone_b and in_b[port.b])
            ]
            if not valued:
                return (
                    shared
                    + [Port(name, None) for name in sorted(lone_a)]
                    + [Port(None, name) for name in sorted(lone_b)]
                )
            latest = max(
                valued,
                key=lambda port: (
                    self._a.main.rank[self._a.main.producers[port.a or ""]],
                    self._b.main.rank[self._b.main.producers[port.b or ""]],
                ),
            )
            cuts = [port for port in cuts if port != latest]


def _one_to_one(ports: list[Port]) -> list[Port]:
    """The first for each tensor."""
    seen: Counter[tuple[str, str | None]] = Counter()
    kept = []
    for port in ports:
        if not (seen["a", port.a] or seen["b", port.b]):
            seen.update([("a", port.a), ("b", port.b)])
            kept.append(port)
    return kept


def _following(model: Model, names: Iterable[str], is_last: Callable[[str], bool]) -> set[str]:
    """These tensors of the main graph, and those that are computed from them, up to the last ones."""
    found: set[str] = set()
    pending = list(names)
    while pending:
        if (name := pending.pop()) and name not in found:
            found.add(name)
            if not is_last(name):
                pending += [result for node in model.main.consumers.get(name, ()) for result in node.outputs]
    return found


def _outermost(node: Node) -> Node:
    return _outermost(node.scope.owner) if node.scope.owner else node


def _is_learnt(model: Model, node: Node) -> bool:
    """Whether it is a layer with weights of its own, or looks up rows of them."""
    if node.op == "Gather":
        table = model.constant(node.input(0))
        return table is not None and len(table.dims) > 1
    return traits.has(node.op, Trait.WEIGHTED) and any(
        constants.is_constant(model, name, model.main) for name in node.inputs[:2]
    )

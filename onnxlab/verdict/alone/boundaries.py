"""Where to cut a changed region out of two models: at tensors that stand for each other."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from onnx import TensorProto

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
    def before(self) -> set[flow.Value]:
        return flow.upstream(self.model, ((self.main, name) for name in self.starts))

    @cached_property
    def behind_layers(self) -> set[str]:
        """The tensors that depend on the region by way of a learnt layer outside it."""
        made = self.after.difference(self.starts)
        return _following(
            self.model, (n for n in made if _is_learnt(self.model, self.main.producers[n])), lambda _: False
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
        self._sides: dict[int, tuple[_Side, _Side]] = {}  # by region number
        self.refuted: set[Port] = set()
        self.uncuttable: set[Port] = set()  # They agree, but their values cannot be varied freely.

    def around(self, region: Region, to_next_layer: bool) -> Boundary:
        """The nearest pairs. It may also end at the furthest that no learnt layer lies in front of."""
        if region.number not in self._sides:
            self._sides[region.number] = _Side(self._a, region.a), _Side(self._b, region.b)
        a, b = self._sides[region.number]
        standing = [port for port in self.pairs if port not in self.refuted]
        later = [port for port in standing if port.a in a.after or port.b in b.after]
        if to_next_layer:
            later = [port for port in later if self._precedes_layer(port.a or "", a)]
        later += [Port(port.a, port.b) for port in self._outputs]
        first_a = _following(self._a, a.starts, {port.a for port in later}.__contains__)
        first_b = _following(self._b, b.starts, {port.b for port in later}.__contains__)
        ends = _one_to_one([port for port in reversed(later) if port.a in first_a or port.b in first_b])
        cuts = [
            port
            for port in standing
            if port.a not in a.after and port.b not in b.after and self._may_cut(port, a)
        ]
        return Boundary(self._free(a, b, ends, cuts), ends)

    def _precedes_layer(self, name: str, a: _Side) -> bool:
        """Whether a learnt layer reads it, or it is a residual that rejoins such a layer's result."""
        consumers = a.main.consumers.get(name, ())
        is_residual = name not in a.behind_layers and not self._roots[name].issubset(self._a.fed_inputs)
        return any(
            _is_learnt(self._a, node) or (is_residual and not a.behind_layers.isdisjoint(node.outputs))
            for node in consumers
        )

    def _may_cut(self, port: Port, a: _Side) -> bool:
        """A choice that the region has no part in is cut too, as it may be all that hides a difference."""
        element_type = types.element_type(self._a.type_of(port.a or ""))
        is_real = not element_type or "float" in types.dtype_name(element_type)
        is_choice = element_type == TensorProto.BOOL and (a.main, port.a) not in a.before
        is_fed = (a.main, port.a) in flow.from_inputs(self._a)
        return (is_real or is_choice) and is_fed and port not in self.uncuttable

    def _free(self, a: _Side, b: _Side, ends: list[Port], cuts: list[Port]) -> list[Port]:
        """The nearest cuts whose values are independent of each other. Both sides must read them."""
        ends_a, ends_b = {port.a or "" for port in ends}, {port.b or "" for port in ends}
        while True:
            in_a = a.reads(ends_a, {*(port.a or "" for port in cuts), *self._a.fed_inputs})
            in_b = b.reads(ends_b, {port.b or "" for port in cuts})
            shared = _one_to_one([port for port in cuts if port.a in in_a and port.b in in_b])
            lone_a = in_a.keys() - {port.a for port in shared} - {*self._a.fed_inputs}
            lone_b = in_b.keys() - {port.b for port in shared}
            related = self._related([name for name, is_valued in in_a.items() if is_valued])
            bound = [
                port
                for port in cuts
                if port.a in related
                or (port.a in lone_a and in_a[port.a])
                or (port.b in lone_b and in_b[port.b])
            ]
            if not bound:
                measured = [
                    *(Port(name, None) for name in sorted(lone_a)),
                    *(Port(None, name) for name in sorted(lone_b)),
                ]
                return shared + measured
            latest = max(bound, key=self._rank)  # Computing it may well lead to the others.
            cuts = [port for port in cuts if port != latest]

    def _rank(self, port: Port) -> tuple[int, int]:
        a, b = self._a.main, self._b.main
        return a.rank[a.producers[port.a or ""]], b.rank[b.producers[port.b or ""]]

    def _related(self, names: list[str]) -> set[str]:
        """Those that stem from one tensor with no learnt layer in between, as a row and its mean do."""
        shares = Counter(root for name in names for root in self._roots[name])
        return {name for name in names if any(shares[root] > 1 for root in self._roots[name])}

    @cached_property
    def _roots(self) -> dict[str, frozenset[str]]:
        """For each of A's tensors, the inputs and results of learnt layers that its values come from."""
        roots = {name: frozenset([name]) for name in self._a.fed_inputs}
        for node in self._a.main.order:
            read = () if traits.has(node.op, Trait.MEASURES) else node.reads
            sources = frozenset().union(*(roots.get(name, ()) for name in read))
            is_root = node.bodies or _is_learnt(self._a, node)
            roots |= {name: frozenset([name]) if is_root else sources for name in node.outputs}
        return roots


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

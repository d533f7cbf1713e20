"""What the diff tells the verdict: whether the graphs differ, where, and which outputs that can reach."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from onnxlab.alignment import Alignment, align
from onnxlab.diffing.result import Diff
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, uses
from onnxlab.graph.editing import cutting
from onnxlab.graph.ports import Port
from onnxlab.verdict.execution import branch_coverage
from onnxlab.verdict.pair import Letter, Pair
from onnxlab.wording import quote


class Body(NamedTuple):
    """A subgraph or function of one side, which runs only on some inputs."""

    side: Letter
    path: str


class Region(NamedTuple):
    """One connected change, numbered as in `Diff.regions`."""

    number: int
    kind: str
    a: list[Node]
    b: list[Node]
    bodies: frozenset[Body]  # those that must run for all of its nodes to run
    always_runs: bool  # whether some of its nodes lie in no body

    def has_run(self, visited: Collection[Body]) -> bool:
        """Whether any of it ran."""
        return self.always_runs or not self.bodies.isdisjoint(visited)


class Changes:
    """The models are aligned on first use. Without two graphs, there are no regions."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    def __reduce__(self) -> tuple[type["Changes"], tuple[Pair]]:
        return Changes, (self._pair,)  # What was found refers to nodes, and is found again.

    @cached_property
    def alignment(self) -> Alignment:
        return align(self._pair.a.model, self._pair.b.model, self._pair.names)

    def align(self) -> None:
        """Pair the nodes and the tensors ahead of their first use."""
        if self._pair.has_two_graphs and not self._pair.is_one_model:
            _ = self.alignment.tensors

    @cached_property
    def same_graph(self) -> bool:
        return self._pair.has_two_graphs and (self._pair.is_one_model or Diff(self.alignment).same_graph)

    @cached_property
    def regions(self) -> list[Region]:
        if self.same_graph or not self._pair.has_two_graphs:
            return []
        certain = {*branch_coverage.certain(self._pair.a.model), *branch_coverage.certain(self._pair.b.model)}
        found = []
        for number, region in enumerate(self.alignment.regions):
            in_a, in_b = ([vertex.node for vertex in side if vertex.node] for side in (region.a, region.b))
            bodies = {Body("A", node.scope.path) for node in in_a if node.scope not in certain}
            bodies |= {Body("B", node.scope.path) for node in in_b if node.scope not in certain}
            always_runs = any(node.scope in certain for node in in_a + in_b)
            found.append(Region(number, region.kind, in_a, in_b, frozenset(bodies), always_runs))
        return found

    @cached_property
    def bodies(self) -> frozenset[Body]:
        """The changed bodies. Models that have none at all need not be aligned to know."""
        if all(
            len(side.model.scopes) == len(branch_coverage.certain(side.model)) for side in self._pair.sides
        ):
            return frozenset()
        return frozenset().union(*(region.bodies for region in self.regions))

    @cached_property
    def partner(self) -> dict[Node, Node]:
        """The counterpart of each node that has one, from either side."""
        forward = self.alignment.partner if self.regions else {}
        return forward | {b: a for a, b in forward.items()}

    def unreached(self, visited: Collection[Body]) -> list[Region]:
        return (
            [region for region in self.regions if not region.bodies.issubset(visited)] if self.bodies else []
        )

    def leading_to(self, outputs: Collection[Port]) -> list[Region]:
        """The regions that any of these outputs depends on."""
        a, b = self._pair.a.model, self._pair.b.model
        feeding = {*_feeding(a, [port.a for port in outputs]), *_feeding(b, [port.b for port in outputs])}
        return [region for region in self.regions if not feeding.isdisjoint(region.a + region.b)]

    def settings(self) -> list[str]:
        """The changes that only give a node another attribute or weight, each in words.

        A change that comes with new nodes, or with another element type, is meant to be made up for.
        """
        if any(self._pair.a.floats(port.a) != self._pair.b.floats(port.b) for port in self._pair.outputs):
            return []
        plain = {region.number for region in self.regions if self.is_setting(region)}
        if not plain:
            return []
        table = Diff(self.alignment).nodes
        rows = table[table.region.isin(plain) & table.status.isin(["changed", "reweighted"])]
        return [f"{row.op_a} {quote(row.output_a)} ({row.detail})" for row in rows.itertuples()]

    def is_setting(self, region: Region) -> bool:
        """Whether it only gives nodes other attributes or weights."""
        if len(region.a) != len(region.b) or any(self.partner.get(node) not in region.b for node in region.a):
            return False
        pairs = [(node, self.partner[node]) for node in region.a]
        return all(a.op == b.op for a, b in pairs) and not all(self._is_respelt(a, b) for a, b in pairs)

    def _is_respelt(self, a: Node, b: Node) -> bool:
        """Whether two nodes differ only in how small constants are shaped, such as [0] and 0."""
        if a.attributes != b.attributes or len(a.inputs) != len(b.inputs):
            return False
        for position, name in enumerate(a.inputs):
            x, y = (
                uses.constant(self._pair.a.model, a, position),
                uses.constant(self._pair.b.model, b, position),
            )
            is_stored = (home := a.scope.home(name)) is not None and name in home.weights
            if is_stored and (x is None or y is None or x.tobytes() != y.tobytes()):
                return False
        return True


def _feeding(model: Model, outputs: list[str | None]) -> Iterator[Node]:
    """The nodes that outputs depend on, with all that is in their bodies and functions."""
    pending, seen = cutting.upstream(model, filter(None, outputs), ())[0], set()
    while pending:
        yield (node := pending.pop())
        for scope in (*node.bodies.values(), flow.callee(model, node)):
            if scope and scope not in seen:
                seen.add(scope)
                pending += scope.nodes

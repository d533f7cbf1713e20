"""Which replacements would make a tensor depend on itself."""

from collections import deque
from typing import NamedTuple

from onnxlab.graph import Node, Scope
from onnxlab.graph.editing.splice import Splice


class Tensor(NamedTuple):
    """A name in a scope."""

    scope: Scope
    name: str


class Cycles:
    """Splices are accepted one by one. Searches stay within the loops that all candidates could form."""

    def __init__(self, candidates: list[Splice]) -> None:
        import networkx as nx  # slow to import

        self._needs: dict[Tensor, tuple[str, ...]] = {
            Tensor(scope, name): node.reads
            for scope in {change.scope for change in candidates}
            for name, node in scope.producers.items()
        }
        graph: nx.DiGraph = nx.DiGraph()
        for needs in (self._needs, *map(_needs, candidates)):
            graph.add_edges_from(
                (key, Tensor(key.scope, name)) for key, reads in needs.items() for name in reads
            )
        self._loop = {tensor: loop for loop in nx.strongly_connected_components(graph) for tensor in loop}

    def accept(self, change: Splice) -> None:
        self._needs |= _needs(change)

    def through(self, change: Splice) -> str | None:
        """A redefined tensor that would be computed from itself, if there is one."""
        scope, new = change.scope, _needs(change)
        for start in change.redefined:
            pending, seen, loop = deque([start]), set[str](), self._loop.get(Tensor(scope, start), ())
            while pending:
                key = Tensor(scope, pending.popleft())
                reads = new.get(key, self._needs.get(key, ()))
                if start in reads:
                    return start
                pending += (name for name in reads if name not in seen and (scope, name) in loop)
                seen.update(reads)
        return None


def _needs(change: Splice) -> dict[Tensor, tuple[str, ...]]:
    """What each tensor of a splice is computed from."""
    nodes = (Node(proto, change.scope, -1) for proto in change.nodes)
    return {Tensor(change.scope, name): node.reads for node in nodes for name in node.outputs}

"""Make pairs, and keep each one waiting for the move that it needs next."""

from collections import deque
from collections.abc import Iterable

from onnxlab.alignment.nameless_graph import UP, Vertex
from onnxlab.alignment.nodes import keys
from onnxlab.alignment.nodes.grouping import alike
from onnxlab.alignment.nodes.keys import Key
from onnxlab.alignment.nodes.neighbour_hashes import CROWD

_IN_NO_QUEUE = -1


class Joiner:
    """The pairs so far. There is a queue for each move, in which a pair stands by its first vertex.

    A pair that still waits for one of the first `sure_moves` moves is never sent back to the start.
    """

    def __init__(self, moves: int, sure_moves: int) -> None:
        self.count = 0
        self._sure_moves = sure_moves
        self._queues: list[deque[Vertex]] = [deque() for _ in range(moves)]
        self._stage: dict[Vertex, int] = {}  # the queue that each pair is waiting in
        self._tied: dict[Vertex, None] = {}  # the pairs whose neighbours no move could tell apart

    def take(self) -> tuple[int, Vertex] | None:
        """The first pair of the first queue that has any, with that queue's number."""
        for stage, queue in enumerate(self._queues):
            while queue:
                vertex = queue.popleft()
                if self._stage[vertex] == stage:  # otherwise it has moved to another queue since
                    self._stage[vertex] = _IN_NO_QUEUE
                    return stage, vertex
        return None

    def take_tied(self) -> list[Vertex]:
        """The pairs that have been through every move, those with the fewest neighbours first."""
        tied, self._tied = self._tied, {}
        return sorted(tied, key=_degree)

    def restart(self, vertex: Vertex) -> None:
        """Have a pair go through the moves from the first one."""
        self._stage[vertex] = 0
        self._queues[0].append(vertex)

    def hand_on(self, vertex: Vertex, stage: int) -> None:
        """Have a pair wait for the move after `stage`, unless it was restarted meanwhile."""
        if self._stage[vertex] != _IN_NO_QUEUE:
            return
        self._stage[vertex] = stage + 1
        if stage + 1 < len(self._queues):
            self._queues[stage + 1].append(vertex)
        else:
            self._tied[vertex] = None

    def join(self, a: Vertex, b: Vertex) -> bool:
        """Pair two vertices, if both are free and lie in corresponding bodies."""
        if a.pair or b.pair or not keys.same_body(a, b):
            return False
        self.count += 1
        a.partner, b.partner = b, a
        a.pair = b.pair = self.count
        self.restart(a)
        # With one candidate fewer, a waiting neighbour may now be sure of the rest.
        for edges in a.edges:
            for _, other in edges:
                if self._stage.get(other, 0) > self._sure_moves and _degree(other) <= CROWD:
                    self.restart(other)
        if a.node and a.node.bodies:
            self.join_by_role(_inside(a), _inside(b))
        return True

    def join_by_role(self, left: list[Vertex], right: list[Vertex]) -> None:
        """Pair the inputs and outputs that correspond."""
        for xs, ys in alike(left, right, lambda vertex: vertex.role):
            for x, y in zip(xs, ys, strict=False):
                self.join(x, y)

    def join_unique(self, left: Iterable[Vertex], right: Iterable[Vertex], by: Iterable[Key]) -> None:
        """Key by key, pair the vertices that share it with exactly one of the other side."""
        for key in by:
            left, right = [v for v in left if not v.pair], [v for v in right if not v.pair]
            if not (left and right):
                return
            for xs, ys in alike(left, right, key):
                if len(xs) == len(ys) == 1:
                    self.join(xs[0], ys[0])


def _degree(vertex: Vertex) -> int:
    above, below = vertex.edges
    return len(above) + len(below)


def _inside(owner: Vertex) -> list[Vertex]:
    return [vertex for _, vertex in owner.edges[UP] if vertex.owner is owner]

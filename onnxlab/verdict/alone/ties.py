"""Inputs that put a changed comparison on its tie, whatever lies between them and it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from onnxlab.errors import RunError
from onnxlab.graph.analysis import traits
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.verdict.alone.cutting_out import Cutter
from onnxlab.verdict.changes import Region
from onnxlab.verdict.search.edge_cases import Attempt, literal
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.wording import quote

_LINES = 2, 24  # for a costly model and for a cheap one. Rounding steps over the tie on some of them.
_HALVINGS = 32  # more than a float32 has digits


def attempts(space: InputSpace, cutter: Cutter, region: Region) -> Iterator[Attempt]:
    """Between two samples that the comparison tells apart lies its tie, which bisection finds."""
    main = cutter.pair.a.model.main
    node = next((node for node in region.a if node.op in traits.COMPARISONS and node.scope is main), None)
    floats = [port for port in space.free_ports("float") if space.elements(port)]
    if node is None or not floats:
        return
    when = literal(f"the operands of {node.op} {quote(node.id)} are equal")
    with suppress(RunError), cutter.tapped(list(dict.fromkeys(node.inputs))) as runner:

        def lead(feed: Feed) -> np.ndarray:
            operands = [value.astype(np.float64) for value in runner.run(feed.a).values()]
            return np.sign(operands[0] - operands[-1]).reshape(-1)

        for line in range(_LINES[space.is_cheap]):
            ends = [space.ordinary(2 * line + end, {}) for end in (0, 1)]
            if values := _tie_between(space, floats, ends[0], ends[1], 2.0 ** (line // 4), lead):
                yield Attempt(when, replaced=values)


def _tie_between(
    space: InputSpace, floats: list[Port], start: Feed, end: Feed, reach: float, lead: Callable[[Feed], Any]
) -> dict[Port, Any] | None:
    """`reach` widens the line, for a limit that ordinary values stay short of."""

    def at(share: float) -> dict[Port, Any]:
        values = start.values()
        for port in floats:
            if isinstance(x := values[port], np.ndarray) and x.shape == np.shape(y := end.value(port)):
                scale = 1 if port in space.feeds.ranges else reach
                values[port] = np.asarray(scale * (x + share * (y.astype(np.float64) - x)), x.dtype)
        return values

    def lead_at(share: float) -> np.ndarray:
        return lead(space.feeds.assemble(at(share), start.why, start.sizes))

    low, high, first, last = 0.0, 1.0, lead_at(0), lead_at(1)
    if first.shape != last.shape or not (flipping := np.flatnonzero(first * last < 0)).size:
        return None
    for _ in range(_HALVINGS):
        now = lead_at(middle := (low + high) / 2)
        if now.shape != first.shape or not now[flipping[0]]:
            return at(middle)
        low, high = (middle, high) if now[flipping[0]] == first[flipping[0]] else (low, middle)
    return None

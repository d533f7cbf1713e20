"""Edge cases for the whole models, aimed at what tells the two sides of a region apart."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed, TooLarge
from onnxlab.verdict.alone.cutting_out import Excerpt
from onnxlab.verdict.search.edge_cases import ORDINARY, Attempt, EdgeCase, each, filled, literal, scaled
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import images, values

_LADDER = [2.0**power for power in (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20)]
_DRAWS = 8, 100  # of further ordinary samples, for a costly model and for a cheap one
_STRIDES = (2, 4, 8, 16, 32)


def replay(space: InputSpace, excerpt: Excerpt, feed: Feed, when: str) -> Attempt:
    """The same values and sizes, as far as they are the models' own."""
    own = {port for port in feed.why if port not in excerpt.cuts}
    by_name = {name: port for port in space.feeds.inputs for name in (port.a, port.b)}
    replaced = {by_name[port.name]: feed.value(port) for port in own if port.name in by_name}
    sizes = {name: size for name, size in feed.sizes.items() if name in space.sizes}
    return Attempt(literal(when), replaced=replaced, beside=sizes)


def at_sizes(
    space: InputSpace, excerpt: Excerpt, sizes: dict[str, int], size_at: Callable[[Port, int, Feed], int]
) -> Iterator[Attempt]:
    """For each of the excerpt's dimensions, the least size of the models' that makes it that long."""
    together = {name: size for name, size in sizes.items() if name in space.sizes}
    for name in (name for name in sizes if name in excerpt.axes):
        port, axis, drivers = excerpt.axes[name]
        for driver in drivers:
            size = _least_size(space, driver, partial(size_at, port, axis), sizes[name])
            together.setdefault(driver, size)
            yield Attempt(f"{{0}} {{1}} {size:,}", sizes={driver: size}, beside=space.small_batch())
    if together:
        listed = " and ".join(f"{size:,}" for size in together.values())
        yield Attempt(f"{{0}} {{1}} {listed}", sizes=together)


def _least_size(space: InputSpace, dimension: str, length: Callable[[Feed], int], wanted: int) -> int:
    def reached(size: int) -> int:
        try:
            return length(space.ordinary(0, {**space.small_batch(), dimension: size}))
        except (RunError, TooLarge):  # A size that the model rejects is too small or too large.
            return -1 if size < space.sizes[dimension] else wanted

    high = max(space.sizes[dimension], 1)
    while reached(high) < wanted:  # At the latest, it ends where the inputs become too large.
        high *= 2
    return 1 + bisect_left(range(1, high), wanted, key=reached)


def at_values(space: InputSpace, sized: list[Attempt]) -> list[Attempt]:
    """No wish can be traced through a learnt layer, so the inputs are pushed ever further in plain ways."""
    floats = [port for port in space.ports("float") if port not in space.sizing]
    attempts = list(images.edge(space).attempts)
    for factor in _LADDER:
        attempts += each(floats, "there are large values in {0}", scaled(factor), scaled(-factor))
        attempts += each(
            floats, "all values in {0} are the same", filled(factor / 2), filled(-factor / 2), is_whole=True
        )
        attempts += each(floats, "there are only tiny values in {0}", scaled(1 / factor), is_whole=True)
    attempts += [attempt for edge in values.with_ties(space) for attempt in edge.attempts] * 3
    attempts += [ORDINARY] * _DRAWS[space.is_cheap]
    return [
        replace(attempt, beside={**attempt.beside, **(sized[-1].sizes if sized else {})})
        for attempt in attempts
    ]


def behind_strides(edges: list[EdgeCase], space: InputSpace) -> Iterator[Attempt]:
    """A limit on an inner tensor's length may need an input that is several times as long."""
    for attempt in (attempt for edge in edges for attempt in edge.attempts if len(attempt.sizes) == 1):
        ((name, size),) = attempt.sizes.items()
        for stride in _STRIDES if size > 1 else ():
            yield Attempt(
                f"{{0}} {{1}} {size * stride:,}", sizes={name: size * stride}, beside=space.small_batch()
            )

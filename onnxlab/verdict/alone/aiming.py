"""Set the search of the whole models on what tells the two sides of a region apart."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed, TooLarge
from onnxlab.verdict.alone import ties
from onnxlab.verdict.alone.cutting_out import Excerpt
from onnxlab.verdict.alone.differences import Difference, Differences
from onnxlab.verdict.changes import Region
from onnxlab.verdict.records import Alone, Evidence
from onnxlab.verdict.search import Search, strategies
from onnxlab.verdict.search.edge_cases import (
    MOST_ALONE,
    ORDINARY,
    Attempt,
    EdgeCase,
    each,
    filled,
    literal,
    scaled,
)
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import images, values
from onnxlab.wording import quote

_LADDER = [2.0**power for power in (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20)]
_DRAWS = 8, 100  # of further ordinary samples, for a costly model and for a cheap one
_STRIDES = (2, 4, 8, 16, 32)
_SETTLED = Alone("differs")


class FollowUp:
    """Says what a region's difference means. It is a doubt until the whole models are seen to meet it."""

    def __init__(self, search: Search, evidence: Evidence) -> None:
        self._search, self._space, self._evidence = search, search.space, evidence
        self._to_revisit = {body for region in evidence.changes.regions for body in region.bodies}

    def __call__(self, region: Region, found: Difference, tests: Differences, never_ran: bool) -> Alone:
        space, (excerpt, trial, resized) = self._space, found
        self._revisit()
        if trial is None and not never_ran:
            return _SETTLED  # The models met these very inputs, and their outputs did not feel it.
        when = f"where {trial.sample.edge}" if trial and trial.sample.edge else "on the recorded inputs"
        doubt = Alone("differs", f"{'never ran, and ' * never_ran}differs alone {when}")
        if not space.pair.options.search:
            return doubt
        node = (region.a or region.b)[-1]
        aim = partial(self._aim, f"{node.op} {quote(node.id)} {doubt.doubt}")
        if trial is None or never_ran:
            changes = self._evidence.changes
            aim([*_behind_strides(strategies.targeted_edges(space, changes), space), *_at_values(space, [])])
            self._revisit()
            return doubt if changes.unreached(self._evidence.visited | self._search.visited) else _SETTLED
        sized = list(_at_sizes(space, excerpt, resized, tests.cutter.size_at))
        is_exact = not any(port.a and port.b for port in excerpt.cuts) and not resized.keys() & excerpt.axes
        is_about_sizes = all(why == "given" for why in trial.feed.why.values())
        direct = [_replay(space, excerpt, trial.feed, trial.sample.edge)] if is_exact else sized
        if aim(direct) and (is_exact or is_about_sizes) and not self._search.found:
            if not is_exact:
                aim(list(_twice_as_long(sized, space)))
            # The models took that input, or rejected it. Another difference may lie behind this one.
            again = tests.search(excerpt, may_resize=False) if resized and not self._search.found else None
            return self(region, again, tests, False) if again else _SETTLED
        if not is_about_sizes and not self._search.found:
            aim(list(ties.attempts(space, tests.cutter, region)))
            aim(_at_values(space, sized))
        return doubt

    def _revisit(self) -> None:
        """A branch that ran by chance may have met only values on which its two sides agree."""
        reaching = {
            body: each.feed for each in self._evidence.trials.values() for body in each.sample.visited
        }
        reaching |= self._search.reaching
        bodies = [body for body in reaching if body in self._to_revisit]
        self._to_revisit.difference_update(bodies)
        feeds = list({id(reaching[body]): reaching[body] for body in bodies}.values())[:MOST_ALONE]
        attempts = [each for feed in feeds for each in _on_same_route(self._space, feed)]
        if self._space.pair.options.search:
            self._aim("a changed branch ran, and a region differs alone", attempts)

    def _aim(self, why: str, attempts: list[Attempt]) -> bool:
        """Whether there was room for them all."""
        edge = EdgeCase("a region alone", why, attempts, is_extreme=True)
        return not self._search.found and self._search.run([edge], is_thorough=True)


def _replay(space: InputSpace, excerpt: Excerpt, feed: Feed, when: str) -> Attempt:
    """The same values and sizes, as far as they are the models' own."""
    own = {port for port in feed.why if port not in excerpt.cuts}
    by_name = {name: port for port in space.feeds.inputs for name in (port.a, port.b)}
    replaced = {by_name[port.name]: feed.value(port) for port in own if port.name in by_name}
    sizes = {name: size for name, size in feed.sizes.items() if name in space.sizes}
    return Attempt(literal(when), replaced=replaced, beside=sizes)


def _on_same_route(space: InputSpace, feed: Feed) -> Iterator[Attempt]:
    """One float input at a time takes new values of either sign. The others may keep the branch open."""
    for port in space.free_ports("float")[:MOST_ALONE]:
        others = {other: feed.value(other) for other in feed.why if other != port}
        for change in (values.positive, values.negative):
            yield Attempt("a changed branch runs", {port: change}, replaced=others, beside=feed.sizes)


def _at_sizes(
    space: InputSpace, excerpt: Excerpt, sizes: Mapping[str, int], size_at: Callable[[Port, int, Feed], int]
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


def _twice_as_long(sized: list[Attempt], space: InputSpace) -> Iterator[Attempt]:
    """The least size was found on the excerpt's values. On the models' own, a count may grow more slowly."""
    for attempt in sized:
        longer = {name: 2 * size for name, size in attempt.sizes.items() if size > space.sizes[name]}
        if longer:
            listed = " and ".join(f"{size:,}" for size in longer.values())
            yield Attempt(f"{{0}} {{1}} {listed}", sizes=longer, beside=space.small_batch())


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


def _at_values(space: InputSpace, sized: list[Attempt]) -> list[Attempt]:
    """No wish can be traced through a learnt layer, so the inputs are pushed ever further in plain ways."""
    floats = space.free_ports("float")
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


def _behind_strides(edges: list[EdgeCase], space: InputSpace) -> Iterator[Attempt]:
    """A limit on an inner tensor's length may need an input that is several times as long."""
    for attempt in (attempt for edge in edges for attempt in edge.attempts if len(attempt.sizes) == 1):
        ((name, size),) = attempt.sizes.items()
        for stride in _STRIDES if size > 1 else ():
            yield Attempt(
                f"{{0}} {{1}} {size * stride:,}", sizes={name: size * stride}, beside=space.small_batch()
            )

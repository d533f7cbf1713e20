"""The course of testing the changed regions alone."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

from onnxlab import progress
from onnxlab.errors import OptionError, RunError
from onnxlab.graph.analysis.ranges import Range
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed, TooLarge
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.alone import flattening, routes
from onnxlab.verdict.alone.aiming import FollowUp
from onnxlab.verdict.alone.cutting_out import Cutter
from onnxlab.verdict.alone.differences import Difference, Differences, ranges_in
from onnxlab.verdict.alone.routes import Route
from onnxlab.verdict.changes import Body, Changes, Region
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.records import Alone
from onnxlab.verdict.search import Search
from onnxlab.verdict.search.input_space import InputSpace

_MOST_PROBES = 4  # dimensions
_AGREES, _UNTESTED = Alone("agrees"), Alone("untested")

# What a region's difference means, given the tests that found it and whether the region ever ran.
_Meaning = Callable[[Region, Difference, Differences, bool], Alone]


def for_verdict(judge: Judge, search: Search, worker: Worker) -> dict[int, Alone]:
    """What the regions showed, by number. A counterexample of the whole models is left in `search`.

    Where the user chose what is fed, or admits more than rounding, only those that never ran are tested.
    """
    evidence, space, found = judge.evidence, search.space, dict[int, Alone]()
    unreached = evidence.changes.unreached(visited := evidence.visited | search.visited)
    is_searched = bool(space.pair.options.search) and not admits_more(judge)
    regions = evidence.changes.regions if is_searched else unreached
    # A simplifier rightly drops an If whose sizes are fixed. The search has tried the other sizes.
    tests = _Tests(judge, space, worker, visited, is_searched, doubts_sizes=search.was_short_of_room)
    for number, alone in tests.results(regions, FollowUp(search, evidence)):
        found[number] = max(found.get(number, alone), alone, key=lambda each: each.weight)
        if search.found:
            return {number: alone for number, alone in found.items() if alone.status == "differs"}
    # The samples have felt such a change, so other inputs may well carry it past the tolerance.
    for region in regions if is_searched and judge.is_suspect else ():
        alone = found.get(region.number, _AGREES)
        if alone.status != "agrees" and not alone.doubt and evidence.changes.is_setting(region):
            found[region.number] = alone._replace(doubt="has other values, which the outputs feel faintly")
    return found


def for_coverage(
    judge: Judge, space: InputSpace, worker: Worker, regions: Sequence[Region], trusted: Collection[Port]
) -> dict[int, Alone]:
    """The same for a verdict that stands already, so that nothing is followed up."""
    evidence, found = judge.evidence, dict[int, Alone]()
    tests = _Tests(judge, space, worker, evidence.visited, trusted=trusted)
    for number, alone in tests.results(regions, lambda *_: Alone("differs")):
        found[number] = max(found.get(number, alone), alone, key=lambda each: each.weight)
    return found


def admits_more(judge: Judge) -> bool:
    """Whether more than rounding passes, as for a quantized model. Every region then differs by design."""
    rulings = (each.reading.rounding for each in judge.findings if each.status == "match" or each.is_averaged)
    return any(ruling and ruling.failing for ruling in rulings)


def _settings(judge: Judge) -> dict[str, Range]:
    """A single value that the user gives, such as a sample rate or a flag, rules out the other branch."""
    pair, seen = judge.evidence.pair, dict[str, list[float]]()
    for sample in () if pair.options.search else judge.evidence.samples:
        for fed in sample.fed:
            if fed.why == "given" and fed.shape in ((), (1,)) and fed.range and "float" not in fed.dtype:
                seen.setdefault(fed.name, []).extend(each for each in fed.range if not isinstance(each, str))
    ports = (port for port in pair.inputs if port.name in seen)
    return {name: Range.around(seen[port.name]) for port in ports for name in (port.a, port.b) if name}


class _Tests:
    def __init__(
        self,
        judge: Judge,
        space: InputSpace,
        worker: Worker,
        visited: frozenset[Body],
        is_searched: bool = True,
        doubts_sizes: bool = False,
        trusted: Collection[Port] = (),
    ) -> None:
        self._space, self._worker, self._tolerances = space, worker, judge.criteria.tolerances
        self._changes, self._models = judge.evidence.changes, (space.pair.a.model, space.pair.b.model)
        self._visited, self._is_searched = visited, is_searched
        self._doubts_sizes, self._trusted, self._settings = doubts_sizes, trusted, _settings(judge)

    def results(self, regions: Sequence[Region], meaning: _Meaning) -> Iterator[tuple[int, Alone]]:
        """A region in a body has several: with the node that runs the body, and on the body's own inputs."""
        by_route: dict[Route, list[Region]] = {
            frozenset(): [each for each in regions if each.has_run(self._visited)]
        }
        never_ran: dict[Route, set[int]] = {}
        for region in regions:
            for route, bodies in routes.routes(self._models, self._changes, region).items():
                by_route.setdefault(route, []).append(region)
                if not bodies.isdisjoint(region.bodies - self._visited):
                    never_ran.setdefault(route, set()).add(region.number)
        for route, inside in by_route.items():
            idle = never_ran.get(route, set())
            if inside and (idle or self._is_searched) and self._may_be_taken(route):
                yield from self._on_route(route, inside, idle, meaning)

    def _may_be_taken(self, route: Route) -> bool:
        if routes.is_about_sizes(self._models, route):
            is_shared = all(node in self._changes.partner for node, _ in route)
            if not (self._space.sizes and (is_shared or self._doubts_sizes)):
                return False
        return not routes.conditions(route) or not any(
            routes.is_closed(model, route, ranges_in(model, self._space, self._settings))
            for model in self._models
        )

    def _on_route(
        self, route: Route, regions: Sequence[Region], never_ran: set[int], meaning: _Meaning
    ) -> Iterator[tuple[int, Alone]]:
        agreeing, untested = {region.number for region in regions}, set[int]()
        try:
            differences, owners = self._flattened(route, regions)
            for flat, difference in differences.among([each for each, _ in owners.values()]):
                for number in owners[flat.number][1]:
                    agreeing.discard(number)
                    if difference is None:
                        untested.add(number)
                    else:
                        yield number, meaning(flat, difference, differences, number in never_ran)
        except (RunError, OptionError):  # A model that is made to take a branch may not survive it.
            progress.tick()
            agreeing, untested = set(), untested | agreeing
        yield from ((number, _AGREES) for number in agreeing)
        for number in untested:
            # Where sizes choose the branch, it may take none but those that choose it.
            is_open = number in never_ran and not routes.is_about_sizes(self._models, route)
            yield number, Alone("untested", "never ran, and cannot be run alone" if is_open else "")

    def _flattened(
        self, route: Route, regions: Sequence[Region]
    ) -> tuple[Differences, dict[int, tuple[Region, set[int]]]]:
        """The tests on a route, and the regions to test, each with the user's that it is a part of."""
        flat, (feed, probes) = flattening.unoptimized(self._space.pair), self._feeds
        mains = [model.main for model in self._models]
        if any(node.scope not in mains for region in regions for node in region.a + region.b):
            flat = flattening.along(flat, route, feed, self._worker)
        is_as_given = (flat.pair.a.model, flat.pair.b.model) == self._models
        changes = self._changes if is_as_given else Changes(flat.pair)
        number_of = {node: region.number for region in regions for node in region.a + region.b}
        numbers = {node: number_of[old] for node, old in flat.originals.items() if old in number_of}
        owners = {
            region.number: (region, own)
            for region in changes.regions
            if (own := {numbers[node] for node in region.a + region.b if node in numbers})
        }
        cutter = Cutter(flat.pair, changes, feed, probes, self._worker, self._trusted)
        return Differences(cutter, self._space, self._tolerances, self._worker), owners

    @cached_property
    def _feeds(self) -> tuple[Feed, dict[str, Feed]]:
        """The sample to record, and for each dimension another in which that is twice as long."""
        space, probes = self._space, {}
        feed = space.ordinary(0, {})
        for number, name in enumerate(list(space.sizes)[:_MOST_PROBES], 1):
            try:
                probes[name] = space.ordinary(number, {name: 2 * max(feed.sizes[name], 1)})
            except TooLarge:
                continue
        return feed, probes

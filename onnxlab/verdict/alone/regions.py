"""The course of testing the changed regions alone, and of following up those that differ."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxlab import progress
from onnxlab.blame import inlining
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import uses
from onnxlab.graph.analysis.ranges import Range, Ranges
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.runners import Run
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.alone import aiming, branches
from onnxlab.verdict.alone.cutting_out import Cutter, Excerpt
from onnxlab.verdict.changes import Body, Changes, Region
from onnxlab.verdict.execution.executor import LocalExecutor, Task
from onnxlab.verdict.execution.seeding import Seeder
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.options import Tolerances
from onnxlab.verdict.output_stats import Context
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Alone, Evidence, Trial
from onnxlab.verdict.search import Search, strategies
from onnxlab.verdict.search.edge_cases import Attempt, EdgeCase
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.wording import quote

_MOST_PROBES = 4  # dimensions
_TELLING = 8  # elements; a constant with more is a weight, and like regions differ in those
_AGREES, _UNTESTED = Alone("agrees"), Alone("untested")


class _Difference(NamedTuple):
    """How an excerpt's sides differ. Without a `trial`, they do so on the recorded inputs."""

    excerpt: Excerpt
    trial: Trial | None = None


def test_regions(judge: Judge, search: Search, worker: Worker) -> dict[int, Alone]:
    """What each region showed, by number. A counterexample of the whole models is left in `search`.

    Where the user chose what is fed, only the regions that never ran are tested, and nothing is searched.
    """
    return _Testing(judge, search, search.space, worker).run()


class _Testing:
    def __init__(self, judge: Judge, search: Search, space: InputSpace, worker: Worker) -> None:
        self._search, self._space, self._worker = search, space, worker
        self._evidence, self._changes, self._pair = judge.evidence, judge.evidence.changes, space.pair
        self._models = space.pair.a.model, space.pair.b.model
        given = judge.criteria.tolerances
        # Only a relative tolerance means the same for an inner tensor.
        relative = {name: getattr(given, name) for name in ("rtol", "max_rel_l2")}
        self._tolerances = Tolerances(
            **{n: each for n, each in relative.items() if not isinstance(each, Mapping)}
        )
        # Where the user admits more than rounding, as for a quantized model, every region differs by design.
        is_lossy = any(each.reading.rounding and each.reading.rounding.failing for each in judge.findings)
        self._tests_all = bool(space.pair.options.search) and not is_lossy
        self._results: dict[int, Alone] = {}

    def run(self) -> dict[int, Alone]:
        regions = self._changes.regions
        if self._tests_all:
            self._on_route(frozenset(), regions)
        by_route: dict[branches.Route, list[Region]] = {}
        for region in regions if self._tests_all else self._changes.unreached(self._visited):
            for route in branches.routes(self._models, self._changes, region):
                by_route.setdefault(route, []).append(region)
        for route, inside in by_route.items():
            if not self._search.found and self._may_be_taken(route):
                self._on_route(route, inside)
        return self._results

    @property
    def _visited(self) -> frozenset[Body]:
        return self._evidence.visited | self._search.visited

    def _may_be_taken(self, route: branches.Route) -> bool:
        if branches.is_about_sizes(self._models, route):
            # A simplifier rightly drops an If whose sizes are fixed. The search has tried other sizes.
            is_shared = all(node in self._changes.partner for node, _ in route)
            return bool(self._space.sizes) and (is_shared or self._search.was_short_of_room)
        return not any(branches.is_closed(model, route, self._ranges(model)) for model in self._models)

    def _ranges(self, model: Model) -> Ranges:
        limits = self._space.feeds.ranges.items()
        return Ranges(
            model, {name: Range(*ends) for port, ends in limits for name in (port.a, port.b) if name}
        )

    def _on_route(self, route: branches.Route, regions: Sequence[Region]) -> None:
        """Test these regions in the models as they are when they go this way."""
        never_ran = {region.number for region in self._changes.unreached(self._visited)} if route else set()
        found = dict.fromkeys((region.number for region in regions), _UNTESTED)
        try:
            found |= self._flattened(route, regions, never_ran)
        except (RunError, OptionError):  # A model that is made to take a branch may not survive it.
            progress.tick()
        for number, alone in found.items():
            if (
                alone == _UNTESTED
                and number in never_ran
                and not branches.is_about_sizes(self._models, route)
            ):
                alone = alone._replace(doubt="never ran, and cannot be run alone")
            self._results[number] = max(self._results.get(number, alone), alone, key=lambda each: each.weight)

    def _flattened(
        self, route: branches.Route, regions: Sequence[Region], never_ran: Collection[int]
    ) -> dict[int, Alone]:
        pair, originals = self._without_bodies(route, regions)
        is_as_given = (pair.a.model, pair.b.model) == self._models
        changes = self._changes if is_as_given else Changes(pair)
        number_of = {node: region.number for region in regions for node in region.a + region.b}
        # What vanishes with the bodies, or is there only to steer them, has nothing left to differ in.
        present = {number_of.get(originals(node)) for side in pair.sides for node in side.model.nodes}
        found = {number: _AGREES for number in present if number is not None}
        owners = {
            each.number: {number_of.get(originals(node)) for node in each.a + each.b}
            for each in changes.regions
        }
        if route:  # The branch itself may be all that one side lacks.
            found, owners = (
                dict.fromkeys(number_of.values(), _AGREES),
                {n: own for n, own in owners.items() if own != {None}},
            )
        cutter = Cutter(pair, changes, *self._feeds, self._worker)
        tested = [each for each in changes.regions if each.number in owners]
        for flat, difference in self._differences(pair, cutter, tested):
            for number in owners[flat.number] - {None}:
                assert number is not None
                alone = (
                    _UNTESTED
                    if difference is None
                    else self._follow_up(flat, difference, cutter, number in never_ran)
                )
                found[number] = max(found[number], alone, key=lambda each: (each != _AGREES, each.weight))
            if self._search.found:
                return {number: alone for number, alone in found.items() if alone != _AGREES}
        return found

    def _without_bodies(
        self, route: branches.Route, regions: Sequence[Region]
    ) -> tuple[Pair, Callable[[Node], Node]]:
        """The pair unoptimized, with its calls and branches inlined if that is where changes lie."""
        seeder, feed = Seeder(self._pair), self._feeds[0]
        sides = [replace(side.unoptimized, model=seeder.model(side, 0)) for side in self._pair.sides]
        unforced: dict[Node, Node] = {}
        for side, model in zip(sides, self._models, strict=True):
            unforced |= (
                dict(zip(side.model.nodes, model.nodes, strict=False)) if side.model is not model else {}
            )
        if all(
            node.scope in (model.main for model in self._models)
            for each in regions
            for node in each.a + each.b
        ):
            return replace(self._pair, a=sides[0], b=sides[1]), lambda node: unforced.get(node, node)
        runs = []
        for side, values in zip(sides, (feed.a, feed.b), strict=True):
            seeded = {unforced.get(node, node): node for node in side.model.nodes}
            model, nodes = branches.forced(
                side.model, frozenset((seeded.get(node, node), way) for node, way in route)
            )
            unforced |= {new: unforced.get(old, old) for new, old in nodes.items()}
            runs.append(Run(model, side.runtime, values, {}))
        flat = inlining.inline(self._worker, runs[0], runs[1], {})
        originals = {node: each.original(node) for each in flat for node in each.run.model.nodes}
        a, b = (replace(side, model=each.run.model) for side, each in zip(sides, flat, strict=True))
        return replace(self._pair, a=a, b=b), lambda node: unforced.get(originals[node], node)

    @cached_property
    def _feeds(self) -> tuple[Feed, dict[str, Feed]]:
        """The sample to record, and for each dimension one like it in which that is twice as long."""
        space, probes = self._space, {}
        feed = space.ordinary(0, {})
        for name in list(space.sizes)[:_MOST_PROBES]:
            try:
                probes[name] = space.ordinary(0, {name: 2 * max(feed.sizes[name], 1)})
            except TooLarge:
                continue
        return feed, probes

    def _differences(
        self, pair: Pair, cutter: Cutter, regions: Sequence[Region]
    ) -> Iterator[tuple[Region, _Difference | None]]:
        """The regions that differ alone, and with None those that could not be tested.

        Like regions are tested once. Those that differ are tried again, each between its learnt layers.
        """
        kinds: dict[Hashable, list[Region]] = {}
        for region in regions:
            kinds.setdefault(
                (_signature(pair.a.model, region.a), _signature(pair.b.model, region.b)), []
            ).append(region)
        nearest = cutter.excerpts([first for first, *_ in kinds.values()], in_context=False)
        for done, alike in enumerate(kinds.values()):
            progress.report("Testing the changes alone", done, len(kinds))
            excerpt = nearest.get(alike[0].number)
            if excerpt is None or self._is_most_of(excerpt, pair):
                yield from ((region, None) for region in alike)
            elif self._difference(excerpt, None):
                in_context, ranges = cutter.excerpts(alike, in_context=True), self._ranges(pair.a.model)
                for region in alike:
                    if region.number not in in_context:
                        yield region, None
                    elif difference := self._difference(in_context[region.number], ranges):
                        yield region, difference

    def _is_most_of(self, excerpt: Excerpt, pair: Pair) -> bool:
        """Searching such an excerpt would only repeat the search of the whole models, at the same cost."""
        is_most = 2 * excerpt.pair.a.model.size > pair.a.model.size and not excerpt.cuts
        return is_most and not self._space.is_cheap and pair.a.model is self._models[0]

    def _difference(
        self, excerpt: Excerpt, ranges: Ranges | None, is_resized: bool = True
    ) -> _Difference | None:
        """Search an excerpt as any pair of models is searched, but on no input that `ranges` rules out."""
        options = replace(self._pair.options, metrics={}, search=True, runtime_a=excerpt.pair.a.runtime)
        pair, outer = replace(excerpt.pair, options=options), self._space.feeds
        criteria, changes = Criteria(pair, self._tolerances), Changes(pair)
        feeds = Feeds((pair.a.model, pair.b.model), pair.inputs, options.seed, {}, {}, "random")
        feeds.specs |= {
            port: outer.specs[port]
            for port in pair.inputs
            if port in outer.specs and port not in excerpt.cuts
        }
        feeds.ranges |= {port: ends for port, ends in outer.ranges.items() if port in pair.inputs}
        choice = feeds.dimensions.choices()[0]
        feed = feeds.make(0, choice, excerpt.values)
        limits = {port: ranges.of(port.a) for port in excerpt.cuts if port.a} if ranges else {}
        space = InputSpace(pair, feeds, choice, feed, limits)
        space.keep_sizes(
            set(space.sizes) - {*excerpt.axes, *self._space.sizes} if is_resized else set(space.sizes)
        )
        with closing(LocalExecutor(criteria, changes, (), self._worker)) as executor:
            first = executor.execute(Task(0, feed, Context(), purpose="edge"))
            if "A" in first.sample.errors:
                raise RunError(first.sample.errors["A"])
            judge = Judge(Evidence(pair, changes, [first.sample], {}, {}, {}, choice), criteria)
            if judge.verdict == "mismatch":
                return _Difference(excerpt)
            search = Search(judge, space, executor)
            search.run(strategies.for_excerpt(space, changes))
        return _Difference(excerpt, search.found) if search.found else None

    def _follow_up(self, region: Region, difference: _Difference, cutter: Cutter, never_ran: bool) -> Alone:
        """Aim the search of the whole models at a difference. It stays a doubt unless they meet it."""
        space, (excerpt, trial) = self._space, difference
        if trial is None and not never_ran:
            return Alone("differs")  # The models met these very inputs, and their outputs did not feel it.
        when = (
            f"where {trial.sample.edge}"
            if trial and trial.sample.edge
            else "on the inputs that were recorded"
        )
        doubt = Alone(
            "differs", f"never ran, and differs alone {when}" if never_ran else f"differs alone {when}"
        )
        if not self._pair.options.search:
            return doubt
        node = (region.a or region.b)[-1]
        why = f"{node.op} {quote(node.id)} {doubt.doubt}"
        if trial is None or never_ran:
            sized = list(aiming.behind_strides(strategies.targeted_edges(space, self._changes), space))
            self._aim(why, [*sized, *aiming.at_values(space, [])])
            return doubt if self._changes.unreached(self._visited) or self._search.found else Alone("differs")
        recorded = self._difference_sizes(excerpt)
        resized = {name: size for name, size in trial.feed.sizes.items() if size != recorded.get(name)}
        sized = list(aiming.at_sizes(space, excerpt, resized, cutter.size_at))
        is_exact = not any(port.a and port.b for port in excerpt.cuts) and resized.keys().isdisjoint(
            excerpt.axes
        )
        is_about_sizes = all(why == "given" for why in trial.feed.why.values())
        direct = [aiming.replay(space, excerpt, trial.feed, trial.sample.edge)] if is_exact else sized
        if self._aim(why, direct) and (is_exact or is_about_sizes) and not self._search.found:
            # The models took that input, or rejected it. Another difference may lie behind this one.
            again = self._difference(excerpt, self._ranges(self._models[0]), False) if resized else None
            return self._follow_up(region, again, cutter, False) if again else Alone("differs")
        self._aim(why, aiming.at_values(space, sized) if not is_about_sizes else [])
        return doubt

    def _difference_sizes(self, excerpt: Excerpt) -> dict[str, int]:
        pair = excerpt.pair
        feeds = Feeds((pair.a.model, pair.b.model), pair.inputs, 0, {}, {}, "random")
        return feeds.make(0, feeds.dimensions.choices()[0], excerpt.values).sizes

    def _aim(self, why: str, attempts: list[Attempt]) -> bool:
        """Whether there was room for them all."""
        if self._search.found:
            return False
        return self._search.run(
            [EdgeCase("a region alone", why, attempts, is_extreme=True)], is_thorough=True
        )


def _signature(model: Model, nodes: Sequence[Node]) -> Hashable:
    """What a region's nodes do, whatever their names and weights."""
    order = {name: place for place, node in enumerate(nodes) for name in node.outputs}

    def operand(node: Node, position: int) -> Hashable:
        value = uses.constant(model, node, position)
        if value is not None and value.size <= _TELLING:
            return np.asarray(value).tobytes()
        return order.get(node.inputs[position])

    return tuple(
        (
            node.label,
            *(each.SerializeToString() for each in node.proto.attribute),
            *(operand(node, position) for position in range(len(node.inputs))),
        )
        for node in nodes
    )

"""Search the excerpts of changed regions for inputs on which their two sides differ."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxlab import progress
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import uses
from onnxlab.graph.analysis.ranges import Range, Ranges
from onnxlab.inputs.feeds import Feeds
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.alone.cutting_out import Cutter, Excerpt
from onnxlab.verdict.changes import Changes, Region
from onnxlab.verdict.execution.executor import LocalExecutor
from onnxlab.verdict.execution.task import Task
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.options import Tolerances
from onnxlab.verdict.records import Context, Evidence, Trial
from onnxlab.verdict.search import Search, strategies
from onnxlab.verdict.search.input_space import InputSpace

_TELLING = 8  # elements; a constant with more is a weight, and like regions differ in those


class Difference(NamedTuple):
    """How an excerpt's sides differ. Without a `trial`, they do so on the recorded inputs."""

    excerpt: Excerpt
    trial: Trial | None = None
    resized: Mapping[str, int] = {}  # the dimensions that the trial has at other sizes than were recorded


class Differences:
    """Tests the regions that one `cutter` can reach. `space` is that of the user's models."""

    def __init__(self, cutter: Cutter, space: InputSpace, tolerances: Tolerances, worker: Worker) -> None:
        self.cutter, self._space, self._worker = cutter, space, worker
        # Only a relative tolerance that is about no one output means the same for an inner tensor.
        relative = {name: getattr(tolerances, name) for name in ("rtol", "max_rel_l2")}
        self._tolerances = Tolerances(
            **{n: each for n, each in relative.items() if not isinstance(each, Mapping)}
        )

    def among(self, regions: Sequence[Region]) -> Iterator[tuple[Region, Difference | None]]:
        """The regions that differ alone, and with None those that could not be tested.

        Like regions are tested once, on any inputs. If they differ, each is tried again within the ranges of
        its own inputs, and up to the next learnt layer, since what follows may flatten the difference.
        """
        a, b = (side.model for side in self.cutter.pair.sides)
        kinds: dict[Hashable, list[Region]] = {}
        for region in regions:
            kinds.setdefault((_signature(a, region.a), _signature(b, region.b)), []).append(region)
        nearest = self.cutter.excerpts([first for first, *_ in kinds.values()], to_next_layer=False)
        for done, alike in enumerate(kinds.values()):
            progress.report("Testing the changes alone", done, len(kinds))
            try:
                if (excerpt := nearest.get(alike[0].number)) is None or self._is_much_of_the_model(excerpt):
                    yield from ((region, None) for region in alike)
                elif self._may_differ(excerpt):
                    yield from self._in_place(alike)
            except (RunError, OptionError):  # The cut does not load, or takes other inputs than it declares.
                yield from ((region, None) for region in alike)

    def _is_much_of_the_model(self, excerpt: Excerpt) -> bool:
        """Its search would repeat that of the whole models, through learnt layers and at a like cost."""
        model = self._space.pair.a.model
        is_searched = not self._space.pair.is_cheap(0) and self.cutter.pair.a.model is model
        return is_searched and 3 * excerpt.pair.a.model.size > model.size

    def _may_differ(self, excerpt: Excerpt) -> bool:
        """A corner of a large tensor shows as much as all of it, if the region takes one."""
        if not excerpt.pair.is_cheap(sum(getattr(value, "size", 1) for value in excerpt.values.values())):
            with suppress(RunError):
                if corner := excerpt.cropped():
                    return bool(self.search(corner, is_bounded=False))
        return bool(self.search(excerpt, is_bounded=False))

    def _in_place(self, regions: Sequence[Region]) -> Iterator[tuple[Region, Difference | None]]:
        excerpts = self.cutter.excerpts(regions, to_next_layer=True)
        for region in regions:
            if region.number not in excerpts:
                yield region, None
            elif difference := self.search(excerpts[region.number]):
                yield region, difference

    def search(self, excerpt: Excerpt, is_bounded: bool = True, may_resize: bool = True) -> Difference | None:
        """Search an excerpt as any pair of models is searched."""
        options = replace(self._space.pair.options, metrics={}, search=True, runtime_a=excerpt.pair.a.runtime)
        pair, outer = replace(excerpt.pair, options=options), self._space.feeds
        criteria, changes = Criteria(pair, self._tolerances), Changes(pair)
        feeds = Feeds((pair.a.model, pair.b.model), pair.inputs, options.seed, {}, {}, "random")
        own = [port for port in pair.inputs if port in outer.specs and port not in excerpt.cuts]
        feeds.specs |= {port: outer.specs[port] for port in own}
        feeds.ranges |= {port: outer.ranges[port] for port in own if port in outer.ranges}
        choice = feeds.dimensions.choices()[0]
        feed = feeds.make(0, choice, excerpt.values)
        limits = {port: self._ranges.of(port.a) for port in excerpt.cuts if port.a and is_bounded}
        space = InputSpace(pair, feeds, choice, feed, limits)
        space.keep_sizes(set(space.sizes) - ({*excerpt.axes, *self._space.sizes} if may_resize else set()))
        with closing(LocalExecutor(criteria, changes, (), self._worker)) as executor:
            first = executor.execute(Task(0, feed, Context(), purpose="edge"))
            if "A" in first.sample.errors:
                raise RunError(first.sample.errors["A"])
            judge = Judge(Evidence(pair, changes, [first.sample], {}, {}, {}, choice), criteria)
            if judge.verdict == "mismatch":
                return Difference(excerpt)
            search = Search(judge, space, executor)
            search.run(strategies.for_excerpt(space, changes))
        if search.found is None:
            return None
        sizes = search.found.feed.sizes.items()
        return Difference(
            excerpt, search.found, {name: size for name, size in sizes if size != feed.sizes[name]}
        )

    @cached_property
    def _ranges(self) -> Ranges:
        return ranges_in(self.cutter.pair.a.model, self._space)


def ranges_in(model: Model, space: InputSpace, settings: Mapping[str, Range] | None = None) -> Ranges:
    """What a model's tensors can hold while its inputs keep to the user's `ranges`, and to `settings`."""
    given = space.feeds.ranges.items()
    limits = {name: Range(*ends) for port, ends in given for name in (port.a, port.b) if name}
    return Ranges(model, {**limits, **(settings or {})})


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

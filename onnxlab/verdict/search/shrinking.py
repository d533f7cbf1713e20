"""Make the input that was found as plain as it can be, so that what is left of it names the cause."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.verdict.records import Trial
from onnxlab.verdict.search.edge_cases import ORDINARY, Attempt, literal
from onnxlab.verdict.search.input_space import InputSpace, Varied
from onnxlab.wording import quote

_MOST_RUNS = 48
_MOST_PARTS = 6


class Counterexample(NamedTuple):
    """An attempt on which the models differ."""

    attempt: Attempt
    varied: Varied
    trial: Trial


class Shrinker:
    """Each step is kept if `differing` still returns a trial for its feed."""

    def __init__(self, space: InputSpace, number: int, differing: Callable[[Feed], Trial | None]) -> None:
        self._space, self._number, self._differing = space, number, differing
        self._runs = 0

    def steps(self, example: Counterexample) -> list[Counterexample]:
        """The counterexample, and then each smaller form of it."""
        found = [example]
        for smaller in (self._fewer_parts, self._smaller_sizes, self._fewer_rows, self._fewer_elements):
            found += smaller(found[-1])
        return found

    def _kept(self, attempt: Attempt, varied: Varied | None) -> Counterexample | None:
        self._runs += 1
        trial = self._differing(varied.feed) if varied and self._runs <= _MOST_RUNS else None
        return Counterexample(attempt, varied, trial) if varied and trial else None

    def _remade(self, attempt: Attempt) -> Counterexample | None:
        return self._kept(attempt, self._space.make(attempt, self._number))

    def _fewer_parts(self, example: Counterexample) -> Iterator[Counterexample]:
        """Does it take the edge at all? And does it take more than one input or dimension?"""
        varied = example.varied
        untouched = Varied(varied.ordinary, varied.ordinary, [])
        if varied.ports and not example.attempt.beside and (smaller := self._kept(ORDINARY, untouched)):
            yield smaller
            return
        if len(varied.ports) > 1:
            parts = (
                self._kept(example.attempt, self._with(varied, {p: varied.feed.value(p)}))
                for p in varied.ports[:_MOST_PARTS]
            )
        else:
            parts = (self._remade(part) for part in example.attempt.parts()[:_MOST_PARTS] if part.sizes)
        if smaller := next(filter(None, parts), None):
            yield smaller

    def _smaller_sizes(self, example: Counterexample) -> Iterator[Counterexample]:
        """The least size at which the models differ. If only a sum of two sizes matters, that is named."""
        if len(example.attempt.sizes) != 1 or example.varied.ports:
            return
        ((name, failing),) = example.attempt.sizes.items()
        attempt, passing = example.attempt, self._space.sizes[name]
        # Unless one less differs too, there is something special about this very size.
        is_special = not attempt.is_just_large and not (
            failing - 1 > passing and self._remade(replace(attempt, sizes={name: failing - 1}))
        )
        while failing - passing > 1 and not is_special:
            middle = (passing + failing) // 2
            if smaller := self._remade(
                replace(attempt, sizes={name: middle}, when=f"{{0}} {{1}} {middle:,}")
            ):
                failing = middle
                yield (example := smaller)
            else:
                passing = middle
        if failing > self._space.sizes[name] + 1 and (when := self._total(example, name, failing)):
            yield example._replace(attempt=replace(example.attempt, when=when))
        elif not is_special:
            yield example._replace(
                attempt=replace(example.attempt, when=f"{{0}} {{1}} above {failing - 1:,}")
            )

    def _total(self, example: Counterexample, name: str, failing: int) -> str:
        """The clause about a sum, if another length can take over some of this one, but not all of it."""
        for other in (each for each in self._space.dims("other") if each != name):
            given, share = example.varied.feed.sizes[other], failing // 4
            longer, shorter = (
                replace(example.attempt, sizes={name: failing - less, other: given + 2 * share})
                for less in (share, 3 * share)
            )
            if share and self._remade(longer) and not self._remade(shorter):
                lengths = f"the total length, {quote(name)} plus {quote(other)},"
                return literal(f"{lengths} is above {failing + given - 1:,}")
        return ""

    def _fewer_rows(self, example: Counterexample) -> Iterator[Counterexample]:
        names = [name for name in self._space.dims("batch", "rows") if name not in example.attempt.sizes]
        for name in names[:2]:
            while (size := example.varied.feed.sizes[name]) > 1:
                halves = slice(0, size // 2), slice(size // 2, size)
                tried = (
                    self._kept(example.attempt, self._cut(example.varied, name, half)) for half in halves
                )
                if not (smaller := next(filter(None, tried), None)):
                    break
                yield (example := smaller)

    def _fewer_elements(self, example: Counterexample) -> Iterator[Counterexample]:
        """Put ordinary values back. A mask or a row of positions makes sense only as a whole."""
        if len(example.varied.ports) != 1 or example.attempt.is_whole:
            return
        (port,) = example.varied.ports
        ordinary = example.varied.ordinary.value(port)
        if port not in self._space.ports("float", "integer", "index") or not isinstance(ordinary, np.ndarray):
            return
        while isinstance(value := example.varied.feed.value(port), np.ndarray):
            unusual = np.flatnonzero(value != ordinary)
            halves = np.array_split(unusual, 2) if unusual.size > 1 else []
            tried = (
                self._kept(example.attempt, self._with(example.varied, {port: _only(value, ordinary, h)}))
                for h in halves
            )
            if not (smaller := next(filter(None, tried), None)):
                return
            yield (example := smaller)

    def _with(self, varied: Varied, unusual: dict[Port, Any]) -> Varied:
        ordinary = varied.ordinary
        feed = self._space.feeds.assemble(ordinary.values() | unusual, ordinary.why, ordinary.sizes)
        return Varied(feed, ordinary, list(unusual))

    def _cut(self, varied: Varied, name: str, rows: slice) -> Varied:
        feeds = self._space.feeds
        aliases = {each for each in varied.feed.sizes if feeds.dimensions.main(each) == name}

        def cut(feed: Feed) -> Feed:
            values = feed.values()
            for port, shape in feeds.dimensions.shapes.items():
                if isinstance(value := values[port], np.ndarray) and value.ndim == len(shape) > 0:
                    values[port] = value[
                        tuple(rows if size in aliases else slice(None) for size in shape)
                    ].copy()
            return feeds.assemble(
                values, feed.why, feed.sizes | dict.fromkeys(aliases, rows.stop - rows.start)
            )

        return Varied(cut(varied.feed), cut(varied.ordinary), varied.ports)


def _only(value: np.ndarray, ordinary: np.ndarray, places: np.ndarray) -> np.ndarray:
    result = ordinary.copy()
    result.flat[places] = value.flat[places]
    return result

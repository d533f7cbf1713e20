"""`batch`: a row's result depends neither on its place nor on the other rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxlab.checking import cache, sizes
from onnxlab.checking.examinee import Examinee, Values, row_of
from onnxlab.checking.finding import Finding, Skipped
from onnxlab.checking.refeeding import ALL, Call, Places, Way, examine
from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.runners import ModelRunner

_ROWS = 3  # of a batch that has to be made up
_MOST_ROWS = 4  # of one sample, that are fed alone


@dataclass
class RowsAlone(Way):
    axes: Mapping[str, int]
    listed: Collection[str]  # the outputs whose lengths may depend on the values
    name = "each row alone"

    def rows(self, feed: Values) -> int:
        return min(feed[name].shape[axis] for name, axis in self.axes.items())

    def are_alike(self, samples: Sequence[Values], name: str) -> bool:
        """Whether an input's rows never differ, as in a mask without padding. Those cannot show a mix-up."""
        return all((feed[name] == feed[name].take([0], self.axes[name])).all() for feed in samples)

    def calls(self, feed: Values, runner: ModelRunner) -> Iterator[Call]:
        rows = self.rows(feed)
        for row in np.unique(np.linspace(0, rows - 1, _MOST_ROWS).round().astype(int)).tolist():
            yield Call(row_of(feed, self.axes, row), partial(_places, row, rows))

    def judges(self, name: str, plain: np.ndarray, other: np.ndarray) -> bool:
        """A loss, or one list of all rows' detections, is no row's result."""
        sizes = [alone for size, alone in zip(plain.shape, other.shape, strict=True) if size != alone]
        return sizes == [1] or (len(sizes) == 1 and name not in self.listed)


def _places(row: int, rows: int, size: int, alone: int) -> list[tuple[Places, Places]]:
    """An axis may hold the rows merged with the heads or the tokens, in any order."""
    if size == alone:
        return [(ALL, ALL)]
    if size != rows * alone:
        return []
    runs = (run for run in range(2, alone) if not alone % run)
    between = (np.arange(size).reshape(-1, rows, run)[:, row].ravel() for run in runs)
    guesses: list[Places] = [slice(row * alone, (row + 1) * alone), slice(row, None, rows), *between]
    return [(each, ALL) for each in guesses]


def check(examinee: Examinee) -> Finding:
    if examinee.batch is None:
        raise Skipped("No dynamic dimension is a batch.")
    model = examinee.model
    lists = flow.downstream(model, flow.results(node for node in model.nodes if node.op in traits.LISTING))
    way = RowsAlone(examinee.row_axes, {name for scope, name in lists if scope is model.main})
    # A recurrent layer that takes the named batch for time was exported without `batch_first`.
    is_named = "batch" in examinee.batch.lower()
    for name in (name for name, axis in way.axes.items() if axis == 0 and not is_named):
        for node, position in uses.consumers(examinee.model, examinee.model.main, name):
            if node.op in traits.RECURRENT_OPERANDS and not position and not node.attributes.get("layout"):
                raise Skipped(f"The first axis of {name!r} is time, and no dimension is named as the batch.")
    samples = [feed for feed in examinee.samples if way.rows(feed) > 1]
    if not samples or any(way.are_alike(samples, name) for name in way.axes):
        made_up = examinee.resized(examinee.with_rows(_ROWS), keeps_data=False)
        if not samples or (way.rows(made_up) > 1 and not sizes.outcome(examinee, made_up).error):
            samples.append(made_up)
    if way.rows(samples[0]) < 2:
        decoder = examinee.pair.interfaces.a.decoder
        if not decoder or examinee.batch in examinee.dimensions.requested:
            raise Skipped(f"{examinee.batch!r} is set to one row.")
        # GroupQueryAttention reads several rows of several tokens only while its cache is empty.
        feed = samples[0] | {name: samples[0][name].repeat(_ROWS, axis) for name, axis in way.axes.items()}
        feed[decoder.tokens] = np.stack([np.roll(ids, row) for row, ids in enumerate(feed[decoder.tokens])])
        samples = [cache.as_prompt(examinee, feed)]
    holds = "A row gives the same result alone as in a batch."
    return examine(examinee, way, samples, holds, "When a row is fed alone")

"""Turn the outputs of one sample into figures, so that the tensors need not be kept."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnxlab import metrics
from onnxlab.errors import OptionError
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import elements, scores
from onnxlab.metrics.frontier import Frontier
from onnxlab.metrics.scores import Rows, Score
from onnxlab.metrics.tally import Tally
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.options import Metric
from onnxlab.verdict.records import Count, Fed, Flip, Outputs, Reading


class Context(NamedTuple):
    """What reading a sample needs to know besides the outputs."""

    rows: int = 1  # of the batch
    labels: np.ndarray | None = None
    least_typical: tuple[float, ...] = ()  # for each output; an edge may shrink an output to mere rounding
    lengths: tuple[int, ...] = ()  # the first axis of each input


def read(criteria: Criteria, a: Outputs, b: Outputs, context: Context) -> dict[Port, Reading]:
    """A reading for each output that is compared."""
    if context.labels is not None:
        judged = (a[port.a] for port in criteria.pair.outputs if port.a is not None and port.a in a)
        scores.check_labels(context.labels, (by_rows(each, context.rows) for each in judged))
    readings = {}
    for place, port in enumerate(criteria.pair.outputs):
        x, y = a.get(port.a or ""), b.get(port.b or "")
        if port.a in a and port.b in b:
            least_typical = context.least_typical[place] if context.least_typical else 0.0
            reading = _compared(criteria, port, x, y, least_typical)
            readings[port] = (
                reading if reading.gap.problem else _scored(criteria, port, reading, x, y, context)
            )
        else:
            problem = f"missing from {'B' if port.a in a else 'A'}"
            readings[port] = Reading(metrics.Gap(elements.shape(x), elements.shape(y), problem=problem))
    return readings


def fed(feed: Feed) -> Iterator[Fed]:
    for port, why in feed.why.items():
        value = feed.value(port)
        dtype, extent = elements.summary(value)
        yield Fed(port.name, dtype, elements.shape(value), extent, why)


def rows_of(feed: Feed, labels: np.ndarray | None = None) -> int:
    """How many rows a batch has: the first axis of the first input that has one, or that fits the labels."""
    lengths = lengths_of(feed) or (1,)
    return len(labels) if labels is not None and len(labels) in lengths else lengths[0]


def lengths_of(feed: Feed) -> tuple[int, ...]:
    shapes = (elements.shape(feed.value(port)) for port in feed.why)
    return tuple(shape[0] for shape in shapes if shape)


def _compared(criteria: Criteria, port: Port, x: Any, y: Any, least_typical: float) -> Reading:
    gap, a, b = metrics.measure_output(x, y), elements.flatten(x)[1], elements.flatten(y)[1]
    if gap.problem:
        return Reading(gap)
    if not gap.bits:
        counted = None if gap.equal else Count(0.0, 0.0, metrics.failing(a, b, 0, 0).size)
        return Reading(gap, a.size, blank=not a.size, counted=counted)
    typical = metrics.typical(a)
    only_nan = gap.nonfinite_a >= a.size and elements.only_nan(x) and elements.only_nan(y)
    reading = Reading(gap, a.size, max(typical, least_typical), only_nan, blank=not typical)
    if gap.equal:
        return reading
    reading = reading._replace(frontier=(frontier := Frontier(a, b)))
    if not criteria.has_element_tolerance(port):
        return reading
    atol, rtol, *_ = criteria.limits(port, reading)
    failing = gap.unmatched if frontier.excess(atol, rtol) <= 1 else metrics.failing(a, b, atol, rtol).size
    return reading._replace(counted=Count(atol, rtol, failing))


def _scored(criteria: Criteria, port: Port, reading: Reading, x: Any, y: Any, context: Context) -> Reading:
    chosen = criteria.pair.options.metrics
    if not chosen:
        return reading
    rows = Rows(by_rows(x, context.rows), by_rows(y, context.rows), context.labels)
    # Several rows that come from one row of the data, such as its tokens, are not independent.
    independent = len(rows.a) if len(rows.a) in context.lengths else context.rows
    tallies: list[Tally | None] = []
    for name, metric in chosen.items():
        if isinstance(metric, Score):
            with np.errstate(all="ignore"):
                figures = metric.measure(rows) if reading.size else None
            tallies.append(None if figures is None else Tally.of(figures, independent))
        else:
            # The user's function gives one figure. It weighs as much as its rows, but is one observation.
            figures = np.full(context.rows, _measured(name, metric, port, x, y))
            tallies.append(Tally.of(figures, 1) if figures.size else None)
    about_classes = any(isinstance(metric, Score) and metric.is_share for metric in chosen.values())
    flips = tuple(_flips(rows)) if about_classes and not reading.gap.equal else ()
    return reading._replace(tallies=tuple(tallies), flips=flips, rows=len(rows.a))


def by_rows(value: Any, rows: int) -> np.ndarray:
    """An output with its rows along the first axis. A vector is one row, unless it has a value for each."""
    if not isinstance(value, np.ndarray):
        shape, row = elements.shape(value) or (), elements.flatten(value)[1]
        value = row.reshape(shape) if math.prod(shape) == row.size else row
    return value.reshape(1, -1) if value.ndim == 0 or (value.ndim == 1 and len(value) != rows) else value


def _flips(rows: Rows) -> Iterator[Flip]:
    if (chosen := scores.classes_of_both(rows)) is None:
        return
    in_a, in_b = chosen
    has_labels = rows.labels is not None and rows.labels.size == in_a.size
    labels = np.reshape(rows.labels, in_a.shape) if rows.labels is not None and has_labels else None
    for row in np.flatnonzero((in_a != in_b).any(axis=1)).tolist():
        place = row, int((in_a[row] != in_b[row]).argmax())  # Of a row with many positions, the first flip.
        label = None if labels is None else labels.item(place)
        yield Flip(row, in_a.item(place), in_b.item(place), None if label == scores.IGNORED_LABEL else label)


def _measured(name: str, metric: Metric, port: Port, a: Any, b: Any) -> float:
    arrays = (
        np.array(each if isinstance(each, np.ndarray) else elements.flatten(each)[1]) for each in (a, b)
    )
    try:
        return float(metric(*arrays))
    except Exception as error:  # the user's own code
        raise OptionError(
            f"The metric {name!r} failed on the output {port.name!r}: {error!r}. It must take two "
            "arrays and return a number; outputs=[...] leaves out those that it does not suit."
        ) from error

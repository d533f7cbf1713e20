"""Turn the outputs of one sample into figures, so that the tensors need not be kept."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxlab import metrics
from onnxlab.graph.ports import Port
from onnxlab.inputs import masks
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import elements
from onnxlab.metrics.frontier import Frontier
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Context, Count, Fed, Outputs, Reading
from onnxlab.verdict.tasks import postprocess
from onnxlab.verdict.tasks.scoring import Scorer


def read(criteria: Criteria, a: Outputs, b: Outputs, context: Context) -> dict[Port, Reading]:
    """A reading for each of the judged outputs that is compared."""
    ports, readings = postprocess.ports(criteria.pair, a, b), {}
    scorer = Scorer(criteria, ports, a, b, context) if criteria.pair.options.metrics else None
    if scorer:
        scorer.check_labels()
    for port in ports:
        x, y = a.get(port.a or ""), b.get(port.b or "")
        if port.a in a and port.b in b:
            reading = _compared(criteria, port, x, y, context.least_typical.get(port, 0.0))
            readings[port] = scorer.scored(port, reading) if scorer else reading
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


def padding_of(pair: Pair, feed: Feed) -> np.ndarray | None:
    """A tokenizer's mask holds integers. One of another type may mark the padding, so it is left alone."""
    for port in (port for port, why in feed.why.items() if why == "given" and pair.options.metrics):
        value = feed.value(port)
        if isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "iu" and not value.all():
            sides = zip(pair.sides, (port.a, port.b), strict=True)
            if any(name and side.is_onnx and masks.is_mask(side.model, name, "int") for side, name in sides):
                return value == 0 if np.isin(value, (0, 1)).all() else None
    return None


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

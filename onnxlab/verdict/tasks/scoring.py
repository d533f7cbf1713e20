"""Measure each metric on the outputs of one sample that it is about."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.graph.analysis import class_axis
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.metrics import detection, elements, scores, spread
from onnxlab.metrics.detection import Detections, Layout
from onnxlab.metrics.scores import Rows, Score, Votes
from onnxlab.metrics.tally import Tally
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.options import Metric, is_called
from onnxlab.verdict.records import Answers, Context, Flip, Outputs, Reading
from onnxlab.verdict.tasks import subjects
from onnxlab.verdict.tasks.subjects import Subjects


class Scorer:
    """`a` and `b` are the judged outputs of one sample, and `ports` those of them that are compared."""

    def __init__(
        self, criteria: Criteria, ports: Sequence[Port], a: Outputs, b: Outputs, context: Context
    ) -> None:
        self._pair, self._required, self._context = criteria.pair, criteria.required, context
        self._a = {port: a[port.a] for port in ports if port.a in a}
        self._b = {port: b[port.b] for port in ports if port.b in b}
        self._by_rows = {port: by_rows(value, context.rows) for port, value in self._a.items()}

    def check_labels(self) -> None:
        if self._context.labels is not None:
            suited = (
                np.moveaxis(self._by_rows[port], axis, -1)
                for port in self._of_classes.ports
                if (axis := self._axis(port)) is not None and self._names(self._by_rows[port]) is None
            )
            scores.check_labels(self._context.labels, suited)

    def scored(self, port: Port, reading: Reading) -> Reading:
        """The reading with the figures of every metric that suits its output."""
        chosen = self._pair.options.metrics
        if reading.gap.problem and not any(_about(each) == "boxes" for each in chosen.values()):
            return reading
        tallies = tuple(self.tally(port, name, metric, reading) for name, metric in chosen.items())
        measured = {name: each for (name, each), tally in zip(chosen.items(), tallies, strict=True) if tally}
        of_choices = [each for each in measured.values() if isinstance(each, Score) and each.votes]
        flips = tuple(self._flips(port, of_choices[0])) if of_choices and not reading.gap.equal else ()
        reading = reading._replace(tallies=tallies, flips=flips, rows=len(self._by_rows[port]))
        if reading.gap.problem and measured:  # Two lists of boxes were compared, though not by element.
            reading = reading._replace(size=elements.flatten([self._a[port], self._b[port]])[1].size)
        built_in = {name: each for name, each in measured.items() if isinstance(each, Score)}
        if not built_in:
            return reading
        shares = (
            tally.mean
            for (name, each), tally in zip(chosen.items(), tallies, strict=True)
            if name in built_in and isinstance(each, Score) and each.is_share and not each.needs_labels
            if tally and tally.rows
        )
        answers = self._answers(port, built_in)._replace(wrong=1 - min(shares, default=1))
        return reading._replace(answers=answers)

    def tally(self, port: Port, name: str, metric: Metric | Score, reading: Reading) -> Tally | None:
        """None if the metric is not about this output."""
        if _about(metric) == "boxes":
            return self._boxes if self.layout and port.name in self.layout.names else None
        if reading.gap.problem:
            return None
        if not isinstance(metric, Score):
            # The user's function gives one figure. It weighs as much as its rows, but is one observation.
            figure = _measured(name, metric, port, self._a[port], self._b[port])
            return Tally.of(np.full(self._context.rows, figure), 1) if self._context.rows else None
        if not reading.size or not self._is_measured(port, name, metric):
            return None
        rows = self.rows(port, metric)
        with np.errstate(all="ignore"):
            figures = metric.measure(rows)
        # Several rows that come from one row of the data, such as its tokens, are not independent.
        independent = len(rows.a) if len(rows.a) in self._context.lengths else self._context.rows
        return None if figures is None else Tally.of(figures, independent)

    def rows(self, port: Port, score: Score) -> Rows:
        """Both sides' output as a metric takes it."""
        a, b = self._by_rows[port], by_rows(self._b[port], self._context.rows)
        if score.about == "classes":
            if (axis := self._axis(port)) is None:
                raise OptionError(
                    f"The graph does not show along which axis of {port.name!r} "
                    f"({types.shape_text(a.shape)}) the classes lie. Give class_axis=1 or class_axis=-1, "
                    "or a dict by output. For a detector, use the metric 'boxes'."
                )
            a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
        rows = Rows(a, b, self._context.labels, self._pair.options.threshold)
        if score.about != "classes":
            return rows
        has_scores, padding = elements.kind(a.dtype) == "float", self._context.padding
        is_by_token = padding is not None and a.shape[: -1 if has_scores else None] == padding.shape
        return rows._replace(
            padding=padding if is_by_token else None, names=self._names(a) if has_scores else None
        )

    def _names(self, scores: np.ndarray) -> np.ndarray | None:
        listed = (class_axis.class_labels(side.model) for side in self._pair.sides)
        return next((np.array(each) for each in listed if scores.shape[1:] == (len(each),) and each), None)

    @cached_property
    def layout(self) -> Layout | None:
        return detection.recognize({port.name: value for port, value in self._a.items()})

    @cached_property
    def detections(self) -> list[tuple[Detections, Detections]] | None:
        """Both sides' for each image. None if A is no detector, or B's outputs have another form."""
        if self.layout is None:
            return None
        in_a, in_b = (
            self.layout.read({port.name: value for port, value in side.items()}, self._pair.options.threshold)
            for side in (self._a, self._b)
        )
        if in_a is None or in_b is None or len(in_a) != len(in_b):
            return None
        if not all(map(detection.are_corners, in_a)):
            raise OptionError(
                f"{self.layout.names[0]!r} holds a box that ends before it starts. The metric 'boxes' takes "
                "corners (x1, y1, x2, y2) here; convert centres and sizes in postprocess."
            )
        return list(zip(in_a, in_b, strict=True))

    @cached_property
    def _counts(self) -> tuple[detection.Counts, ...]:
        return tuple(detection.counts(*each) for each in self.detections or ())

    @cached_property
    def _boxes(self) -> Tally | None:
        """Each box of either side is a row, which is 1 if it has a partner. Their mean is the F1 score."""
        if self.detections is None:
            return None
        kept, lost, new = (sum(each[part] for each in self._counts) for part in range(3))
        return Tally.of(np.repeat([1.0, 0.0], [2 * kept, lost + new]), kept + lost + new)

    @cached_property
    def _detector(self) -> Layout | None:
        """Probabilities along the second axis look like YOLO's output, unless the user asks for boxes."""
        return self.layout if len(self._a) > 1 and self.layout and len(self.layout.names) > 1 else None

    @cached_property
    def _of_classes(self) -> Subjects:
        return subjects.of_classes(self._pair, self._by_rows, self._detector)

    @cached_property
    def _of_a_score(self) -> Subjects:
        return subjects.of_a_score(self._pair, self._by_rows)

    @cached_property
    def _of_values(self) -> Subjects:
        return subjects.of_values(list(self._a))

    def _subjects(self, score: Score) -> Subjects:
        if score.about in ("classes", "score"):
            return self._of_classes if score.about == "classes" else self._of_a_score
        return self._of_values if score.about == "values" else Subjects(list(self._a), True)

    def _axis(self, port: Port) -> int | None:
        """Where the graph is silent, labels may tell: they have every axis but that of the classes."""
        value, labels = self._by_rows[port], self._context.labels
        axis = subjects.axis_of(self._pair, port, value, self._detector) if value.size else -1
        if axis is not None or labels is None:
            return axis
        shape = value.shape
        fitting = [each for each in range(1, len(shape)) if shape[:each] + shape[each + 1 :] == labels.shape]
        return fitting[0] if len(fitting) == 1 else None

    def _is_measured(self, port: Port, name: str, score: Score) -> bool:
        named = (each.output for each in self._required if each.metric == name and each.output)
        if any(is_called(port, output) for output in named):
            return True
        ports, are_clear = self._subjects(score)
        if port not in ports or are_clear or score.about != "classes" or self._axis(port) is not None:
            return port in ports
        return all(self._axis(other) is None for other in ports)  # With nothing else to measure, it raises.

    def _answers(self, port: Port, measured: Mapping[str, Any]) -> Answers:
        unclear, votes, classes, task = [], dict[str, Votes](), 0, "detector" if self._detector else ""
        spreads, is_mixed = {}, detection.mixes_boxes_and_scores(self._by_rows[port])
        for name, score in measured.items():
            ports, are_clear = self._subjects(score)
            if not (are_clear and port in ports) or (is_mixed and score.about != "boxes"):
                unclear.append(name)
            if score.geometry:
                with np.errstate(all="ignore"):
                    points = score.geometry.points(self.rows(port, score).a[: spread.MOST_ROWS])
                spreads[name] = spread.Spread.of(points)
            if score.votes:
                votes[name] = score.votes(rows := self.rows(port, score))
                has_scores = score.about == "classes" and elements.kind(rows.a.dtype) == "float"
                classes = max(rows.a.shape[-1], 2) if has_scores else classes
                positions = rows.a.shape[1 : -1 if has_scores else None]
                task = task or ("segmenter" if sum(size > 1 for size in positions) > 1 else "")
        answers = Answers(tuple(unclear), votes, classes, "detector" if is_mixed else task, spreads=spreads)
        if self.layout and any(score.about == "boxes" for score in measured.values()):
            return answers._replace(together=self.layout.names, boxes=self._counts)
        return answers

    def _flips(self, port: Port, score: Score) -> Iterator[Flip]:
        rows = self.rows(port, score)
        in_a, in_b = choices(rows, score)
        has_labels = rows.labels is not None and rows.labels.size == in_a.size
        labels = np.reshape(rows.labels, in_a.shape) if rows.labels is not None and has_labels else None
        for row in np.flatnonzero((in_a != in_b).any(axis=1)).tolist():
            place = row, int((in_a[row] != in_b[row]).argmax())  # Of a row with many positions, the first.
            label = None if labels is None else labels.item(place)
            label = None if label == scores.IGNORED_LABEL else label
            yield Flip(row, in_a.item(place), in_b.item(place), label)


def choices(rows: Rows, score: Score) -> tuple[np.ndarray, np.ndarray]:
    """What each side chooses at each position of each row: a class, or 1 for a score above the threshold."""
    if score.about == "classes" and (chosen := scores.classes_of_both(rows)):
        return chosen
    in_a, in_b = ((side.astype(np.float64) > rows.threshold).reshape(len(side), -1) for side in rows[:2])
    return in_a.astype(int), in_b.astype(int)


def by_rows(value: Any, rows: int) -> np.ndarray:
    """An output with its rows along the first axis. A vector is one row, unless it has a value for each."""
    if not isinstance(value, np.ndarray):
        shape, row = elements.shape(value) or (), elements.flatten(value)[1]
        value = row.reshape(shape) if math.prod(shape) == row.size else row
    return value.reshape(1, -1) if value.ndim == 0 or (value.ndim == 1 and len(value) != rows) else value


def _about(metric: Metric | Score) -> str:
    return metric.about if isinstance(metric, Score) else "values"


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

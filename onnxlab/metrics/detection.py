"""Read a detector's outputs as detections, and pair the detections of two models in any order."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import permutations
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxlab.metrics import elements

LEAST_IOU = 0.5  # at which two boxes of one class are the same object, in pairing and in suppression
_SLACK = 0.05  # by which a share or a probability may leave 0 to 1, as a quantized one does

Form = Literal["listed", "softmax", "sigmoid", "probabilities", "anchors", "rows"]


class Detections(NamedTuple):
    """What one model found in one image. A box is its corners: x1, y1, x2, y2."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def only(self, chosen: np.ndarray) -> "Detections":
        return Detections(*(part[chosen] for part in self))


class Counts(NamedTuple):
    """Of one image: A's boxes that B has too, A's that it lacks, and B's that A lacks."""

    kept: int
    lost: int
    new: int

    @property
    def f1(self) -> float:
        """It is 1 for an image without any box."""
        return 2 * self.kept / (2 * self.kept + self.lost + self.new) if any(self) else 1.0


class Layout(NamedTuple):
    """Which outputs hold a detector's results, with the boxes first, and in what form.

    - listed: boxes, scores and perhaps labels, as a model with its own suppression gives them.
    - softmax, probabilities: DETR's pair, whose last class is "no object".
    - sigmoid: the pair of DETR's successors, which score each class on its own.
    - anchors: YOLO's [images, 4 + classes, anchors], before suppression.
    - rows: [images, boxes, 6], each row with its corners, its score and its label.
    """

    form: Form
    names: tuple[str, ...]

    def read(self, outputs: Mapping[str, Any], threshold: float) -> list[Detections] | None:
        """Each image's detections above the threshold. None if the outputs do not have this layout."""
        try:
            with np.errstate(all="ignore"):
                found = list(_READERS[self.form](*(outputs[name] for name in self.names)))
        except (KeyError, ValueError, IndexError, TypeError):
            return None
        found = [each.only(each.scores > threshold) for each in found]
        return [_suppressed(each) for each in found] if self.form == "anchors" else found


def recognize(outputs: Mapping[str, Any]) -> Layout | None:
    """The layout of a model's outputs, if it is one whose meaning is beyond doubt."""
    named = Layout("listed", tuple(name for name in ("boxes", "scores", "labels") if name in outputs))
    # Without labels, a further output might hold them under another name.
    is_named = len(named.names) == 3 or outputs.keys() == {"boxes", "scores"}
    if is_named and named.read(outputs, np.inf) is not None:
        return named
    arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}
    found = [*_lists(arrays), *_pairs(arrays)] or list(_singles(arrays))
    return found[0] if len(found) == 1 else None


def mixes_boxes_and_scores(value: np.ndarray) -> bool:
    """Whether each anchor holds a box in pixels and then its scores, which the pixels dwarf in any norm."""
    if not _is_float(value) or value.ndim != 3:
        return False
    return (_holds_rows(value) and not _are_shares(value[..., :4])) or any(
        4 < each.shape[1] <= each.shape[2]
        and _are_shares(each[:, 4:])
        and not (each[:, 2:4] < 0).any()
        and bool((each[:, :4].max(axis=(0, 2), initial=0) > 2).all())
        for each in (value, value.transpose(0, 2, 1))
    )


def are_corners(found: Detections) -> bool:
    """Centres and sizes would not pass this for long."""
    return not (found.boxes[:, 2:] < found.boxes[:, :2]).any()


def paired(a: Detections, b: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Which boxes of each side have a partner, in a pairing of as many as possible."""
    import networkx as nx  # It is slow to import, and only detectors need it here.

    graph: nx.Graph[int] = nx.Graph()
    size = len(a.boxes)
    graph.add_nodes_from(range(size + len(b.boxes)))
    for place, (box, label) in enumerate(zip(a.boxes, a.labels, strict=True)):
        partners = np.flatnonzero((b.labels == label) & (_iou(box, b.boxes) >= LEAST_IOU))
        graph.add_edges_from((place, size + partner) for partner in partners.tolist())
    has_partner = np.zeros(len(graph), bool)
    has_partner[list(nx.bipartite.hopcroft_karp_matching(graph, range(size)))] = True
    return has_partner[:size], has_partner[size:]


def counts(a: Detections, b: Detections) -> Counts:
    kept = int(paired(a, b)[0].sum())
    return Counts(kept, len(a.boxes) - kept, len(b.boxes) - kept)


def _iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Equal boxes overlap fully, even if they have no area."""
    with np.errstate(all="ignore"):
        shared = (
            (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
        )
        both = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared
        return np.where((others == box).all(axis=1), 1, shared / both)


def _suppressed(found: Detections) -> Detections:
    """Non-maximum suppression within each class."""
    waiting, chosen = np.argsort(-found.scores, kind="stable"), []
    while waiting.size:
        best, waiting = waiting[0], waiting[1:]
        chosen.append(best)
        overlaps = _iou(found.boxes[best], found.boxes[waiting]) > LEAST_IOU
        waiting = waiting[~(overlaps & (found.labels[waiting] == found.labels[best]))]
    return found.only(np.array(chosen, int))


def _lists(arrays: Mapping[str, np.ndarray]) -> Iterator[Layout]:
    for name, boxes in arrays.items():
        if boxes.ndim in (2, 3) and boxes.shape[-1] == 4 and elements.kind(boxes.dtype) != "string":
            beside = {each: value for each, value in arrays.items() if value.shape == boxes.shape[:-1]}
            labels = [each for each, value in beside.items() if not _is_float(value)]
            if not labels and len(beside) > 1:  # TensorFlow's labels are floats, which may look like scores.
                labels = [each for each in beside if "class" in each.lower() or "label" in each.lower()]
            scores = [each for each, value in beside.items() if _is_float(value) and each not in labels]
            if len(scores) == 1 and len(labels) == 1:
                yield Layout("listed", (name, *scores, *labels))


def _pairs(arrays: Mapping[str, np.ndarray]) -> Iterator[Layout]:
    cubes = {name: value for name, value in arrays.items() if _is_float(value) and value.ndim == 3}
    for (name, boxes), (other, scores) in permutations(cubes.items(), 2):
        if boxes.shape != (*scores.shape[:2], 4) or not scores.size or not _are_shares(boxes):
            continue
        if len(cubes) > 2 and not ("logit" in other.lower() or "score" in other.lower()):
            continue  # DETR's hidden states have such a shape too.
        is_last = scores.argmax(axis=-1) == scores.shape[-1] - 1
        if not _are_shares(scores):
            is_idle = scores.max(axis=-1) < 0  # No class has a probability of a half, if each has a sigmoid.
            has_sigmoids = scores.shape[-1] == 1 or (is_idle.mean() > 0.5 and is_last[is_idle].mean() < 0.9)
            yield Layout("sigmoid" if has_sigmoids else "softmax", (name, other))
        elif is_last.mean() > 0.5 and np.allclose(scores.sum(axis=-1), 1, atol=_SLACK):
            yield Layout("probabilities", (name, other))


def _singles(arrays: Mapping[str, np.ndarray]) -> Iterator[Layout]:
    for name, value in arrays.items():
        if not _is_float(value) or value.ndim != 3:
            continue
        if _holds_rows(value):
            yield Layout("rows", (name,))
        elif (
            value.shape[1] > 4
            and _are_shares(value[:, 4:])
            and not (value[:, 2:4] < 0).any()
            and (value.shape[1] <= value.shape[2] or not _are_shares(value[:, :4]))
        ):
            yield Layout("anchors", (name,))


def _holds_rows(value: np.ndarray) -> bool:
    return value.shape[2] == 6 and _are_shares(value[..., 4]) and not (value[..., 5] % 1).any()


def _is_float(array: np.ndarray) -> bool:
    return elements.kind(array.dtype) == "float"


def _are_shares(array: np.ndarray) -> bool:
    return not ((array < -_SLACK) | (array > 1 + _SLACK)).any()


def _read_lists(boxes: Any, scores: Any, labels: Any = None) -> Iterator[Detections]:
    """For one image, for a batch, or as lists with an entry for each image."""
    if isinstance(scores, np.ndarray) and scores.ndim == 1:
        boxes, scores, labels = [boxes], [scores], None if labels is None else [labels]
    labels = [np.zeros(len(each), int) for each in scores] if labels is None else labels
    for corners, score, label in zip(boxes, scores, labels, strict=True):
        corners = np.asarray(corners, float) if np.size(corners) else np.empty((0, 4))
        if not corners.shape == (*np.shape(score), 4) == (len(label), 4):
            raise ValueError("There is not one score and one label for each box.")
        yield Detections(corners, np.asarray(score, float), np.reshape(label, len(corners)))


def _read_pair(form: Form, boxes: np.ndarray, scores: np.ndarray) -> Iterator[Detections]:
    scores = scores.astype(float)
    if form == "sigmoid":
        return _best_classes(boxes, 1 / (1 + np.exp(-scores)))
    if form == "softmax":
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        scores /= scores.sum(axis=-1, keepdims=True)
    return _best_classes(boxes, scores[..., :-1])


def _read_anchors(value: np.ndarray) -> Iterator[Detections]:
    by_anchor = value.transpose(0, 2, 1)
    return _best_classes(by_anchor[..., :4], by_anchor[..., 4:])


def _read_rows(value: np.ndarray) -> Iterator[Detections]:
    return _read_lists(value[..., :4], value[..., 4], value[..., 5].astype(int))


def _best_classes(boxes: np.ndarray, scores: np.ndarray) -> Iterator[Detections]:
    """From centres and sizes, with a score for each class."""
    centres, sizes = np.split(boxes.astype(float), 2, axis=-1)
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)
    return _read_lists(corners, scores.max(axis=-1), scores.argmax(axis=-1))


_READERS: dict[Form, Any] = {
    "listed": _read_lists,
    "softmax": partial(_read_pair, "softmax"),
    "sigmoid": partial(_read_pair, "sigmoid"),
    "probabilities": partial(_read_pair, "probabilities"),
    "anchors": _read_anchors,
    "rows": _read_rows,
}

"""Keeps track of the ink in a picture, so that a label goes only where there is room."""

from collections import defaultdict
from itertools import pairwise

from onnxlab.views.drawing.layout import Curve, Point

_STRIP = 64  # rectangles are filed by the horizontal strips that they touch


class Space:
    """A set of rectangles, each given by two opposite corners."""

    def __init__(self) -> None:
        self._strips: dict[int, list[tuple[float, float, float, float]]] = defaultdict(list)

    def take(self, corner: Point, opposite: Point) -> None:
        (left, top), (right, bottom) = corner, opposite
        if left > right:
            left, right = right, left
        if top > bottom:
            top, bottom = bottom, top
        for strip in _strips(top, bottom):
            self._strips[strip].append((left, top, right, bottom))

    def take_curve(self, curve: Curve) -> None:
        for index in range(0, len(curve) - 1, 3):
            start, first, second, end = curve[index : index + 4]
            inner = [] if start[0] == end[0] else [_at(t, start, first, second, end) for t in (0.2, 0.5, 0.8)]
            for corner, opposite in pairwise([start, *inner, end]):
                self.take(corner, opposite)

    def claim(self, left: float, top: float, right: float, bottom: float) -> bool:
        """Take the rectangle if it is free, and say whether it was."""
        for strip in _strips(top, bottom):
            for x0, y0, x1, y1 in self._strips[strip]:
                if left < x1 and x0 < right and top < y1 and y0 < bottom:
                    return False
        self.take((left, top), (right, bottom))
        return True

    def bounds(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of all that is taken."""
        rectangles = [rectangle for strip in self._strips.values() for rectangle in strip] or [(0, 0, 0, 0)]
        lefts, tops, rights, bottoms = zip(*rectangles, strict=True)
        return min(lefts), min(tops), max(rights), max(bottoms)


def _strips(top: float, bottom: float) -> range:
    return range(int(top // _STRIP), int(bottom // _STRIP) + 1)


def _at(t: float, p: Point, q: Point, r: Point, s: Point) -> Point:
    a, b, c, d = (1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3
    return a * p[0] + b * q[0] + c * r[0] + d * s[0], a * p[1] + b * q[1] + c * r[1] + d * s[1]

"""What two models made of one image: their boxes, or their masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from onnxlab.views.figure import FONT, drawable, new_figure
from onnxlab.views.palette import BLUE, GREEN, INK, MUTED, PAPER, RED
from onnxlab.views.plots import text_style
from onnxlab.wording import shorten

_WIDTH, _NARROWEST, _GAP, _ABOVE, _BELOW = 7.5, 6.0, 0.12, 0.55, 0.35  # inches
_LETTERS = 13  # of the title, in an inch
_MOST_BOXES, _MOST_CAPTIONS, _MOST_CLASSES = 100, 12, 8
_LONGEST_SIDE = 600  # pixels of an image that are worth drawing
_LOOKS: dict[str, tuple[str, Any]] = {"kept": (GREEN, "-"), "lost": (RED, "--"), "new": (BLUE, ":")}


class Box(NamedTuple):
    """Corners are in the image's pixels. `fate` is kept, lost or new."""

    corners: Sequence[float]
    caption: str
    fate: str


def boxes_figure(
    image: np.ndarray | None, size: tuple[float, float], a: Sequence[Box], b: Sequence[Box], title: str
) -> Figure:
    """A's boxes beside B's. `size` is the image's height and width."""
    figure, panels = _panels([f"A: {len(a)} found", f"B: {len(b)} found"], size, title)
    for axes, boxes in zip(panels, (a, b), strict=True):
        _backdrop(axes, image, size)
        parting_first = sorted(boxes, key=lambda box: box.fate == "kept")[:_MOST_BOXES]
        for place, ((left, top, right, bottom), caption, fate) in enumerate(parting_first):
            (colour, line), order = _LOOKS[fate], 2 * _MOST_BOXES - place
            frame = (left, top), right - left, bottom - top
            axes.add_patch(Rectangle(*frame, fill=False, edgecolor=PAPER, linewidth=2.8, zorder=order))
            axes.add_patch(
                Rectangle(*frame, fill=False, edgecolor=colour, linestyle=line, linewidth=1.8, zorder=order)
            )
            if place < _MOST_CAPTIONS:
                corner = tuple(np.clip([left, top], 0, [0.85 * size[1], 0.95 * size[0]]))
                tag = {"facecolor": colour, "linewidth": 0, "pad": 1.2}
                style = {"va": "top", "bbox": tag, "zorder": _MOST_BOXES + order, **text_style(7, PAPER)}
                axes.annotate(
                    drawable(shorten(caption, 24)), corner, (2, -2), textcoords="offset points", **style
                )
    counts = {fate: sum(box.fate == fate for box in (b if fate == "new" else a)) for fate in _LOOKS}
    _legend(
        figure,
        [
            Line2D([], [], color=colour, linestyle=line, linewidth=1.8, label=f"{counts[fate]} {fate}")
            for fate, (colour, line) in _LOOKS.items()
        ],
    )
    return figure


def masks_figure(image: np.ndarray | None, a: np.ndarray, b: np.ndarray, title: str) -> Figure:
    """Both masks of classes, and where they part."""
    size, differs = (a.shape[0], a.shape[1]), a != b
    figure, panels = _panels(["A", "B", f"Where they part: {100 * differs.mean():.3g}%"], size, title)
    classes, codes, counts = np.unique(np.stack([a, b]), return_inverse=True, return_counts=True)
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    # The strong hues come first. Red and orange are left out, since they would look like the differences.
    hues = np.array(colormaps["tab20"](np.r_[0, 4, 8, 18, 16, 12, 10, 1, 5, 9, 19, 17, 13, 11]))[:, :3]
    colours = hues[rank % len(hues)]
    extent = (0, size[1], size[0], 0)
    for axes, mask in zip(panels, codes.reshape(2, *size), strict=False):
        axes.imshow(colours[mask], extent=extent, interpolation="nearest", aspect="auto")
    _backdrop(
        panels[2], None if image is None else 0.5 + image.mean(axis=2, keepdims=True).repeat(3, 2) / 2, size
    )
    marks = np.dstack([np.broadcast_to(to_rgb(RED), (*size, 3)), differs])
    panels[2].imshow(marks, extent=extent, interpolation="nearest", aspect="auto")
    commonest = np.argsort(rank)[:_MOST_CLASSES]
    _legend(
        figure, [Patch(color=colours[each], label=drawable(f"class {classes[each]}")) for each in commonest]
    )
    return figure


def _panels(names: Sequence[str], size: tuple[float, float], title: str) -> tuple[Figure, list[Axes]]:
    room = (_WIDTH - _GAP * (len(names) + 1)) / len(names)
    shape = float(np.clip(size[0] / size[1], 0.25, 2))
    height = min(room * shape, 3.0)
    width, whole = height / shape, height + _ABOVE + _BELOW
    across = max(len(names) * (width + _GAP) + _GAP, _NARROWEST)
    figure, panels = new_figure(across, whole, has_photo=True), []
    figure.text(
        _GAP / across,
        1 - 0.2 / whole,
        drawable(shorten(title, int(_LETTERS * across))),
        **text_style(9.5, INK),
    )
    for place, name in enumerate(names):
        left = _GAP + place * (width + _GAP)
        axes = figure.add_axes((left / across, _BELOW / whole, width / across, height / whole))
        axes.set_title(name, loc="left", pad=3, **text_style(9, MUTED))
        axes.set(xlim=(0, size[1]), ylim=(size[0], 0))
        axes.set_axis_off()
        panels.append(axes)
    return figure, panels


def _backdrop(axes: Axes, image: np.ndarray | None, size: tuple[float, float]) -> None:
    image = np.full((1, 1, 3), 0.93) if image is None else image
    step = -(-max(image.shape[:2]) // _LONGEST_SIDE)
    axes.imshow(image[::step, ::step], extent=(0, size[1], size[0], 0), aspect="auto")


def _legend(figure: Figure, handles: Sequence[Line2D | Patch]) -> None:
    font = {"family": FONT, "size": 8.5}
    style = {"frameon": False, "prop": font, "labelcolor": INK, "columnspacing": 1.2, "handlelength": 1.6}
    figure.legend(handles=handles, loc="lower left", ncols=len(handles), **style)

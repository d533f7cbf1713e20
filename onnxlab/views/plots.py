"""Plots of numerical error: through a model's depth, and within one tensor."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from onnxlab.views.cells import number
from onnxlab.views.figure import FONT, LITERAL, drawable, new_figure
from onnxlab.views.palette import BLUE, GREY, INK, MUTED, ORANGE, PAPER, PURPLE, RED
from onnxlab.wording import shorten

_LABELLED = 5
_DECADES = 12  # an error so far below the largest is drawn with the zeros
_BINS = 60
_HEAT_CELLS = 80, 192  # down and across
_MOST_VALUES = 2_000_000  # a histogram of more is made from a sample


def error_by_depth(layers: pd.DataFrame, culprits: pd.DataFrame) -> Figure:
    """Each layer's accumulated and own relative error, with the worst culprits numbered and named."""
    marked = _located(layers, culprits)
    key_height = 0.19 * len(marked)
    height = 3.2 + key_height
    figure = new_figure(8.6, height)
    axes = labelled_axes(
        figure,
        (0.75, 0.6 + key_height, 7.65, 2.2),
        "Error by depth",
        "layer, in graph order",
        "relative L2 error",
    )
    if layers.empty:
        _say_empty(axes, "no paired layers")
        return figure

    total, own = (layers[column].to_numpy(float, na_value=np.nan) for column in ("rel_l2", "own_rel_l2"))
    scale = _ErrorScale(axes, np.concatenate([total, own]))
    depth, size = np.arange(len(layers)), float(np.clip(70 / len(layers) ** 0.5, 2, 5))
    # Shape arithmetic is exact all through a model. A line that dived to such layers would hide the trend.
    exact, made = total <= scale.floor, own > scale.floor
    axes.plot(depth[exact], scale.place(total[exact]), "o", color=GREY, ms=size * 0.6, mew=0)
    trend = depth[~exact], scale.place(total[~exact])
    axes.plot(*trend, "o-", color=BLUE, lw=1.1, ms=size * 0.6, label="accumulated")
    axes.plot(depth[made], scale.place(own[made]), "D", color=ORANGE, ms=size, mew=0, label="own")
    if (broken := ~np.isfinite(total) | np.isinf(own)).any():
        ceiling = np.full(broken.sum(), scale.ceiling)
        axes.plot(depth[broken], ceiling, "x", color=RED, ms=size + 1, label="NaN, inf or not comparable")
    margin = 0.5 + 0.02 * len(layers)
    axes.set_xlim(-margin, len(layers) - 1 + margin)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(axes)
    heights = np.nan_to_num(scale.place(np.where(made, own, total)), nan=scale.ceiling)
    _number_points(axes, [(row, heights[row]) for row in marked], scale.ceiling)
    for place, row in enumerate(marked):
        y = (key_height - 0.19 * place - 0.04) / height
        figure.text(0.09, y, str(place + 1), **_badge())
        figure.text(0.107, y, _describe(layers.iloc[row]), va="center", **text_style(8.5, INK))
    return figure


def distributions(a: np.ndarray, b: np.ndarray, title: str) -> Figure:
    """Histograms of two arrays and of their difference; and where in the tensor that difference lies.

    What the histograms leave out is counted underneath.
    """
    a, b = np.asarray(a), np.asarray(b)
    located = a.shape == b.shape and sum(size > 1 for size in a.shape) > 0 and not np.array_equal(a, b)
    lift = 2.7 if located and a.size else 0
    height = 3.5 + lift
    figure = new_figure(8.6, height)
    figure.text(
        0.015,
        1 - 0.21 / height,
        shorten(drawable(title), 90),
        va="center",
        weight="bold",
        **text_style(10, INK),
    )
    values = labelled_axes(figure, (0.8, 0.75 + lift, 3.4, 2.05), "Values", "", "elements")
    errors = labelled_axes(figure, (5.0, 0.75 + lift, 3.4, 2.05), "Difference, B − A", "", "")
    sample_a, sample_b = _sample(a), _sample(b)
    if _histograms(values, {"A": (sample_a, BLUE), "B": (sample_b, ORANGE)}):
        values.patches[-1].set(facecolor="none", linewidth=1.4)  # so that A shows through
        _legend(values)
    if a.shape != b.shape:
        _say_empty(errors, "the shapes differ")
    elif np.array_equal(a, b):
        _say_empty(errors, "no difference")
    else:
        _differences(errors, sample_a, sample_b)
    if lift:
        _locate_difference(figure, a, b)
    for y, name, array in ((0.31, "A", a), (0.14, "B", b)):
        figure.text(0.015, y / height, f"{name}: {_census(array)}", va="center", **text_style(8.5, MUTED))
    return figure


class _ErrorScale:
    """A log axis with a floor for exact zeros, and a ceiling for errors that are not finite."""

    def __init__(self, axes: Axes, errors: np.ndarray) -> None:
        powers = np.log10(errors[np.isfinite(errors) & (errors > 0)].clip(1e-99, 1e99))
        negligible = powers < min(powers.max(initial=-99), 0) - _DECADES
        powers = powers[~negligible]
        low, high = (
            (int(np.floor(powers.min())), int(np.floor(powers.max())) + 1) if powers.size else (-7, -5)
        )
        step = -(-(high - low) // 8)
        ticks = {10.0**power: _power_of_ten(power) for power in range(high, low - 1, -step)}
        gap = 10 ** ((high - low) / 10)
        self.floor, self.ceiling = 10.0**low / gap, 10.0**high * gap
        axes.set_yscale("log")
        axes.set_yticks([self.floor, *ticks], ["≈0" if negligible.any() else "0", *ticks.values()], **LITERAL)
        axes.yaxis.set_minor_locator(NullLocator())
        axes.set_ylim(self.floor / gap**0.5, self.ceiling * gap**1.5)

    def place(self, errors: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(errors), np.nan, errors.clip(self.floor, self.ceiling))


def _power_of_ten(power: int) -> str:
    return str(10**power) if 0 <= power <= 3 else f"1e{power}"


def _located(layers: pd.DataFrame, culprits: pd.DataFrame) -> list[int]:
    """The row in `layers` of each of the worst culprits."""
    rows = {
        (str(a), str(b)): row for row, (a, b) in enumerate(zip(layers.name_a, layers.name_b, strict=True))
    }
    names = [(str(a), str(b)) for a, b in zip(culprits.name_a, culprits.name_b, strict=True)]
    return [rows[name] for name in names if name in rows][:_LABELLED]


def _describe(layer: pd.Series) -> str:
    name = layer.name_b if pd.isna(layer.name_a) else layer.name_a
    measured = pd.notna(layer.own_rel_l2) and np.isfinite(layer.own_rel_l2)
    finding = f"own error {number(layer.own_rel_l2)}" if measured else drawable(layer.status)
    return f"{shorten(drawable(layer.op), 26)}  ·  {shorten(drawable(name), 66)}  ·  {finding}"


def _number_points(axes: Axes, points: list[tuple[int, float]], ceiling: float) -> None:
    """A numbered badge for each point, clear of the data, and moved sideways where it would cover another."""
    to_points = 72 / axes.figure.dpi
    taken: list[np.ndarray] = []
    for place, point in enumerate(points):
        anchor = axes.transData.transform(point) * to_points
        inwards = -1 if point[0] > np.mean(axes.get_xlim()) else 1
        rise = axes.transData.transform((0, ceiling))[1] * to_points - anchor[1]
        offsets = (np.array([inwards * 8 * step, max(rise + 4, 12)]) for step in range(6 * len(points)))
        offset = next(o for o in offsets if all(np.abs(anchor + o - other).max() >= 14 for other in taken))
        taken.append(anchor + offset)
        line = {"arrowstyle": "-", "color": RED, "linewidth": 0.6, "shrinkA": 0}
        axes.annotate(
            str(place + 1), point, tuple(offset), textcoords="offset points", arrowprops=line, **_badge()
        )


def _locate_difference(figure: Figure, a: np.ndarray, b: np.ndarray) -> None:
    """Error by channel, and a heat map. Channels are axis 1 from four axes on, and otherwise the last."""
    axis = 1 if a.ndim >= 4 and a.shape[1] > 1 else max(n for n, size in enumerate(a.shape) if size > 1)
    table = _largest_differences(np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1))
    label, extent = f"channel (axis {axis})", (-0.5, a.shape[axis] - 0.5, a.size // a.shape[axis] - 0.5, -0.5)
    bars = labelled_axes(figure, (0.8, 0.95, 3.4, 1.85), "Error by channel", label, "largest |B − A|")
    by_channel = table.max(axis=0)
    bars.stairs(by_channel, np.linspace(*extent[:2], len(by_channel) + 1), fill=True, color=PURPLE, alpha=0.8)
    bars.yaxis.set_major_formatter(lambda value, _: number(value))
    title = f"|B − A|, strongest at {number(float(table.max()))}"
    heat = labelled_axes(figure, (5.0, 0.95, 3.4, 1.85), title, label, "position")
    shades = LinearSegmentedColormap.from_list("", [PAPER, RED])
    heat.imshow(table, shades, aspect="auto", interpolation="nearest", extent=extent, vmin=0)
    heat.grid(False)
    for ticks in (bars.xaxis, heat.xaxis, heat.yaxis):
        ticks.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _largest_differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Positions by channels, in so few cells that each is drawn. Each has its largest finite difference."""
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    starts = [
        np.unique(np.arange(most) * size // most) for size, most in zip(a.shape, _HEAT_CELLS, strict=True)
    ]
    rows = []
    for x, y in zip(np.split(a, starts[0][1:]), np.split(b, starts[0][1:]), strict=True):
        kind = np.complex128 if np.iscomplexobj(x) or np.iscomplexobj(y) else np.float64
        with np.errstate(all="ignore"):
            gap = np.nan_to_num(np.abs(y.astype(kind) - x.astype(kind)), nan=0, posinf=0).clip(max=1e300)
        rows.append(np.maximum.reduceat(gap.max(axis=0), starts[1]))
    return np.array(rows)


def _sample(array: np.ndarray) -> np.ndarray:
    """Flat float64 values, or magnitudes if complex. Arrays of one size are sampled at the same places."""
    if array.size > _MOST_VALUES:
        array = array.flat[np.sort(np.random.default_rng(0).integers(array.size, size=_MOST_VALUES))]
    return (np.abs(array) if np.iscomplexobj(array) else array).astype(np.float64).ravel()


def _census(array: np.ndarray) -> str:
    words = [f"{array.dtype}, shape {'×'.join(map(str, array.shape)) or '()'}"]
    for name, count in (("NaN", np.isnan(array).sum()), ("infinite", np.isinf(array).sum())):
        if count:
            words.append(f"{count:,} {name} not shown")
    if array.size > _MOST_VALUES:
        words.append(f"{_MOST_VALUES:,} of {array.size:,} elements sampled")
    return ", ".join(words)


def _differences(axes: Axes, a: np.ndarray, b: np.ndarray) -> None:
    """Counts are on a log scale, where a single wrong element still shows."""
    with np.errstate(all="ignore"):
        difference = b - a
    if _histograms(axes, {"B − A": (difference, PURPLE)}):
        axes.set_yscale("log")
        axes.set_ylim(0.5, max(difference.size, 10))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_minor_locator(NullLocator())


def _histograms(axes: Axes, series: dict[str, tuple[np.ndarray, str]]) -> bool:
    """Overlaid histograms of the finite values, on shared bins. Says whether there were any."""
    finite = {name: values[np.isfinite(values)].clip(-1e300, 1e300) for name, (values, _) in series.items()}
    together = np.concatenate(list(finite.values()))
    if not together.size:
        _say_empty(axes, "no finite values")
        return False
    edges = _bin_edges(together)
    for name, values in finite.items():
        counts, colour = np.histogram(values, edges)[0], series[name][1]
        axes.stairs(counts, edges, fill=True, facecolor=(colour, 0.3), edgecolor=colour, lw=1, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.ticklabel_format(scilimits=(-3, 5), useMathText=False)
    axes.xaxis.get_offset_text().set_fontsize(8.5)
    return True


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Whole numbers get bins of whole widths, which leaves no false gaps."""
    low, high = values.min(), values.max()
    if high - low <= max(abs(low) * 1e-12, 1e-300):
        return np.linspace(-1, 1, 22) * (abs(low) if abs(low) > 1e-200 else 1) + low
    if max(-low, high) < 1e12 and (values == values.round()).all():
        width = np.ceil((high - low + 1) / _BINS)
        return np.arange(low - 0.5, high + width, width)
    return np.linspace(low, high, _BINS + 1)


def labelled_axes(
    figure: Figure, inches: tuple[float, float, float, float], title: str, x: str, y: str
) -> Axes:
    """Quiet axes at the given left, bottom, width and height."""
    axes = figure.add_axes(tuple(np.divide(inches, np.tile(figure.get_size_inches(), 2))), facecolor=PAPER)
    axes.set_title(title, loc="left", **text_style(9.5, INK))
    axes.set_xlabel(x, **text_style(9, MUTED))
    axes.set_ylabel(y, **text_style(9, MUTED))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=MUTED, labelsize=8.5, left=False)
    axes.grid(axis="y", color=GREY, alpha=0.25, linewidth=0.7)
    axes.set_axisbelow(True)
    return axes


def _legend(axes: Axes) -> None:
    font = {"family": FONT, "size": 8.5}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, prop=font, labelcolor=INK)


def _say_empty(axes: Axes, text: str) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, text, ha="center", va="center", transform=axes.transAxes, **text_style(10, MUTED))


def text_style(size: float, colour: str) -> dict[str, Any]:
    return {"fontsize": size, "color": colour, **LITERAL}


def _badge() -> dict[str, Any]:
    circle = {"boxstyle": "circle,pad=0.22", "facecolor": RED, "linewidth": 0}
    return {
        "ha": "center",
        "va": "center_baseline",
        "weight": "bold",
        "bbox": circle,
        **text_style(7.5, PAPER),
    }

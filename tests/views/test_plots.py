from itertools import combinations

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from onnxlab.views.figure import png
from onnxlab.views.plots import distributions, error_by_depth

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def layers(total, own):
    names = [f"$\\t{row}{{$" for row in range(len(total))]
    columns = {"name_a": names, "name_b": names, "rel_l2": total, "own_rel_l2": own}
    return pd.DataFrame(columns).assign(op="MatMul", status="nonfinite")


def words(figure):
    assert png(figure).startswith(b"\x89PNG")
    return "\n".join(text.get_text() for text in figure.findobj(Text))


def test_no_layers():
    assert "no paired layers" in words(error_by_depth(layers([], []), layers([], [])))


@pytest.mark.parametrize(
    "errors", [[0.0], [0, 0, 0], [np.nan, np.inf], [0, 1e-3, np.inf, np.nan, 1e-300, 1e300]]
)
def test_every_layer_is_visible_on_the_log_scale(errors):
    table = layers(errors, errors)
    axes = error_by_depth(table, table).axes[0]
    low, high = axes.get_ylim()
    assert axes.get_yscale() == "log"
    assert {x for line in axes.lines for x, y in line.get_xydata() if low < y < high} == set(table.index)


def test_neighbouring_culprits_are_named_worst_first_and_do_not_overlap():
    own = np.zeros(6000)
    own[3000:3006] = [0.5, 0.51, 0.52, 0.53, 0.54, np.inf]
    table = layers(np.maximum.accumulate(own), own)
    figure = error_by_depth(table, table.nlargest(6, "own_rel_l2").reset_index(drop=True))
    assert "1\nMatMul  ·  $\\t3005{$  ·  nonfinite\n2\nMatMul  ·  $\\t3004{$  ·  own error 0.54" in words(
        figure
    )
    badges = figure.axes[0].texts
    assert [badge.xy[0] for badge in badges] == [3005, 3004, 3003, 3002, 3001]
    assert not any(a.overlaps(b) for a, b in combinations([Text.get_window_extent(b) for b in badges], 2))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1.0, 2, 3], [np.nan, np.inf, -np.inf], "1 NaN not shown, 2 infinite not shown"),
        ([np.nan], [np.nan], "no finite values"),
        (np.ones(4), np.ones(3), "the shapes differ"),
        (np.ones(0), np.ones(0), "no finite values"),
        (0.0, 0.0, "no difference"),
        ([True, False], [True, True], "bool, shape 2"),
        ([1j, 2], [1, 3], "complex128"),
        ([-1.7e308, 1.7e308], [1.7e308, 5e-324], "float64"),
        ([1.0, 1.0], [1.0, 1 + 2e-16], "float64"),
        (np.ones(2, ml_dtypes.bfloat16), np.zeros(2, ml_dtypes.int4), "bfloat16"),
        (np.zeros((3000, 1000), np.int8), np.ones((3000, 1000), np.int8), "of 3,000,000 elements sampled"),
    ],
)
def test_distributions_of_awkward_arrays(a, b, expected):
    assert expected in words(distributions(a, b, "$\\foo{$ 层"))


def test_unsigned_differences_do_not_wrap_round():
    figure = distributions(np.uint8([5, 5, 5]), np.uint8([4, 5, 5]), "t")
    counts, edges, _ = figure.axes[1].patches[0].get_data()
    assert (counts.tolist(), edges.tolist()) == ([1, 2], [-1.5, -0.5, 0.5])


def test_integers_too_close_for_floats_are_not_called_equal():
    assert "no difference" not in words(distributions(np.int64([2**60]), np.int64([2**60 + 1]), "t"))


def test_exact_and_negligible_layers_do_not_flatten_the_trend():
    table = layers([0.01, 0, 1e-38, 0.2], [0.01, 0, 0, 0])
    axes = error_by_depth(table, table.head(1)).axes[0]
    trend = next(line for line in axes.lines if line.get_label() == "accumulated")
    assert list(trend.get_xdata()) == [0, 3]
    assert axes.get_ylim()[0] > 1e-3 and axes.get_yticklabels()[0].get_text() == "≈0"


def test_one_wrong_channel_shows_by_channel_and_on_the_heat_map():
    a = np.zeros((2, 1000, 9, 9), np.float32)
    b = a.copy()
    b[1, 700, 3, 3] = 5
    figure = distributions(a, b, "t")
    heights, edges, _ = figure.axes[2].patches[0].get_data()
    assert heights.max() == 5 and abs(edges[heights.argmax()] - 700) < 6
    assert np.count_nonzero(figure.axes[3].images[0].get_array()) == 1 and "channel (axis 1)" in words(figure)

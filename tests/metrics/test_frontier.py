import numpy as np
import pytest

from onnxlab.metrics import CHUNK
from onnxlab.metrics.frontier import Frontier


@pytest.mark.parametrize("size", [1, 7, 5000, CHUNK + 9])
@pytest.mark.parametrize("error", [np.ones_like, np.sqrt, np.square, np.sin, np.round])
def test_the_frontier_decides_as_all_the_elements_would(size, error):
    random = np.random.default_rng(size)
    a = random.standard_normal(size).round(2)
    b = a + 1e-3 * error(np.abs(a)) * random.choice([1, 0.5, -0.9], size)
    frontier = Frontier(a, b)
    for atol, rtol in 10 ** random.uniform(-6, -1, (20, 2)):
        assert frontier.excess(atol, rtol) == pytest.approx((np.abs(a - b) / (atol + rtol * np.abs(a))).max())


def test_places_without_a_finite_value_are_left_out():
    assert Frontier(np.array([np.nan, np.inf, 1]), np.array([np.nan, 0, 1.5])).excess(0.25, 0) == 2
    assert Frontier(np.array([np.nan]), np.array([np.nan])).excess(0, 0) == 0

"""The intervals hold the true mean as often as they say, on seeded data whose mean is known."""

import math

import numpy as np
import pytest

from onnxlab.metrics.tally import Tally, interval

TRIALS = 1000
LEAST = 0.95 - 3 * math.sqrt(0.95 * 0.05 / TRIALS)  # three standard errors of the simulation itself

# How to draw samples × rows, the true mean, whether it is a share, and the independent rows in a sample.
CASES = {
    "three rows": (lambda r: r.normal(size=(1, 3)), 0, False, 3),
    "a row in each sample": (lambda r: r.normal(size=(5, 1)), 0, False, 1),
    "a long tail": (lambda r: r.lognormal(size=(1, 50)), math.exp(0.5), False, 50),
    "a long tail below": (lambda r: 1 - r.normal(size=(3, 10)) ** 2, 0, False, 10),
    "a tiny spread": (lambda r: 1 - 1e-10 * r.random((4, 10)), 1 - 5e-11, False, 10),
    "one figure for a batch": (lambda r: r.normal(size=(4, 1)).repeat(32, 1), 0, False, 1),
    "tokens of one row": (lambda r: r.normal(size=(1, 10)).repeat(16, 1), 0, False, 10),
    "samples that differ": (lambda r: r.normal(size=(8, 20)) + r.normal(size=(8, 1)), 0, False, 20),
    "shares that differ": (lambda r: r.random((12, 20)) < r.beta(4, 1, (12, 1)), 0.8, True, 20),
    "a share": (lambda r: r.random((4, 50)) < 0.9, 0.9, True, 50),
}


@pytest.mark.parametrize("case", CASES)
def test_coverage(case):
    draw, truth, is_share, independent = CASES[case]
    random, held = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        low, high = interval([Tally.of(rows, independent) for rows in 1.0 * draw(random)], is_share)
        held += low <= truth <= high
    assert LEAST <= held / TRIALS <= 0.99


@pytest.mark.parametrize("rows", [1, 5, 17, 50, 200])
def test_a_share_is_covered_whatever_it_is(rows):
    shares, coverage = np.linspace(0, 1, 1001), 0
    for right in range(rows + 1):
        low, high = interval([Tally.of(1.0 * (np.arange(rows) < right), rows)], is_share=True)
        chance = float(math.comb(rows, right)) * shares**right * (1 - shares) ** (rows - right)
        coverage += chance * ((low <= shares) & (shares <= high))
    assert coverage.min() > 0.945


def test_joining_tallies_loses_nothing():
    figures = np.random.default_rng(0).lognormal(size=100)
    parts = [Tally.of(part, 100) for part in np.split(figures, [0, 1, 30, 90])]
    assert Tally.joined(parts) == pytest.approx(Tally.of(figures, 100))

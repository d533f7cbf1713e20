"""The mean of a metric over many rows, and its 95% interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Student's t that holds 95%, by degrees of freedom. Interpolating in their inverse errs on the wide side.
_T = {math.inf: 1.96, 50: 2.009, 20: 2.086, 10: 2.228, 7: 2.365, 5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303}
_T |= {1.5: 6.017, 1: 12.706}


class Tally(NamedTuple):
    """What is kept of the figures of some rows. It has no `rows` if all of them were left out."""

    rows: int = 0
    total: float = 0.0
    independent: float = 0.0  # how many independent observations the rows are worth
    # Sums of powers of the distance from the mean. Plain squares would lose the spread of cosines near 1.
    squares: float = 0.0
    cubes: float = 0.0
    least: float = math.nan
    greatest: float = math.nan
    is_binary: bool = True  # whether each figure is 0 or 1

    @classmethod
    def of(cls, figures: np.ndarray, most_independent: int) -> "Tally":
        if not figures.size:
            return cls()
        with np.errstate(all="ignore"):
            off = figures - figures.mean()
            sums = (off**2).sum(), (off**3).sum(), figures.min(), figures.max()
        independent = min(figures.size, max(most_independent, 1))
        is_binary = bool(((figures == 0) | (figures == 1)).all())
        squares, cubes, least, greatest = map(float, sums)
        return cls(
            figures.size, float(figures.sum()), independent, squares, cubes, least, greatest, is_binary
        )

    @classmethod
    def joined(cls, tallies: Sequence["Tally"]) -> "Tally":
        """The tally of all their rows."""
        if not (counted := [each for each in tallies if each.rows]):
            return cls()
        rows, totals, independent, squares, cubes, least, greatest, is_binary = np.array(counted, float).T
        with np.errstate(all="ignore"):
            off = totals / rows - totals.sum() / rows.sum()
            return cls(
                int(rows.sum()),
                float(totals.sum()),
                float(rows.sum() ** 2 / (rows**2 / independent).sum()),  # Kish's effective sample size
                float((squares + rows * off**2).sum()),
                float((cubes + 3 * off * squares + rows * off**3).sum()),
                float(least.min()),
                float(greatest.max()),
                bool(is_binary.all()),
            )

    @property
    def mean(self) -> float:
        return self.total / self.rows if self.rows else math.nan


def interval(samples: Sequence[Tally], is_share: bool, repeats: int = 1) -> tuple[float, float]:
    """A 95% interval for the mean over the rows of all samples, in which each row occurs `repeats` times.

    It is NaN where a single observation leaves the spread unknown.
    """
    samples = [each for each in samples if each.rows]
    whole = Tally.joined(samples)
    mean, independent = whole.mean, max(whole.independent / repeats, 1)
    if not math.isfinite(mean + whole.squares) or (independent < 1.5 and not is_share):
        return math.nan, math.nan
    spread = mean * (1 - mean) if is_share else whole.squares / whole.rows
    variance = spread / (independent if is_share else independent - 1)  # of the mean
    t = _student(math.inf if is_share else independent - 1)
    if len(samples) > 1 and variance > 0:
        between, freedom = _between_samples(samples, whole)
        if (excess := 1 - variance / between if between else 0) > 0:
            # The samples differ by more than their rows explain, so the rows of a sample hang together.
            # The more of the variance that accounts for, the more it matters how few samples there are.
            t = max(t, _student(freedom / excess))
            independent, variance = independent * variance / between, between
    if is_share:
        return _wilson(mean, independent, t)
    skewness = whole.cubes / whole.squares / math.sqrt(spread) if spread else 0.0
    # Errors have long tails, of which most sets of rows hold too little. So that side is made wider, by
    # twice the first term of the Edgeworth expansion: such sets understate their skewness as well.
    lean = skewness * (2 * t**2 + 1) / (3 * math.sqrt(max(independent, 1)))
    error = math.sqrt(variance)
    return mean - (t - min(lean, 0)) * error, mean + (t + max(lean, 0)) * error


def _between_samples(samples: Sequence[Tally], whole: Tally) -> tuple[float, float]:
    """The variance of the mean with each sample as one observation, and its degrees of freedom."""
    weights = np.array([each.rows for each in samples]) / whole.rows
    off = np.array([each.mean for each in samples]) - whole.mean
    return float(((weights * off) ** 2 / (1 - weights)).sum()), float(1 / (weights**2).sum() - 1)


def _student(freedom: float) -> float:
    return float(np.interp(1 / max(freedom, 1), [1 / each for each in _T], list(_T.values())))


def _wilson(share: float, rows: float, t: float) -> tuple[float, float]:
    """Wilson's interval. Without its continuity correction, it covers as little as 84% near 0 and 1."""
    weight = t**2 / rows

    def low(share: float) -> float:
        share = max(share - 0.5 / rows, 0)
        margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        return max((share + weight / 2 - margin) / (1 + weight), 0) if share else 0.0

    return low(share), 1 - low(1 - share)

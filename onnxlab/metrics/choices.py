"""What two models would choose next, from their scores over a vocabulary."""

from typing import NamedTuple

import numpy as np

TOP = 5
_TINY = 1e-30  # stands for a probability of zero


class Choices(NamedTuple):
    """One row at one step. Each side's tokens come best first."""

    row: int
    tokens_a: tuple[int, ...]
    tokens_b: tuple[int, ...]
    probabilities_a: tuple[float, ...]
    probabilities_b: tuple[float, ...]
    kl: float
    margin: float  # by how much A's score for its own token exceeds that for its second


def of_row(row: int, a: np.ndarray, b: np.ndarray) -> Choices:
    """`a` and `b` hold logits, or probabilities."""
    a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    best_a, best_b = _best(a), _best(b)
    with np.errstate(all="ignore"):
        margin = float(a[best_a[0]] - a[best_a[1 % len(best_a)]])
        if a.min() >= 0 and abs(a.sum() - 1) < 1e-2:
            a, b = np.log(a.clip(_TINY)), np.log(b.clip(_TINY))
        a, b = a - a.max(), b - b.max()
        p, q = np.exp(a), np.exp(b)
        total_a, total_b = p.sum(), q.sum()
        kl = np.sum(p * (a - b), where=p != 0) / total_a + np.log(total_b / total_a)
        shares = tuple((p[best_a] / total_a).tolist()), tuple((q[best_b] / total_b).tolist())
    return Choices(row, tuple(best_a), tuple(best_b), *shares, float(np.maximum(kl, 0)), margin)


def _best(scores: np.ndarray) -> list[int]:
    """Of equal scores the first wins, as in a greedy choice."""
    scores, found = scores.copy(), []
    for _ in range(min(TOP, scores.size)):
        found.append(int(scores.argmax()))
        scores[found[-1]] = -np.inf
    return found

"""Rows that reach the changed nodes of a tree ensemble, and sit on their thresholds."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from onnxlab.graph import Node
from onnxlab.graph.analysis.uses import items

OPERATORS = {"TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble"}
_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER"]

Row = dict[int, float]  # values for some features; the others may hold anything
_Box = dict[int, tuple[float, float]]  # the interval that each feature must lie in


class _Fork(NamedTuple):
    """A node that tests a feature. A branch is another fork's number, or a leaf's weights."""

    feature: int
    threshold: float
    mode: str
    missing_is_true: bool
    if_true: int | tuple[float, ...]
    if_false: int | tuple[float, ...]


class Split(NamedTuple):
    """A fork, and the region of the features in which it is reached."""

    key: Hashable  # equal for forks that lie at the end of the same path, and do the same
    feature: int
    threshold: float
    box: _Box

    def rows(self) -> list[Row]:
        """On the threshold, and just off it on both sides."""
        step = 1e-4 * abs(self.threshold) or 1e-4
        return [self._row(self.threshold + offset) for offset in (0, step, -step)]

    def missing(self) -> Row:
        return self._row(math.nan)

    def _row(self, value: float) -> Row:
        return {feature: _inside(*interval) for feature, interval in self.box.items()} | {self.feature: value}


def splits(node: Node) -> Iterator[Split]:
    forks, roots = _forks(node) if node.op == "TreeEnsemble" else _older_forks(node)
    pending: list[tuple[int, int, _Box]] = [(root, 0, {}) for root in reversed(roots)]
    seen = set()
    while pending:
        number, path, box = pending.pop()
        if number in seen or (fork := forks.get(number)) is None:
            continue
        seen.add(number)
        test = hash((path, fork.feature, fork.threshold, fork.mode))
        leaves = [branch for branch in (fork.if_true, fork.if_false) if isinstance(branch, tuple)]
        yield Split((test, fork.missing_is_true, *leaves), fork.feature, fork.threshold, box)
        for outcome, branch in ((True, fork.if_true), (False, fork.if_false)):
            if isinstance(branch, int):
                pending.append((branch, hash((test, outcome)), _narrowed(box, fork, outcome)))


def tracks_missing(node: Node) -> bool:
    return any(items(node, "nodes_missing_value_tracks_true"))


def _narrowed(box: _Box, fork: _Fork, outcome: bool) -> _Box:
    low, high = box.get(fork.feature, (-math.inf, math.inf))
    if fork.mode in ("BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER"):
        is_equal = outcome != (fork.mode == "BRANCH_NEQ")
        return box | {fork.feature: (fork.threshold, fork.threshold)} if is_equal else box
    is_below = outcome == (fork.mode in ("BRANCH_LEQ", "BRANCH_LT"))
    return box | {
        fork.feature: (low, min(high, fork.threshold)) if is_below else (max(low, fork.threshold), high)
    }


def _inside(low: float, high: float) -> float:
    if math.isfinite(low) and math.isfinite(high):
        return (low + high) / 2
    if math.isfinite(low):
        return low + max(0.5, 0.1 * abs(low))
    return high - max(0.5, 0.1 * abs(high)) if math.isfinite(high) else 0.0


def _older_forks(node: Node) -> tuple[dict[int, _Fork], list[int]]:
    """The regressor and the classifier number their nodes within each tree, and list leaves among them."""
    stem = "class" if node.op == "TreeEnsembleClassifier" else "target"
    weights: dict[tuple[int, int], tuple[float, ...]] = {}
    owners = zip(items(node, f"{stem}_treeids"), items(node, f"{stem}_nodeids"), strict=False)
    for owner, weight in zip(
        owners, items(node, f"{stem}_weights", f"{stem}_weights_as_tensor"), strict=False
    ):
        weights[owner] = (*weights.get(owner, ()), weight)
    trees, modes = items(node, "nodes_treeids"), items(node, "nodes_modes")
    places = {key: place for place, key in enumerate(zip(trees, items(node, "nodes_nodeids"), strict=False))}

    def branches(name: str) -> Iterator[int | tuple[float, ...]]:
        for key in zip(trees, items(node, name), strict=False):
            yield places[key] if key in places and modes[places[key]] != "LEAF" else weights.get(key, ())

    fields = zip(
        items(node, "nodes_featureids"),
        items(node, "nodes_values", "nodes_values_as_tensor"),
        modes,
        _missing(node, len(modes)),
        branches("nodes_truenodeids"),
        branches("nodes_falsenodeids"),
        strict=False,
    )
    forks = {place: fork for place, fork in enumerate(map(_Fork._make, fields)) if fork.mode != "LEAF"}
    return forks, [place for place, tree in enumerate(trees) if not place or tree != trees[place - 1]]


def _forks(node: Node) -> tuple[dict[int, _Fork], list[int]]:
    weights, modes = items(node, "leaf_weights"), [_MODES[mode] for mode in items(node, "nodes_modes")]

    def branches(stem: str) -> Iterator[int | tuple[float, ...]]:
        for place, is_leaf in zip(
            items(node, f"nodes_{stem}nodeids"), items(node, f"nodes_{stem}leafs"), strict=False
        ):
            yield tuple(weights[place : place + 1]) if is_leaf else place

    fields = zip(
        items(node, "nodes_featureids"),
        items(node, "nodes_splits"),
        modes,
        _missing(node, len(modes)),
        branches("true"),
        branches("false"),
        strict=False,
    )
    return dict(enumerate(map(_Fork._make, fields))), items(node, "tree_roots")


def _missing(node: Node, count: int) -> list[bool]:
    return np.resize(items(node, "nodes_missing_value_tracks_true") or [0], count).astype(bool).tolist()

"""Choose the parts: add them in order until the target is met, and then drop those that are not needed.

The number of tries grows only with the logarithm of the number of parts, since each takes a run of the model.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial

from onnxlab import progress
from onnxlab.repairing.evaluator import Choice, Tester
from onnxlab.repairing.parts import Part, Stage
from onnxlab.wording import count

_FEW = 24  # Up to this many parts, or kinds of part, each gets its try.
_PATIENCE = 4  # Of more, once this many are needed, those that do more are taken to be needed too.
_FRONTIER = (7 / 8, 3 / 4, 1 / 2, 1 / 4, 1 / 8)  # The best such shares of the parts are steps on the way.
_GROWTH = 1.15  # from one number of ranked parts that is tried to the next


def choose(tester: Tester, stages: Iterable[Stage]) -> Choice | None:
    """The cheapest choice found that passes on all samples; None if even all of A does not."""
    chosen, ranked = Choice(), list[Part]()
    for stage in stages:
        if not (new := [part for part in stage.parts if part not in chosen]):
            continue
        chosen = _shortest(tester, chosen, new) if stage.is_ranked else chosen.union(new)
        ranked += new if stage.is_ranked else ()
        if tester.passes(chosen) and tester.confirm(chosen):
            break
    if not tester.confirm(chosen):
        return None
    rank = {part: place for place, part in enumerate(ranked)}
    order = sorted(
        chosen,
        key=lambda part: (not part.is_free, rank.get(part, len(rank)), -part.gain, part.name, part.how),
    )
    pruning = _Pruning(tester, chosen)
    chosen = pruning.run(order[::-1])
    kept = [part for part in order if part in chosen]
    kept.sort(key=lambda part: (not part.is_free, -pruning.harm.get(part, 0)))
    progress.report("Measuring the steps on the way")
    tester.survey([Choice(kept[: math.ceil(share * len(kept))]) for share in _FRONTIER], chosen)
    return chosen


def _shortest(tester: Tester, chosen: Choice, parts: Sequence[Part]) -> Choice:
    """`chosen` with the fewest of the first `parts` that pass, or with all of them."""

    def suffices(length: int) -> bool:
        progress.report(f"Trying {count(length, 'piece')} with weights")
        return tester.passes(chosen.union(parts[:length]))

    lengths = [1]
    while lengths[-1] < len(parts):
        lengths.append(min(math.ceil(_GROWTH * lengths[-1]), len(parts)))
    rung, stride = bisect_left(lengths[:-1], True, key=suffices), 1
    while rung < len(lengths) - 1 and not tester.confirm(chosen.union(parts[: lengths[rung]])):
        rung, stride = min(rung + stride, len(lengths) - 1), 2 * stride
    return chosen.union(parts[: lengths[rung]])


class _Pruning:
    """Drops parts from a choice that passes. Each choice in `_history` is smaller than the one before."""

    def __init__(self, tester: Tester, chosen: Choice) -> None:
        self._tester, self._history, self._patience = tester, [chosen], 0
        self.harm: dict[Part, float] = {}  # the error without a part and its likes, where that was measured

    def run(self, order: Sequence[Part]) -> Choice:
        """`order` starts with the parts that do least for their bytes."""
        self._one_by_one([part for part in order if not part.is_free])
        free = [part for part in order if part.is_free and part in self._history[-1]]
        # Like pieces go together, since each alone may change nothing.
        roles: dict[tuple[object, ...], list[Part]] = {}
        for part in free:
            roles.setdefault(part.role, []).append(part)
        kinds = sorted(roles.values(), key=lambda alike: max(part.gain for part in alike))
        # A piece's own error says little about its harm, and of many pieces not each can get its try.
        if len(free) > _FEW and (errors := self._tester.errors_without(self._history[-1], kinds)):
            self.harm = {part: error for alike, error in zip(kinds, errors, strict=True) for part in alike}
            kinds.sort(key=lambda alike: self.harm[alike[0]])
        self._patience = _FEW
        self._drop(kinds)
        self._one_by_one(sorted(free, key=lambda part: self.harm.get(part, 0)))
        # Dropping one piece can make another needless, so where that is cheap there is a second pass.
        if self._tester.is_exact and len(self._history) > 1 and len(self._history[-1]) <= _FEW:
            self._one_by_one(order)
        # A quick answer may have been wrong. The first choice is confirmed, so some choice on the way passes.
        history, confirm = self._history, partial(self._tester.confirm, gives_up=True)
        if confirm(history[-1]):
            return history[-1]
        return history[
            bisect_left(range(len(history) - 1), True, key=lambda step: not confirm(history[step])) - 1
        ]

    def _one_by_one(self, parts: Sequence[Part]) -> None:
        left = [[part] for part in parts if part in self._history[-1]]
        self._patience = _FEW if len(left) <= _FEW else _PATIENCE
        self._drop(left)

    def _drop(self, groups: Sequence[Sequence[Part]]) -> None:
        """Drop all of these groups, or else as many as can go of each half."""
        chosen = self._history[-1]
        if not (parts := {part for group in groups for part in group} & chosen) or not self._patience:
            return
        progress.report(f"Dropping what is not needed from {count(len(chosen), 'piece')}")
        if self._tester.can_spare(chosen, parts):
            self._history.append(chosen - parts)
        elif len(groups) > 1:
            self._drop(groups[: len(groups) // 2])
            self._drop(groups[len(groups) // 2 :])
        else:
            self._patience -= 1

"""Choose the parts: add them in order until the target is met, and then drop those that are not needed."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from onnxlab import progress
from onnxlab.repairing.evaluator import Choice, Tester
from onnxlab.repairing.parts import Part, Stage
from onnxlab.wording import count


def choose(tester: Tester, stages: Iterable[Stage]) -> Choice | None:
    """The cheapest choice found that passes on all samples; None if even all of A does not."""
    chosen, order = Choice(), []
    for stage in stages:
        new = [part for part in stage.parts if part not in chosen]
        chosen = _shortest(tester, chosen, new) if stage.is_ranked else chosen.union(new)
        order += [part for part in new if part in chosen]
        if tester.passes(chosen) and tester.confirm(chosen):
            break
    return _pruned(tester, chosen, order) if tester.confirm(chosen) else None


def _shortest(tester: Tester, chosen: Choice, parts: Sequence[Part]) -> Choice:
    """`chosen` with the fewest of the first `parts` that pass, or with all of them."""

    def suffices(length: int) -> bool:
        progress.report(f"Trying {count(length, 'piece')} with weights")
        return tester.passes(chosen.union(parts[:length]))

    length = bisect_left(range(len(parts)), True, lo=min(1, len(parts)), key=suffices)
    while length < len(parts) and not tester.confirm(chosen.union(parts[:length])):
        length += 1
    return chosen.union(parts[:length])


def _pruned(tester: Tester, chosen: Choice, order: Sequence[Part]) -> Choice:
    """Bytes matter most, so weights go first.

    Like pieces go together, since each alone may change nothing.
    """
    history = [chosen]

    def drop(groups: Sequence[Sequence[Part]]) -> None:
        """Drop all of these groups, or else as many as can go of each half."""
        parts = {part for group in groups for part in group} & history[-1]
        if not parts:
            return
        progress.report(f"Dropping what is not needed from {count(len(history[-1]), 'piece')}")
        if tester.can_spare(history[-1], parts):
            history.append(history[-1] - parts)
        elif len(groups) > 1:
            drop(groups[: len(groups) // 2])
            drop(groups[len(groups) // 2 :])

    def left(free: bool) -> list[Part]:
        return [part for part in reversed(order) if part in history[-1] and part.is_free == free]

    drop([[part] for part in sorted(left(free=False), key=lambda part: -part.cost)])
    roles: dict[tuple[str, ...], list[Part]] = {}
    for part in left(free=True):
        roles.setdefault(part.role, []).append(part)
    drop(list(roles.values()))
    # Dropping one piece can make another needless, so where runs are cheap this goes on until none can go.
    while True:
        steps = len(history)
        for part in (*left(free=False), *left(free=True)) if tester.is_exact else left(free=True):
            drop([[part]])
        if steps == len(history) or not tester.is_exact:
            break
    # A quick answer may have been wrong. The first choice is confirmed, so some choice on the way does pass.
    if tester.confirm(history[-1]):
        return history[-1]
    return history[
        bisect_left(range(len(history) - 1), True, key=lambda step: not tester.confirm(history[step])) - 1
    ]

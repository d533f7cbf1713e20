"""What A's tensors hold on the user's data: their ranges, and a fair sample of their rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxlab import progress
from onnxlab.blame.case import Case
from onnxlab.blame.measuring.capture import Capture
from onnxlab.blame.quantization import glimpses
from onnxlab.blame.quantization.glimpses import Glimpse, RowForm
from onnxlab.errors import RunError
from onnxlab.graph import Node
from onnxlab.graph.editing import tapping
from onnxlab.runners import ModelRunner
from onnxlab.runners.pool import borrow
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held
from onnxlab.verdict.records import Evidence
from onnxlab.verdict.steps.driver import driving
from onnxlab.verdict.steps.replaying import Replay, replay, sequence_of
from onnxlab.verdict.steps.sequences import Generation

_GROUP = "calibration"
_MOST_FEEDS = 16
_FEWEST_ROWS, _MOST_ROWS = 128, 4096
_TOKENS, _MOST_TEXTS = 2048, 16  # that A writes in all; rows that it writes at once


class Observer:
    """Watches one tensor, as rows of `width` terms. With a `conv`, a row is a window that it reads."""

    def __init__(self, name: str, width: int = 1, conv: tuple[Node, Sequence[int]] | None = None) -> None:
        self.name, self.width = name, width
        self.form = RowForm(width, conv and (conv[1], dict(conv[0].attributes)))
        self.low, self.high = np.full(width, math.inf, np.float32), np.full(width, -math.inf, np.float32)
        self._pieces: list[np.ndarray] = []

    @property
    def is_filled(self) -> bool:
        return bool(self._pieces) and bool(np.isfinite([self.low, self.high]).all())

    @property
    def rows(self) -> np.ndarray:
        if len(self._pieces) > 1:
            joined = np.concatenate(self._pieces)
            self._pieces = [joined[np.random.default_rng(0).permutation(len(joined))]]
        return self._pieces[0]

    def take_in(self, glimpse: Glimpse | None) -> None:
        if glimpse:
            self.low, self.high = np.minimum(self.low, glimpse.low), np.maximum(self.high, glimpse.high)
            self._pieces.append(glimpse.rows)


def chosen_samples(evidence: Evidence, spares_some: bool) -> list[int]:
    """Those to calibrate on. The ones that are spared show how a fit does on other data."""
    numbers = sorted(evidence.trials)
    if spares_some and len(numbers) > 1:
        del numbers[::-3]
    return numbers[:: math.ceil(len(numbers) / _MOST_FEEDS)]


def observe(observers: Sequence[Observer], case: Case, feeds: Sequence[dict[str, Any]]) -> None:
    """Run A on these feeds, or else on that of `case`, which is the one that was blamed."""
    feeds, budget, model = feeds or [case.a.feed], case.memory_budget // 2, case.a.model
    rows = np.clip(budget // max(4 * sum(each.width for each in observers), 1), _FEWEST_ROWS, _MOST_ROWS)
    count = -(-int(rows) // len(feeds))
    for seed, feed in enumerate(feeds):
        for each in (each for each in observers if each.name in feed):
            each.take_in(glimpses.of_value(feed[each.name], each.form, count, seed))
    with borrow(case.timeout) as worker:
        computed = list(dict.fromkeys(each.name for each in observers if each.name in model.main.producers))
        shapes = Capture(worker, case.a._replace(feed=feeds[0]), "sizes").shapes(computed)
        for names in _within(shapes, budget):
            watching = [each for each in observers if each.name in names]
            wanted = [(Held(_GROUP, each.name), each.form) for each in watching]
            with ModelRunner(worker, tapping.tap(model, names), case.a.runtime, lean=True) as runner:
                for seed, feed in enumerate(feeds):
                    progress.report("Calibrating", seed, len(feeds))
                    with suppress(RunError):  # A decoder may not take a whole text at once.
                        runner.capture(_GROUP, names, feed, {})
                        seen = worker.call(glimpses.of_held, wanted, count, seed)
                        for each, glimpse in zip(watching, seen, strict=True):
                            each.take_in(glimpse)
        worker.call(tensor_store.drop, _GROUP)


def feeds_of(evidence: Evidence, numbers: Sequence[int], writes_anew: bool) -> list[dict[str, Any]]:
    """A generation is read as one text. A stream is left to blame's call.

    The text has the tokens that A chose, unless A `writes_anew`.
    """
    feeds = list[dict[str, Any]]()
    with replay(evidence) as replayed:
        for number in numbers:
            if (trial := evidence.trials[number]).length is None:
                feeds.append(trial.feed.a)
            elif (
                isinstance(text := sequence_of(evidence, number), Generation)
                and not text.decoder("A").reads_singly
            ):
                if writes_anew:
                    text = _varied(replayed, number, text, _TOKENS // len(numbers))
                (call,) = text.calls("A", text.tokens.shape[1], has_state=False)
                feeds.append(call.feed | text.first_state("A"))
    return feeds


def _varied(replayed: Replay, number: int, greedy: Generation, tokens: int) -> Generation:
    """About that many tokens, drawn by A's own odds after copies of the prompts.

    A few greedy texts are short and repeat themselves, so a weight that is fitted to them suits no other.
    """
    side, random = greedy.pair.a, np.random.default_rng(number)
    wanted = max(1, min(math.ceil(tokens / greedy.text.ids.size), _MOST_TEXTS // greedy.rows))
    for copies in dict.fromkeys((wanted, 1)):  # The model may take one number of rows only.
        a, b = (
            {
                name: np.repeat(x, copies, 0) if np.shape(x)[:1] == (greedy.rows,) else x
                for name, x in fed.items()
            }
            for fed in (greedy.first.a, greedy.first.b)
        )
        text = Generation(greedy.pair, greedy.first._replace(a=a, b=b), greedy.count)
        with (
            suppress(RunError),
            driving(text, side, replayed.worker, replayed.runner(side, number)) as driver,
        ):
            for step in range(text.count):
                progress.report("Letting A write text to calibrate on", step, text.count)
                (logits,) = driver.step([text.decoder("A").logits]).values()
                scores = logits.reshape(text.rows, -1)
                text.append(step, (scores + random.gumbel(size=scores.shape)).argmax(axis=1))
            return text
    return greedy


def _within(shapes: Mapping[str, tuple[int, ...]], budget: int) -> list[list[str]]:
    """The tensors in groups that each fit into that many bytes."""

    def numbered() -> Iterator[tuple[int, str]]:
        total = 0
        for name, shape in shapes.items():
            yield total // budget, name
            total += 4 * math.prod(shape)

    groups: dict[int, list[str]] = {}
    for number, name in numbered():
        groups.setdefault(number, []).append(name)
    return list(groups.values())

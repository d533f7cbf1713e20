"""The members of a `Comparison` that are about its steps."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from onnxlab import progress
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.inputs import prompts
from onnxlab.metrics.choices import Choices
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.records import Evidence, Sample
from onnxlab.verdict.steps.replaying import replay
from onnxlab.views import steps as step_views
from onnxlab.views.drawing.scene import Scene
from onnxlab.views.report import Part, Picture, Section, Table, Texts
from onnxlab.views.tables import frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEPS = {"sample": "int64", "step": "int64", "output": "string", "max_abs": "float64", "rel_l2": "float64"}
DIVERGENCES = {
    "sample": "int64",
    **dict.fromkeys(("step", "token_a", "token_b"), "Int64"),
    "margin": "float64",
    **dict.fromkeys(("text_a", "text_b"), "string"),
    "row": "int64",
}
TOKENS = {
    **dict.fromkeys(("row", "step", "token"), "int64"),
    "text": "string",
    "kl": "float64",
    **dict.fromkeys(("top_a", "top_b"), "object"),
    "differs": "bool",
}
_SHOWN_IN_FULL = 3  # samples in a report, and rows of each


class FreeRuns:
    """What B made of each sample on its own, as far as that was asked for. No tolerance bears on it."""

    def __init__(self) -> None:
        self.tokens: dict[int, list[list[int]]] = {}  # for each row
        self.choices: dict[int, list[tuple[Choices, ...]]] = {}  # at each step

    def add(self, sample: Sample, steps: list[tuple[Choices, ...]]) -> None:
        self.choices[sample.number] = steps
        rows = (_of_row(steps, row) for row in range(sample.rows))
        self.tokens.setdefault(sample.number, [[each.tokens_b[0] for each in row] for row in rows])


class StepMembers:
    """The part of `Comparison` that answers "from which step on do they differ?"."""

    __slots__ = ()
    _evidence: Evidence
    _judge: Judge
    _free_runs: FreeRuns

    @property
    def steps(self) -> pd.DataFrame:
        """A row per sample, step and output, with a column for each metric. It is empty without steps."""
        metrics = self._evidence.pair.options.metrics
        rows = (
            {"sample": sample.number, "step": number, "output": port.name}
            | {name: tally.mean for name, tally in zip(metrics, reading.tallies, strict=False) if tally}
            | {"max_abs": reading.gap.max_abs, "rel_l2": reading.gap.rel_l2}
            for sample in self._evidence.samples
            for number, step in enumerate(sample.steps)
            for port, reading in step.readings.items()
        )
        return frame(rows, dict.fromkeys([*STEPS, *metrics], "float64") | STEPS)

    @property
    def divergences(self) -> pd.DataFrame:
        """A row per prompt: the first step at which B chooses another token, and what each model writes.

        With a tokenizer, the first use runs B on its own for the prompts on which it diverges.
        """
        tokenizer, samples = self._evidence.pair.options.tokenizer, self._evidence.samples
        due = [each.number for each in samples if tokenizer is not None and _has_own_text(each)]
        if due := [number for number in due if number not in self._free_runs.tokens]:
            with progress.shown(), replay(self._evidence) as again:
                for number in due:
                    self._free_runs.tokens[number] = again.tokens_of_b(number)
        return self._divergences()

    def tokens(self, sample: int | None = None, side: str = "a") -> pd.DataFrame:
        """A row per token that one model generates, with the KL there, and both models' top choices.

        Args:
            sample: Its number. By default it is the one that `reason` names.
            side: "a" or "b": whose text to follow. If B's differs, its first use runs both models along it.

        Raises:
            OptionError: There is no such sample or side.

        Example:
            >>> result.tokens(0).nlargest(3, "kl")[["step", "text", "top_a", "top_b"]]
        """
        if side not in ("a", "b"):
            raise OptionError(f"side is {side!r}. Give 'a' or 'b'.")
        chosen = self._sample(sample)
        steps = [step.choices for step in chosen.steps]
        if side == "b" and _has_own_text(chosen):
            if chosen.number not in self._free_runs.choices:
                with progress.shown(), replay(self._evidence) as again:
                    self._free_runs.add(chosen, again.choices_along_b(chosen.number))
            steps = self._free_runs.choices[chosen.number]
        tokenizer = self._evidence.pair.options.tokenizer
        rows = (each for row in range(chosen.rows) for each in _tokens(_of_row(steps, row), side, tokenizer))
        return frame(rows, TOKENS)

    def _describe_steps(self, full: bool) -> Iterator[Part]:
        """Only a full report lets B run on its own."""
        by_sample = {
            each.sample.number: each.rank
            for each in sorted(self._judge.findings, key=lambda each: each.rank)
            if each.sample.steps
        }
        worst = sorted(by_sample, key=by_sample.__getitem__, reverse=True)[: _SHOWN_IN_FULL if full else 1]
        if not worst:
            return
        with suppress(OnnxLabError):  # The files may have changed since, and the report must still open.
            for number in worst if full else ():
                self.tokens(number, "b")
            if full:
                self.divergences  # noqa: B018
        table, steps = self._divergences(), self.steps
        idle = [name for name in table if table[name].isna().all() or (name == "row" and not table.row.any())]
        if table.step.notna().any():
            yield Section.of_table("Divergences", Table(table.drop(columns=idle), 10))
        for number in worst:
            first = table.step[table["sample"] == number].min()
            scene = step_views.error_by_step(
                steps[steps["sample"] == number], None if pd.isna(first) else first
            )
            parts: list[Part] = [
                Picture(partial(_figure, scene), "The error at each step"),
                *self._texts(number),
            ]
            yield Section(f"Steps of sample {number}", parts)

    def _texts(self, number: int) -> Iterator[Texts]:
        is_known = number in self._free_runs.choices
        in_a, in_b = self.tokens(number), self.tokens(number, "b" if is_known else "a")
        for row in in_a.row.unique()[:_SHOWN_IN_FULL]:
            a, b = in_a[in_a.row == row], in_b[in_b.row == row]
            if is_known or not a.differs.any():
                yield Texts({"a": a, "b": b})
            else:
                yield Texts(
                    {"a": a, "b": step_views.shared_start(a)}, "… to_html() and explore() let B go on."
                )

    def _sample(self, number: int | None) -> Sample:
        raise NotImplementedError

    def _divergences(self) -> pd.DataFrame:
        """It runs no model, so B's own text is there only if it is known."""
        rows = (
            {"sample": sample.number, "row": row} | self._divergence(sample, row)
            for sample in self._evidence.samples
            if sample.steps
            for row in range(1 if sample.tokens is None else sample.rows)
        )
        return frame(rows, DIVERGENCES)

    def _divergence(self, sample: Sample, row: int) -> dict[str, Any]:
        if sample.tokens is None:
            return self._in_stream(sample)
        choices, found = _of_row([step.choices for step in sample.steps], row), dict[str, Any]()
        in_a = [each.tokens_a[0] for each in choices]
        if first := sample.first_other_token(row):
            step, each = first
            found = {
                "step": step,
                "token_a": each.tokens_a[0],
                "token_b": each.tokens_b[0],
                "margin": each.margin,
            }
        elif "B" in sample.errors:
            found = {"step": len(choices)}
        if (tokenizer := self._evidence.pair.options.tokenizer) is not None:
            in_b = self._free_runs.tokens.get(sample.number)
            found["text_a"] = prompts.decode(tokenizer, in_a)
            found["text_b"] = (
                (prompts.decode(tokenizer, in_b[row]) if in_b else None) if first else found["text_a"]
            )
        return found

    def _in_stream(self, sample: Sample) -> dict[str, Any]:
        """A stream has no tokens. It diverges where a metric sees another class, or else where it fails."""
        for number, step in enumerate(sample.steps):
            for flip in (flip for reading in step.readings.values() for flip in reading.flips):
                classes = {"token_a": flip.class_a, "token_b": flip.class_b}
                return {"step": number, "row": flip.row} | {
                    k: int(v) for k, v in classes.items() if isinstance(v, int)
                }
        failing = (each for each in self._judge.findings if each.sample.number == sample.number)
        steps = [each.step for each in failing if each.status == "mismatch" and each.step is not None]
        return {"step": min(steps, default=None)}


def _figure(scene: Scene) -> "Figure":
    from onnxlab.views.drawing.graph_figure import as_figure

    return as_figure(scene)


def _has_own_text(sample: Sample) -> bool:
    return sample.first_other_token() is not None


def _of_row(steps: Sequence[Sequence[Choices]], row: int) -> list[Choices]:
    return [each for step in steps for each in step if each.row == row]


def _tokens(choices: Sequence[Choices], side: str, tokenizer: Any) -> Iterator[tuple[Any, ...]]:
    def top(tokens: Sequence[int], probabilities: Sequence[float]) -> list[tuple[Any, float]]:
        words = tokens if tokenizer is None else [prompts.decode(tokenizer, [token]) for token in tokens]
        return list(zip(words, probabilities, strict=True))

    tokens = [(each.tokens_a if side == "a" else each.tokens_b)[0] for each in choices]
    texts: Sequence[str | None] = (
        [None] * len(tokens) if tokenizer is None else prompts.pieces(tokenizer, tokens)
    )
    for step, each in enumerate(choices):
        tops = top(each.tokens_a, each.probabilities_a), top(each.tokens_b, each.probabilities_b)
        yield each.row, step, tokens[step], texts[step], each.kl, *tops, each.tokens_a[0] != each.tokens_b[0]

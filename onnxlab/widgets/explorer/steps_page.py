"""The Steps tab: the error against the step, and what both models write."""

from collections.abc import Callable
from typing import NamedTuple

import ipywidgets as w
import pandas as pd
import traitlets

from onnxlab import progress
from onnxlab.comparing import Comparison, report
from onnxlab.errors import OnnxLabError
from onnxlab.views import html, steps
from onnxlab.views.cells import number
from onnxlab.widgets.common import STATIC
from onnxlab.widgets.common.elements import Hint, Scripted, Text, box, problem, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.picture import Drawing
from onnxlab.widgets.common.runs import Result, warm_sessions
from onnxlab.widgets.explorer.page import NOT_COMPARED, Code, Page

_MOST_PROMPTS = 1_000  # in the menu
_CULPRITS = 3
_TOKEN_HINT = "Click a step or a token for both models' top choices there, and to blame it."


class Tokens(Scripted):
    """Texts in which a token can be clicked. A key is the side and the step, such as "a12"."""

    _esm = STATIC / "tokens.js"
    value = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_click: Callable[[str], None]) -> None:
        super().__init__()
        self.on_msg(lambda _, message, __: on_click(message["key"]))

    @property
    def html(self) -> html.Html:
        return html.Html(self.value)


class _Prompt(NamedTuple):
    sample: int
    row: int


class StepsPage(Page):
    """A click on a step or on a token blames that step, here and in the Culprits tab."""

    title = "Steps"
    _tokens: dict[str, pd.DataFrame]  # of the chosen prompt, by side
    _step: int | None  # that was clicked
    _blamed: int | None  # whose culprits are shown

    def __init__(self, host: Host, on_blame: Callable[[int, int], None]) -> None:
        self._host, self._on_blame = host, on_blame
        self._comparison: Comparison | None = None
        self._steps: pd.DataFrame | None = None  # once the page is filled
        self._menu = w.Dropdown(description="prompt")
        self._menu.observe(host.action(lambda _: self._show_prompt()), "value")
        self._chart = Drawing(host.action(lambda key, _: self._choose(f"a{key}")), fixed=True)
        self._texts = Tokens(host.action(self._choose))
        self._note, self._choices, self._culprits = Text(), Text(), Text()
        self._hint = Hint()
        parts = (
            box("onnxlab-boxes", self._menu),
            self._note,
            self._chart,
            self._texts,
            self._hint,
            self._choices,
            self._culprits,
        )
        self.widget = box("onnxlab-stack onnxlab-result", *parts)
        self._forget()

    def update(self, result: Result) -> None:
        if result.comparison is not self._comparison or result.comparison is None:
            self._comparison, self._steps = result.comparison, None
            self._note.value = html.muted(NOT_COMPARED) if result.comparison is None else ""
            self._forget()
            show(self._menu, False)

    def open(self) -> None:
        if (comparison := self._comparison) is None or self._steps is not None:
            return
        self._menu.options = []
        self._steps = comparison.steps
        samples = [int(sample) for sample in self._steps["sample"].unique()[:_MOST_PROMPTS]]
        prompts = [
            (_label(sample, row, tokens), _Prompt(sample, row))
            for sample in samples
            for row, tokens in _rows(comparison.tokens(sample))
        ]
        self._menu.options = prompts
        self._menu.value = next(
            (each for _, each in prompts if each.sample == comparison.worst_sample), prompts[0][1]
        )
        show(self._menu, len(prompts) > 1)
        self._show_prompt()

    def work(self, is_open: bool) -> None:
        comparison, prompt, step = self._comparison, self._menu.value, self._step
        if not is_open or comparison is None or prompt is None:
            return
        with warm_sessions():
            if self._tokens and "b" not in self._tokens:
                in_b = comparison.tokens(prompt.sample, "b")
                with self._host.painting:
                    if prompt == self._menu.value and comparison is self._comparison:
                        self._tokens["b"] = in_b[in_b.row == prompt.row]
                        self._texts.value = steps.side_by_side(self._tokens)
            if step is not None and step != self._blamed:
                progress.report(f"Blaming step {step}")
                found = _culprits(comparison.at(step, prompt.sample), step)
                with self._host.painting:
                    if (prompt, step) == (self._menu.value, self._step):
                        self._culprits.value, self._blamed = found, step

    def reset(self) -> None:
        if self._steps is not None:
            self._steps = None
            self.open()

    def release(self) -> None:
        self._comparison = None

    @property
    def is_filled(self) -> bool:
        return self._steps is not None

    def code(self) -> Code:
        if self._steps is None:
            return Code()
        blamed = (
            ()
            if self._blamed is None
            else (f"comparison.at({self._blamed}, {self._menu.value.sample}).culprits",)
        )
        return Code(shown=("comparison.divergences", *blamed))

    def _forget(self) -> None:
        self._tokens, self._step, self._blamed = {}, None, None
        self._texts.value = self._texts.selected = self._choices.value = self._culprits.value = ""
        self._hint.say("")
        show(self._chart, False)

    def _show_prompt(self) -> None:
        comparison, prompt = self._comparison, self._menu.value
        if comparison is None or prompt is None or self._steps is None:
            return
        with self._host.painting:
            self._forget()
            rows, tokens = (
                self._steps[self._steps["sample"] == prompt.sample],
                comparison.tokens(prompt.sample),
            )
            first = comparison.divergences.step[0] if tokens.empty else None  # A stream's takes no run.
            scene = steps.error_by_step(rows, None if pd.isna(first) else first)
            self._chart.paint(lambda *_: scene, "", meaning=prompt)
            show(self._chart, True)
            if len(tokens):
                self._tokens = {"a": tokens[tokens.row == prompt.row]}
                texts = {**self._tokens, "b": steps.shared_start(self._tokens["a"])}
                self._texts.value = steps.side_by_side(texts, "B is going on by itself…")
            self._hint.say(_TOKEN_HINT if len(tokens) else "Click a step to blame it.")

    def _choose(self, key: str) -> None:
        side, step, sample = key[0], int(key[1:]), self._menu.value.sample
        assert self._steps is not None
        with self._host.painting:
            self._texts.selected, self._choices.value = key, ""
            tokens = self._tokens.get(side, self._tokens.get("a"))
            for token in () if tokens is None else tokens[tokens.step == step].itertuples():
                title = f"Step {step} of {side.upper()}'s text, with a KL of {number(token.kl)}"  # type: ignore[arg-type]
                self._choices.value = html.section(title, html.table(steps.top_choices(token)))
            # Blame follows A's text, which may be the shorter.
            step = min(step, int(self._steps.step[self._steps["sample"] == sample].max()))
            self._chart.select(str(step))
            if step != self._step:
                self._step, self._blamed, self._culprits.value = step, None, ""
                self._on_blame(sample, step)


def _rows(tokens: pd.DataFrame) -> list[tuple[int, pd.DataFrame]]:
    """A stream has no tokens, and counts as one row."""
    return [(int(row), tokens[tokens.row == row]) for row in tokens.row.unique()] or [(0, tokens)]


def _label(sample: int, row: int, tokens: pd.DataFrame) -> str:
    shared = len(steps.shared_start(tokens))
    fate = "the same tokens" if shared == len(tokens) else f"another token at step {shared}"
    return f"sample {sample}{f', row {row}' if row else ''}: {fate}"


def _culprits(blamed: Comparison, step: int) -> html.Html:
    try:
        culprits = blamed.culprits
    except OnnxLabError as error:
        return problem(error, "No culprits", "warn")
    if culprits.empty:
        return html.muted(f"No layer adds error of its own at step {step}.")
    made = int(culprits.step[0])
    title = (
        f"Culprits at step {step}"
        if made == step
        else f"Step {step} is handed bad state. Culprits at step {made}"
    )
    return html.section(
        f"{title} of A's text" if len(blamed.tokens()) else title,
        html.table(report.brief_layers(culprits), _CULPRITS),
    )

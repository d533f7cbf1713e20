"""The error against the step, and generated text with each token shaded by its KL."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

import pandas as pd

from onnxlab.views import html
from onnxlab.views.cells import number
from onnxlab.views.drawing.chart import Dot, chart
from onnxlab.views.drawing.scene import Scene
from onnxlab.views.html import Html
from onnxlab.views.palette import RED
from onnxlab.wording import count, plain

_MOST_TOKENS = 1_000  # of one text
_PALEST, _DARKEST = -3, 0  # KL, in powers of ten
_SHARES = ("top1", "decisions")
_TEXT = (
    "white-space:pre-wrap;overflow-wrap:anywhere;font:12.5px/1.75 ui-monospace,Menlo,Consolas,monospace;"
    "max-height:22em;overflow-y:auto"
)


def error_by_step(steps: pd.DataFrame, first_wrong: int | None) -> Scene:
    """One sample's rows of `steps`. A step is as good as its worst output, and its number is its key."""
    column, name = ("kl", "KL") if "kl" in steps and steps.kl.notna().any() else ("max_abs", "Largest error")
    failed = steps.max_abs.isna()
    errors = steps[column].mask(failed, math.inf).groupby(steps.step).max()
    if share := next((each for each in _SHARES if each in steps), None):
        marked = (steps[share].lt(1) | failed).groupby(steps.step).any()
        usual, legend = "match", {"match": "same choice", "mismatch": "another choice"}
    else:
        marked = pd.Series(errors.index == first_wrong, errors.index)
        usual, legend = "context", {} if first_wrong is None else {"mismatch": "first to fail"}
    dots = [
        Dot(str(step), step, error, "mismatch" if is_marked else usual, f"step {step}: {number(error)}")
        for step, error, is_marked in zip(errors.index, errors, marked, strict=True)
    ]
    return chart(dots, f"{name} at each step", "step", legend)


def side_by_side(texts: Mapping[str, pd.DataFrame], rest: str = "") -> Html:
    """`texts` holds one row's `tokens` for "a" and for "b". `rest` stands for what B's text lacks."""
    columns = (
        Html('<div style="flex:1 1 280px;min-width:0"><b>{}</b><div style="{}">{}{}</div></div>').format(
            side.upper(),
            _TEXT,
            html.join(*_spans(tokens, side)),
            html.muted(rest) if rest and side == "b" else "",
        )
        for side, tokens in texts.items()
    )
    scale = (_span(number(10.0**power), 10.0**power) for power in range(_PALEST, _DARKEST + 1))
    legend = html.join("KL: ", Html(" ").join(scale), ". Underlined: the other model would choose otherwise.")
    return Html('<div style="display:flex;flex-wrap:wrap;gap:6px 24px;margin:4px 0">{}</div>{}').format(
        html.join(*columns), html.muted(legend)
    )


def shared_start(tokens: pd.DataFrame) -> pd.DataFrame:
    """One row's tokens, as far as both models choose them."""
    return tokens[~tokens.differs.cummax()]


def top_choices(token: Any) -> pd.DataFrame:
    """Both models' best tokens at one row of `tokens`."""
    rows = [(_word(a), p, _word(b), q) for (a, p), (b, q) in zip(token.top_a, token.top_b, strict=True)]
    return pd.DataFrame(rows, columns=["A's choice", "A's probability", "B's choice", "B's probability"])


def _spans(tokens: pd.DataFrame, side: str) -> Iterator[Html]:
    for token in tokens.head(_MOST_TOKENS).itertuples():
        each: Any = token
        text = f"{each.token} " if pd.isna(each.text) else each.text.replace("\n", "↵\n")
        tops = (
            f"{letter}: " + ", ".join(f"{_word(word)} {share:.0%}" for word, share in top[:3])
            for letter, top in (("A", each.top_a), ("B", each.top_b))
        )
        tooltip = "&#10;".join(
            escape(plain(line)) for line in (f"step {each.step}, KL {number(each.kl)}", *tops)
        )
        yield _span(text, each.kl, each.differs, f' data-key="{side}{each.step}" title="{tooltip}"')
    if len(tokens) > _MOST_TOKENS:
        yield html.muted(f"… and {count(len(tokens) - _MOST_TOKENS, 'more token')}")


def _span(text: str, kl: float, is_other: bool = False, attributes: str = "") -> Html:
    level = (math.log10(max(kl, 10.0**_PALEST)) - _PALEST) / (_DARKEST - _PALEST) if math.isfinite(kl) else 1
    red, green, blue = bytes.fromhex(RED[1:])
    style = f"background:rgba({red},{green},{blue},{0.65 * min(level, 1) ** 2:.2f});padding:2px 0"
    style += ";border-bottom:2px solid" * is_other
    return Html(f'<span style="{style}"{attributes}>{html.join(text)}</span>')


def _word(word: object) -> str:
    """In quotes, so that a space shows."""
    return f"“{plain(word)}”" if isinstance(word, str) else str(word)

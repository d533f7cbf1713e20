"""How one node looks: its label, its size, and the shapes that draw it. Sizes are in pixels."""

import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple
from unicodedata import east_asian_width

from onnxlab.views.palette import GREY, INK, MUTED, RED, look
from onnxlab.wording import plain, shorten

# Turns text from a model into text that the medium can show.
Spell = Callable[[object], str]

_LINE_LENGTH, _MOST_LINES, _LEADING = 28, 3, 1.25
_CONSTANT_LENGTH, _BADGE = 16, 14
_QUIET = ("same", "context")
_BLOCKS = ("block", "series")


class Rect(NamedTuple):
    """A rounded rectangle around (x, y), filled with `colour` at `opacity` and outlined in it."""

    x: float
    y: float
    width: float
    height: float
    radius: float
    colour: str
    opacity: float
    outline: float = 0
    dashed: bool = False


class Text(NamedTuple):
    """One line, with its `align` (left, center or right) at (x, y)."""

    x: float
    y: float
    text: str
    size: float
    colour: str = INK
    bold: bool = False
    align: Literal["left", "center", "right"] = "center"

    @property
    def baseline(self) -> float:
        return self.y + 0.34 * self.size


@lru_cache(maxsize=4096)
def text_width(text: str, size: float, bold: bool = False) -> float:
    """An estimate that suits DejaVu Sans, which is wider than the fonts that browsers use."""
    return sum(map(_character_width, text)) * size * (1.12 if bold else 1)


def _character_width(character: str) -> float:
    if character in "ijlftrI.,:;'|/\\()[] -":
        return 0.36
    if character in "mwMW@%…" or east_asian_width(character) in "WF":
        return 1
    return 0.73 if character.isupper() or not character.isascii() else 0.62


def is_marked(status: str) -> bool:
    return status not in _QUIET


def badge(x: float, y: float, status: str) -> list[Rect | Text]:
    colour, mark = look(status)
    return [Rect(x, y, _BADGE, _BADGE, _BADGE / 2, colour, 1), Text(x, y, mark, 10, "white", bold=True)]


@dataclass(frozen=True)
class Box:
    """A node's frame and the lines of text in it."""

    kind: str
    status: str
    lines: list[Text]  # not placed yet
    tooltip: str
    heat: float | None = None

    @classmethod
    def of(cls, node: Mapping[str, Any], side: str | None, spell: Spell) -> "Box":
        """The box for a node in panel a or b, or in the only panel if `side` is None."""
        kind, status = node.get("kind", "node"), node.get("status", "same")
        op, name = (on_side(node, key, side) for key in ("op", "name"))
        if side is None and node.get("op_b") not in (None, "", op):
            op = f"{op} → {node['op_b']}"
        note = node.get("note") or (name if kind in ("input", "output") and name != op else "")
        if kind == "constant":
            texts, size = [_tail(spell(op))], 10
        else:
            texts = _wrapped(spell(op), _MOST_LINES)
            size = 11 if kind == "collapsed" or len(texts) > 1 else 12
        bold = kind in _BLOCKS or (is_marked(status) and kind != "constant")
        colour = MUTED if kind in ("constant", "collapsed") and not is_marked(status) else INK
        lines = [Text(0, 0, text, size, colour, bold) for text in texts]
        lines += [Text(0, 0, line, 10, MUTED) for line in _wrapped(spell(note), 2)]
        facts = dict.fromkeys(plain(fact) for fact in (op, name, note, status) if fact)
        return cls(kind, status, lines, "\n".join(facts), node.get("heat"))

    @cached_property
    def size(self) -> tuple[float, float]:
        width = max((text_width(line.text, line.size, line.bold) for line in self.lines), default=0)
        height = sum(line.size * _LEADING for line in self.lines)
        padding = 7 if self.kind == "constant" else 18 if self.kind in _BLOCKS else 11
        return round(max(width + 20 + self._indent, 48)), round(max(height, 12) + padding)

    @property
    def _indent(self) -> float:
        return _BADGE + 2 if is_marked(self.status) else 0

    def parts(self, x: float, y: float) -> list[Rect | Text]:
        """What to draw for a box centred on (x, y), from back to front."""
        width, height = self.size
        radius = 13 if self.kind in ("input", "output") else 2 if self.kind == "constant" else 5
        colour = look(self.status).colour
        opacity, outline = (0.1, 1.0) if colour == GREY else (0.16, 1.5)
        frame = Rect(x, y, width, height, min(radius, height / 2), colour, opacity, outline)
        if self.kind in ("constant", "collapsed") and colour == GREY:
            frame = frame._replace(opacity=0.02, dashed=self.kind == "collapsed")
        if self.heat is not None:
            frame = frame._replace(colour=RED, opacity=0.03 + 0.4 * self.heat, outline=0.5 + self.heat)
        parts: list[Rect | Text] = [frame]
        if self.kind == "series":  # the edges of a stack
            for step in (1, 2):
                parts.append(Rect(x + width / 2 + 3 * step, y, 1.3, height - 8 * step, 0, frame.colour, 0.8))
        if is_marked(self.status):
            parts += badge(x - width / 2 + _BADGE / 2 + 6, y, self.status)
        top = y - sum(line.size for line in self.lines) * _LEADING / 2
        for line in self.lines:
            parts.append(line._replace(x=x + self._indent / 2, y=top + line.size * _LEADING / 2))
            top += line.size * _LEADING
        return parts


def on_side(attributes: Mapping[str, Any], key: str, side: str | None) -> Any:
    """A node's or edge's attribute, in B's version if there is one and this is B's panel."""
    return (side == "b" and attributes.get(f"{key}_b")) or attributes.get(key) or ""


def _tail(name: str) -> str:
    """The end of a weight's name, which tells it from its neighbours. Whole names make a row too wide."""
    if len(name) <= _CONSTANT_LENGTH:
        return name
    return "…" + re.sub(r"^[^._/]{0,8}[._/]", "", name[-_CONSTANT_LENGTH:])  # start at a word, if one is near


def _wrapped(text: str, most: int) -> list[str]:
    """Lines that break at spaces. A long name loses its middle instead."""
    if len(text) <= _LINE_LENGTH:
        return [text] if text else []
    words = " ".join(shorten(word, _LINE_LENGTH - 2) for word in text.replace(" …", "…").split())
    return textwrap.wrap(words, _LINE_LENGTH, max_lines=most, placeholder=" …", break_on_hyphens=False)

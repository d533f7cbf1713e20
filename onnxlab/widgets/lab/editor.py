"""The pattern box: an ordinary text area, with colours, an underline and completions laid over it."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w
import traitlets

from onnxlab.errors import PatternError
from onnxlab.graph import Model
from onnxlab.patterns import vocabulary
from onnxlab.widgets.common import STATIC
from onnxlab.widgets.common.elements import Scripted, box, show
from onnxlab.widgets.common.host import Host

PLACEHOLDER = "s = Sigmoid(x)\ny = Mul(x, s)\n=>\ny = HardSwish(x)"


class Assistant(Scripted):
    """Works on the text area that stands before it. The text itself never passes through here."""

    _esm = STATIC / "assistant.js"
    operators: Any = traitlets.List().tag(sync=True)  # a label, its uses and its attributes
    conditions = traitlets.List(list(vocabulary.CONDITIONS)).tag(sync=True)
    mistake = traitlets.Dict().tag(sync=True)  # a text, and the line and column that are wrong in it
    # A text of the user's, and the one that took its place.
    replaced = traitlets.List(traitlets.Unicode()).tag(sync=True)


class Editor:
    """When a starter or a selection replaces typed text, Ctrl+Z or a button brings that back."""

    def __init__(self, text: str, host: Host, on_edit: Callable[[], None]) -> None:
        self._on_edit = on_edit
        self._area = w.Textarea(text, description="pattern", placeholder=PLACEHOLDER, rows=_rows(text))
        self._area.observe(self._edited, "value")
        self._assistant = Assistant()
        self._offered = ""  # the last text that the lab wrote, and not the user
        self._earlier: list[str] = []
        self.starters = w.Dropdown(options=[("choose…", "")], description="starter")
        self.starters.observe(host.action(self._start_from), "value")
        self.back = host.button("Bring my text back", self._bring_back, "Restore the text that was replaced")
        show(self.back, False)
        self.widget = box("onnxlab-editor", self._area, self._assistant)

    @property
    def text(self) -> str:
        return self._area.value

    @text.setter
    def text(self, text: str) -> None:
        self._area.value = text

    def offer(self, text: str) -> None:
        """Put a text in the place of the user's, which is kept."""
        if self.text.strip() and self.text not in (self._offered, text):
            self._earlier.append(self.text)
        self._assistant.replaced = [self.text, text]
        self.text = self._offered = text
        show(self.back, bool(self._earlier))

    def suit(self, model: Model, starters: Mapping[str, str]) -> None:
        """Offer the words of this model, and these starters by their labels."""
        self._assistant.operators = [list(each) for each in vocabulary.operators(model)]
        self.starters.options = [("choose…", ""), *starters.items()]

    def underline(self, text: str, error: PatternError | None) -> None:
        found = (
            {"text": text, "line": error.line, "column": error.column or 1} if error and error.line else {}
        )
        self._assistant.mistake = found

    def _edited(self, change: Any) -> None:
        self._area.rows = _rows(change.new)
        if self._earlier[-1:] == [change.new]:
            self._earlier.pop()
            show(self.back, bool(self._earlier))
        self._on_edit()

    def _start_from(self, change: Any) -> None:
        if change.new:
            self.offer(change.new)
            self.starters.value = ""

    def _bring_back(self) -> None:
        """What was typed meanwhile is kept in its turn."""
        if self._earlier:
            text = self._earlier.pop()
            self.offer(text)
            self._offered = ""


def _rows(text: str) -> int:
    return min(max(text.count("\n") + 2, 5), 18)

"""A path, Save and Replace. Nothing is replaced unless Replace is pressed for that very file and model."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ipywidgets as w

from onnxlab.files import typed_path
from onnxlab.views import html, naming
from onnxlab.widgets.common.elements import Text, box, show
from onnxlab.widgets.common.host import Host


class _State(NamedTuple):
    """What a press of Save was about."""

    model: object
    target: Path
    stamp: tuple[int, int] | None  # of the file that is there


class Saver:
    """Its news and its errors appear beside its buttons."""

    def __init__(
        self, host: Host, name: str, model: Callable[[], object], write: Callable[[Path], str]
    ) -> None:
        """`model` returns what would be saved, or raises why nothing can be. `write` returns the news."""
        self._model, self._write = model, write
        self._asked: _State | None = None
        self._saved: _State | None = None
        self.news = Text("onnxlab-news")
        self._path = w.Text(name, description="path")
        self._path.observe(lambda _: self.say(""), "value")
        save = host.button("Save", self._save, "Write the model to this path", self.news)
        save.add_class("onnxlab-default")
        self._replace = host.button("Replace", self._confirm, "Write over the file that is there", self.news)
        self._replace.button_style = "danger"
        self.widget = box("onnxlab-saver", self._path, save, self._replace)
        self.say("")

    def say(self, news: str) -> None:
        """Whatever happens next withdraws the question."""
        self._asked, self.news.value = None, html.muted(news) if news else ""
        show(self._replace, False)

    def _state(self) -> _State:
        model, target = self._model(), typed_path(self._path.value)
        found = target.stat() if target.exists() else None
        return _State(model, target, (found.st_mtime_ns, found.st_size) if found else None)

    def _save(self) -> None:
        news = self.news.value
        self.say("")
        state = self._state()
        if state == self._saved:
            self.news.value = news or html.muted("That file holds this model already.")
        elif state.stamp is None:
            self._finish(state)
        else:
            self._asked = state
            advice = "Press Replace to write over it, or choose another path."
            self.news.value = html.verdict(
                "Not saved", f"{naming.discreet(state.target)} exists. {advice}", "warn"
            )
            show(self._replace, True)

    def _confirm(self) -> None:
        if (asked := self._asked) is None:
            return
        self.say("")
        if self._state() == asked:
            self._finish(asked)
        else:
            self._save()

    def _finish(self, state: _State) -> None:
        self.say(f"Saving {naming.discreet(state.target)}…")
        self.say(self._write(state.target))
        self._saved = self._state()

"""What is being done, how far it is, and the button that ends it."""

import ipywidgets as w

from onnxlab.views import html
from onnxlab.widgets.common.elements import Hint, show


class Status(w.Box):
    """It appears with the first report, and its owner hides it."""

    def __init__(self, stop: w.Button, synchronous: bool) -> None:
        self._step, self._bar = Hint(), w.FloatProgress(max=1)
        self._last = "", 0, 0
        super().__init__([self._step, self._bar, stop], _dom_classes=["onnxlab-status"])
        show(stop, not synchronous)  # A busy kernel would not hear it.
        show(self, False)

    def report(self, label: str, done: int = 0, total: int = 0) -> None:
        """A `progress.Listener`."""
        if (label, done, total) != self._last or self.layout.display == "none":  # Most reports are repeats.
            self._last = label, done, total
            self._step.value, self._bar.value = html.join(label), (done + 0.5) / total if total else 0.1
            show(self, True)

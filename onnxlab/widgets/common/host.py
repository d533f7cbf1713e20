"""What a view offers to its parts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ipywidgets as w

from onnxlab.widgets.common.elements import Text, problem


class Host:
    """Turns functions into handlers, whose errors are shown and whose changes reach the snapshot."""

    def __init__(self, request: Callable[[], None], cancel: Callable[[], None]) -> None:
        """`request` asks for background work, and `cancel` stops the work that is under way."""
        self.request, self.cancel = request, cancel
        self.trouble = Text()
        self.painting = threading.RLock()  # A click and a new result may both want the same picture.

    def action(self, act: Callable[..., object], place: Text | None = None) -> Callable[..., None]:
        """An error shows in `place`, or else at the top of the view."""

        def handle(*arguments: object) -> None:
            self.trouble.value = ""
            with reporting(place or self.trouble):
                act(*arguments)
            self.request()

        return handle

    def button(
        self, description: str, act: Callable[[], object], tooltip: str = "", place: Text | None = None
    ) -> w.Button:
        """The browser drops the second half of a double click on it."""
        button = w.Button(description=description, tooltip=tooltip or description)
        button.on_click(self.action(lambda _: act(), place))
        return button.add_class("onnxlab-once")


@contextmanager
def reporting(place: Text) -> Iterator[None]:
    """An error in a handler or a thread would show nowhere."""
    try:
        yield
    except Exception as error:
        place.value = problem(error)

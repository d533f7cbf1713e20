"""What a view offers to its parts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ipywidgets as w

from onnxlab import progress
from onnxlab.widgets.common.elements import Text, problem
from onnxlab.widgets.common.jobs import Jobs


class Host:
    """Turns functions into handlers, whose errors are shown and whose changes reach the snapshot."""

    def __init__(self, request: Callable[[], None], synchronous: bool) -> None:
        """`request` asks for the view's background work."""
        self.request, self.synchronous = request, synchronous
        self.side_jobs: list[Jobs] = []
        self.trouble = Text()
        self.painting = threading.RLock()  # A click and a new result may both want the same picture.

    def side_job(self, work: Callable[[], None], listener: progress.Listener, place: Text) -> Jobs:
        """Long work with a thread of its own, which neither a control nor the view's Cancel ends."""

        def serve() -> None:
            try:
                with reporting(place):
                    work()
            finally:
                self.request()

        self.side_jobs.append(Jobs(serve, listener, self.synchronous))
        return self.side_jobs[-1]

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

"""The explorer's tabs, and the line that says which block they are limited to."""

from collections.abc import Iterator

import ipywidgets as w

from onnxlab.views import html
from onnxlab.views.block_map import Part
from onnxlab.widgets.common.elements import Text, box, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.runs import Result
from onnxlab.widgets.explorer.page import Page


class Tabs:
    """Passes on to every page what happens in the explorer."""

    def __init__(self, pages: list[Page], first: Page, host: Host) -> None:
        self.pages = pages
        self._tabs = w.Tab([page.widget for page in pages])
        for index, page in enumerate(pages):
            self._tabs.set_title(index, page.title)
        self.turn_to(first)
        self._tabs.observe(host.action(lambda _: self.current.open()), "selected_index")
        self._block = Text()
        self._limit = box("onnxlab-limit", self._block, host.button("Show all", lambda: self.restrict(None)))
        show(self._limit, False)
        self.widget = box("onnxlab-stack", self._tabs, self._limit)
        first.open()

    @property
    def current(self) -> Page:
        return self.pages[self._tabs.selected_index or 0]

    def turn_to(self, page: Page) -> None:
        self._tabs.selected_index = self.pages.index(page)

    def update(self, result: Result) -> None:
        for page in self.pages:
            page.update(result)
        self.current.open()

    def work(self) -> None:
        for page in self.pages:
            page.work(page is self.current)

    def reset(self) -> None:
        for page in self.pages:
            page.reset()

    def follow(self) -> None:
        for page in self.pages:
            page.follow()

    def restrict(self, level: Part | None) -> None:
        name, keys = "", None
        if level:
            name, keys = level.block if level.kind == "block" else level.label, set(level.keys)
            self._block.value = html.muted(f"The tables list only what is in {name}.")
        show(self._limit, level is not None)
        for page in self.pages:
            page.restrict(name, keys)

    def snapshots(self) -> Iterator[tuple[Page, html.Html]]:
        """Every page that was filled. The open one and the answers are unfolded."""
        for page in self.pages:
            if page.is_filled and (body := page.snapshot()):
                unfolded = page is self.current or page.title in ("Changes", "Culprits", "Repair", "Speed")
                yield page, html.section(page.title, body, open=unfolded)

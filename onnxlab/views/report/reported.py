"""The base of every result that has a report."""

import os
from collections.abc import Iterable

from onnxlab.views import html
from onnxlab.views.report.parts import Part
from onnxlab.views.report.to_html import as_html
from onnxlab.views.report.to_text import as_text


class Reported:
    """A result that shows itself as text, in a notebook and as a page, all from `_describe`."""

    __slots__ = ()

    def _describe(self, full: bool) -> Iterable[Part]:
        """The report, with its finding first. A `full` one also has what is slow to compute."""
        raise NotImplementedError

    def _title(self) -> str:
        """The heading of the page."""
        raise NotImplementedError

    def _closing(self) -> Iterable[Part]:
        """What ends the page, such as how to reproduce the result."""
        return ()

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The full report as one self-contained page.

        Args:
            path: A file to write it to as well.

        Raises:
            OptionError: The file cannot be written, or holds something other than a report.

        Example:
            >>> result.to_html("report.html")
        """
        body = as_html([*self._describe(full=True), *self._closing()], full=True)
        return html.page(self._title(), body, path)

    def _repr_html_(self) -> str:
        return str(as_html(self._describe(full=False)))

    def __repr__(self) -> str:
        return as_text(self._describe(full=False))


def describe(result: Reported, full: bool = False) -> list[Part]:
    """A result's report, for a larger report to include. The parts are no public interface."""
    return list(result._describe(full))  # noqa: SLF001

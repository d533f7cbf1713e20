"""The rules of a diff, as a table and as one text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from onnxlab.alignment import Alignment
from onnxlab.wording import count, plain

if TYPE_CHECKING:
    from onnxlab.diffing.learning.lessons import Lesson

COLUMNS = {
    "rule": "string",
    "count": "int64",
    "regions": "object",
    "reason": "string",
    "status": "string",
    "kind": "string",
}


def rows(alignment: Alignment, lessons: "list[Lesson]") -> Iterator[tuple[Any, ...]]:
    for lesson in lessons:
        rule = lesson.rule and f"# {_heading(alignment, lesson)}\n{lesson.rule}"
        kind = alignment.regions[lesson.regions[0]].kind
        yield rule, len(lesson.regions), lesson.regions, lesson.reason, lesson.status, kind


def text(alignment: Alignment, lessons: "list[Lesson]") -> str:
    """Of two rules that overlap the earlier one wins, so the larger ones come first."""
    sound = sorted((each for each in lessons if each.status == "holds"), key=lambda each: -each.size)
    rules = "\n---\n".join(f"# {_heading(alignment, each)}\n{each.rule}" for each in sound)
    notes = [
        f"# Left out: {_heading(alignment, each)}: {_on_one_line(each.reason)}."
        for each in lessons
        if each.status != "holds"
    ]
    return "\n\n".join(filter(None, (rules, "\n".join(notes)))) + "\n" if lessons else "# No nodes differ.\n"


def _heading(alignment: Alignment, lesson: "Lesson") -> str:
    kind = alignment.regions[lesson.regions[0]].kind
    return f"{_on_one_line(kind)} ({count(len(lesson.regions), 'place')})"


def _on_one_line(text: str) -> str:
    """An operator's name must not end a comment."""
    return " ".join(plain(text).split())

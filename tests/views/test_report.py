"""One description, in every renderer."""

import io
import re
from html import unescape

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from onnxlab.views.figure import new_figure
from onnxlab.views.report import (
    Code,
    Notes,
    Picture,
    Remark,
    Reported,
    Section,
    Sentence,
    Table,
    as_html,
    as_markdown,
    as_text,
)
from onnxlab.views.report.to_terminal import Terminal

NAMES = [
    '<img src=x onerror="alert(1)"> </summary></details>',
    "**b** [l](u) @someone #1 www.x.com $x$",
    r"a|b\|`c`` ```",
    "_a_ ~~b~~ [red][/b] :smile:",
    "\x1b[2J\u202e",
]
PLACES = 9  # in which `everywhere` puts the name, besides the picture


def everywhere(name):
    table = pd.DataFrame({name: [name], "status": [name]})
    inner = [Table(table), Code(name), Remark(name), Picture(lambda: new_figure(1, 1), name)]
    return [Sentence(name, name, "bad"), Section(name, inner), Notes([name])]


def spelled(name):
    return name.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


def in_terminal(parts, full=False):
    terminal = Terminal(file=io.StringIO(), width=300)
    terminal.show(parts, full)
    return terminal.file.getvalue()


def from_markdown(parts, full=False):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(as_markdown(parts, full))


def tags(markup):
    """MathJax's guard is a span, which only some names need."""
    return [tag for tag in re.findall(r"<(\w+)", markup) if tag not in ("code", "span")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("render", [as_text, in_terminal])
def test_a_name_stays_text_in_text(render, name):
    assert render(everywhere(name)).count(spelled(name)) == PLACES


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("render", [as_html, from_markdown])
def test_a_name_stays_text_in_markup(render, name):
    markup = str(render(everywhere(name)))
    assert tags(markup) == tags(render(everywhere("harmless")))
    assert unescape(re.sub("<[^>]*>", "", markup)).count(spelled(name)) == PLACES


def test_markdown_mentions_nobody_and_links_nowhere():
    prose = re.sub("(?s)<code>.*?</code>", "", from_markdown(everywhere(NAMES[1])))
    assert not re.search("[@#$]|www", unescape(prose))


@pytest.mark.parametrize("render", [as_text, in_terminal, as_markdown, as_html])
def test_an_empty_section_is_left_out(render):
    assert not render([Section.of_table("Nothing", Table(pd.DataFrame({"a": []}))), Notes([])])


@pytest.mark.parametrize("render", [as_text, in_terminal, as_markdown])
def test_text_draws_no_picture(render):
    assert not render([Section("Plot", [Picture(pytest.fail, "plot")])])


@pytest.mark.parametrize("render", [in_terminal, as_markdown, as_html])
def test_a_full_report_has_longer_tables(render):
    parts = [Table(pd.DataFrame({"n": range(30)}), rows=5, rows_in_full=20)]
    assert "25 more rows" in render(parts) and "10 more rows" in render(parts, full=True)


def test_a_terminal_unfolds_only_a_full_report():
    parts = [Section("Outer", [Remark("first"), Section("Inner", [Remark("second")], folded=True)])]
    assert in_terminal(parts) == "Outer\nfirst\n"
    assert in_terminal(parts, full=True) == "Outer\nfirst\n\nInner\nsecond\n"


def test_a_result_needs_only_a_description():
    class Answer(Reported):
        def _describe(self, full):
            yield Sentence("Holds", "in full" if full else "in short", "good")

        def _title(self):
            return NAMES[0]

    assert repr(Answer()) == "Holds: in short" and "in short" in Answer()._repr_html_()
    page = Answer().to_html()
    assert "in full" in page and "<img" not in page and page.count("&lt;img src=x") == 2

import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from rich.console import Console

from onnxlab import OptionError
from onnxlab.views import html, text
from onnxlab.views.cells import columns, number
from onnxlab.views.tables import frame

COLUMNS = {"status": "string", "name": "string", "shape": "object", "error": "float64", "region": "Int64"}
HOSTILE = '<img src=x onerror="alert(1)">'


def sample(name="conv"):
    return frame([("added", name, (1, "N", None), 1.234e-5, 7), {"status": "same", "shape": ()}], COLUMNS)


def printed(renderable):
    console = Console(file=io.StringIO(), width=80)
    console.print(renderable)
    return console.file.getvalue()


def test_columns_and_dtypes_do_not_depend_on_the_rows():
    for rows in ([], [{}]):
        assert frame(rows, COLUMNS).dtypes.to_dict() == sample().dtypes.to_dict()
    assert list(frame([], COLUMNS)) == list(COLUMNS)


def test_missing_text_compares_as_unequal():
    df = sample()
    assert df.name.isna().tolist() == [False, True]
    assert len(df[df.name == "conv"]) == 1
    assert [row.status for row in df.itertuples() if row.name == "conv"] == ["added"]


def test_shapes_of_equal_rank_stay_tuples():
    assert frame([((1, 2),), ((3, 4),)], {"shape": "object"})["shape"].tolist() == [(1, 2), (3, 4)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.0, "0"), (1.0, "1"), (0.1234, "0.123"), (1.234e-5, "1.23e-05"), (12345.6, "12,346"), (np.inf, "inf"),
     (0.99987, "0.99987"), (1 - 1e-9, "0.999999"), (-0.9995, "-0.9995"), (0.9921875, "0.992")],
)  # fmt: skip
def test_numbers_are_short_and_never_round_up_to_one(value, expected):
    assert number(value) == expected


def test_only_cosines_keep_six_digits_near_one():
    table = pd.DataFrame({"cosine": [0.9921875], "mismatch_fraction": [0.9921875]})
    assert [column.cells for column in columns(table, 1)] == [["0.992188"], ["0.992"]]


def test_text_table():
    assert text.table(sample()).splitlines() == [
        "status  name  shape      error  region",
        "added   conv  1×N×?   1.23e-05       7",
        "same          scalar",
    ]
    assert text.table(sample(), limit=1).endswith("… 1 more row")
    assert text.table(frame([], COLUMNS)).endswith("(no rows)")


def test_row_labels_are_shown():
    assert text.table(pd.DataFrame({"matched": [3]}, index=["nodes"])).endswith("nodes        3")


def test_control_characters_are_spelled_out():
    assert text.plain("a\x1b[2J\n\u202e\udcff层") == r"a\x1b[2J\n\u202e\udcff层"
    assert text.plain(b"a\xff") == r"a\xff"


@pytest.mark.parametrize("count", [5, 12])
def test_the_terminal_keeps_figures_whole(count, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    df = pd.DataFrame({"name": ["q" * 100]} | {f"error_{index}": [1.234e-5] for index in range(count)})
    output = printed(text.rich_table(df, "title", 20))
    assert (output.count("q"), output.count("1.23e-05")) == (100, count)


def test_the_terminal_folds_names_and_reads_no_markup():
    output = printed(text.rich_table(sample("[/b]:smile:" + "q" * 100), "[red]title", 20))
    assert "[/b]:smile:" in output
    assert "[red]title" in output
    assert output.count("q") == 100


@pytest.mark.parametrize(
    "show",
    [
        html.join,
        html.code,
        lambda name: html.verdict(name, name, "bad"),
        lambda name: html.table(sample(name).rename(columns={"error": name})),
        lambda name: html.table(frame([(name,)], {"status": "string"})),
        lambda name: html.section(name, name),
        lambda name: html.bullets([name]),
        lambda name: html.image(b"", name),
        lambda name: html.page(name, name),
    ],
)
def test_text_stays_text(show):
    markup = show(HOSTILE)
    assert "<img src=x" not in markup
    assert "&lt;img src=x onerror=&quot;" in markup


def test_markup_is_escaped_once():
    assert html.section("t", html.join(html.Html("<b>"), "&")).endswith("<b>&amp;</details>")


def test_dollars_are_hidden_from_mathjax():
    assert re.search(r'mathjax_ignore">\$x\$<', html.table(sample("$x$")))


def test_html_table_says_status_in_a_mark_and_a_word():
    markup = html.table(sample(), limit=1)
    assert "+</b> added" in markup
    assert "… 1 more row" in markup
    assert "scalar" not in markup


def test_a_sharper_image_is_no_larger():
    data = io.BytesIO()
    Image.new("RGB", (400, 10)).save(data, "png", dpi=(192, 192))
    assert "width:200px" in html.image(data.getvalue(), "picture")


def test_a_page_is_written_as_utf8(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    page = html.page("层", html.table(sample("\udcff")), "~/report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page
    assert "http" not in page


def test_a_page_that_cannot_be_written_says_where(tmp_path):
    with pytest.raises(OptionError, match=r"cannot write .*missing"):
        html.page("title", "body", tmp_path / "missing" / "report.html")

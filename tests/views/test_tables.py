import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from onnxlab import OptionError
from onnxlab.views import html
from onnxlab.views.cells import columns, number
from onnxlab.views.report import Table, as_text
from onnxlab.views.report.to_terminal import Terminal
from onnxlab.views.tables import frame
from onnxlab.wording import plain

COLUMNS = {"status": "string", "name": "string", "shape": "object", "error": "float64", "region": "Int64"}


def sample(name="conv"):
    return frame([("added", name, (1, "N", None), 1.234e-5, 7), {"status": "same", "shape": ()}], COLUMNS)


def printed(df):
    terminal = Terminal(file=io.StringIO(), width=80)
    terminal.show([Table(df)])
    return terminal.file.getvalue()


def text(df, rows=20):
    return as_text([Table(df, rows)])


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
    assert text(sample()).splitlines() == [
        "status  name  shape      error  region",
        "added   conv  1×N×?   1.23e-05       7",
        "same          scalar",
    ]
    assert text(sample(), rows=1).endswith("… 1 more row")
    assert text(frame([], COLUMNS)).endswith("(no rows)")


def test_row_labels_are_shown():
    assert text(pd.DataFrame({"matched": [3]}, index=["nodes"])).endswith("nodes        3")


def test_control_characters_are_spelled_out():
    assert plain("a\x1b[2J\n\u202e\udcff层") == r"a\x1b[2J\n\u202e\udcff层"
    assert plain(b"a\xff") == r"a\xff"


@pytest.mark.parametrize("count", [5, 12])
def test_the_terminal_keeps_figures_whole(count):
    df = pd.DataFrame({"name": ["q" * 100]} | {f"error_{index}": [1.234e-5] for index in range(count)})
    output = printed(df)
    assert (output.count("q"), output.count("1.23e-05")) == (100, count)


def test_the_terminal_folds_names():
    assert printed(sample("q" * 100)).count("q") == 100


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

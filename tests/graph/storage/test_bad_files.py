import io
import os
import pickle
import zipfile

import onnx
import pytest
from support import parse

from onnxlab import Graph, ModelError, RunError, compare, diff, examples

WHOLE = examples.yolo().SerializeToString()


def archive():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        file.writestr("data.pkl", "x")
    return data.getvalue()


FILES = {
    "empty": b"",
    "truncated": WHOLE[: len(WHOLE) // 2],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "zip archive or a PyTorch checkpoint": archive(),
    "pickle": pickle.dumps({"weight": 1}),
    ".ort format": b"\x14\0\0\0ORTM" + bytes(100),
    "no graph": WHOLE[:2],
    "looks like text": b"<ir_version: 10> g () => () {}",
}


@pytest.mark.parametrize("cause", FILES)
def test_another_kind_of_file_is_named(tmp_path, cause):
    (tmp_path / "m.onnx").write_bytes(FILES[cause])
    with pytest.raises(ModelError, match=rf"m\.onnx.*{cause}"):
        Graph(tmp_path / "m.onnx")


def test_what_is_no_file(tmp_path):
    for source, cause in ((tmp_path, "folder"), (tmp_path / "x.onnx", "no such file"), (3, "not a model")):
        with pytest.raises(ModelError, match=cause):
            Graph(source)


@pytest.mark.parametrize("text", ["g (float x) => {", "g (" + "seq(" * 100_000], ids=["broken", "deep"])
def test_bad_text_is_named(tmp_path, text):
    (tmp_path / "m.onnxtxt").write_text(text)
    with pytest.raises(ModelError, match=r"m\.onnxtxt as onnxtxt"):
        Graph(tmp_path / "m.onnxtxt")


def nested(depth):
    model = parse("g (bool c) => (bool y) {}")
    graph = model.graph
    for _ in range(depth):
        graph = (
            graph.node.add(op_type="If", input=["c"], output=["y"])
            .attribute.add(name="then_branch", type=5)
            .g
        )
        graph.name = "inner"
    return model


def test_nesting_has_a_limit():
    assert diff(nested(25), nested(25)).identical
    for depth in (40, 1000):
        with pytest.raises(ModelError, match="nest deeper"):
            Graph(nested(depth))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "models" / "m.onnx"
    path.parent.mkdir()
    onnx.save(examples.yolo(), path, save_as_external_data=True, location="m.data")
    return path


@pytest.mark.parametrize(
    ("damage", "cause"), [(os.remove, "missing"), (lambda p: os.truncate(p, 9), "too short")]
)
def test_unread_weights_allow_a_diff_but_no_match(external, damage, cause):
    damage(external.with_name("m.data"))
    result = diff(external, external)
    assert not result.identical and not result.same_graph and result.score < 1
    assert result.weights.detail.str.contains("unread").any() and cause in result.validity.message.iloc[0]
    with pytest.raises(ModelError, match=cause):
        compare(external, external)


def test_external_data_needs_the_models_path(external):
    with pytest.raises(ModelError, match="pass the model's path"):
        compare(onnx.load(external, load_external_data=False), external)


@pytest.mark.parametrize("location", ["../m.data", "sub/../../m.data", "..\\m.data", "{outside}", "link"])
def test_data_outside_the_models_folder_is_refused(external, tmp_path, location):
    outside = external.with_name("m.data").rename(tmp_path / "m.data")
    external.with_name("link").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    next(t for t in model.graph.initializer if t.external_data).external_data[0].value = location.format(
        outside=outside
    )
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside its own folder"):
        Graph(external)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Add(x, ghost)", "dangling input.*ghost"),
        ("y = Neg(x) y = Abs(x)", "duplicate name.*'y'"),
        ("y = Conv()", "input size"),
    ],
)
def test_a_broken_graph_still_loads_and_diffs(body, fault):
    good, broken = (parse(f"g (float[2] x) => (float[2] y) {{ {text} }}") for text in ("y = Neg(x)", body))
    result = diff(good, broken)
    assert result.validity.valid.tolist() == [True, False] and not result.same_graph
    assert result.validity.message.str.contains(fault).iloc[1]
    assert "Difference detected" in result.to_html() and len(Graph(broken).to_frame())
    with pytest.raises(RunError, match="cannot load B"):
        compare(good, broken)

import numpy as np
import onnx
import onnxruntime
import pytest
from support import parse

from onnxlab import Graph, ModelError, examples

WEIGHT = "model.4.conv.weight"


@pytest.fixture
def path(tmp_path):
    onnx.save(examples.yolo(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def past_the_limit(monkeypatch):
    monkeypatch.setattr("onnxlab.graph.storage.save.INLINE_LIMIT", 1000)


def files(path):
    return sorted(file.name for file in path.parent.iterdir())


def run(path):
    return onnxruntime.InferenceSession(path).run(None, {"images": np.ones((1, 3, 64, 64), np.float32)})


def test_saving_over_the_source_leaves_the_graph_usable(path):
    graph, original = Graph(path), path.read_bytes()
    weight = graph.value(WEIGHT)
    for _ in range(2):
        graph.save(path)
        np.testing.assert_array_equal(graph.value(WEIGHT), weight)
    assert (path.read_bytes(), files(path)) == (original, ["model.onnx"])


def test_a_large_model_streams_to_a_data_file(path, past_the_limit):
    graph, expected = Graph(path), run(path)
    for data in ("model.onnx.data", "model.onnx.1.data", "model.onnx.data"):
        graph.save(path)
        assert files(path) == ["model.onnx", data]
        np.testing.assert_array_equal(run(path), expected)
    onnx.checker.check_model(path)
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    assert {entry.key for tensor in tensors for entry in tensor.external_data} == {
        "location",
        "offset",
        "length",
    }
    assert path.parent.name.encode() not in path.read_bytes()


def test_a_failed_save_leaves_model_and_data_as_they_were(path, past_the_limit, monkeypatch):
    graph = Graph(path)
    graph.save(path)
    before = {name: (path.parent / name).read_bytes() for name in files(path)}

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("onnxlab.graph.storage.save._write", disk_full)
    with pytest.raises(ModelError, match="No space left"):
        graph.save(path)
    assert {name: (path.parent / name).read_bytes() for name in files(path)} == before


@pytest.mark.parametrize("suffix", ["onnxtxt", "textproto", "json"])
def test_text_formats(tmp_path, suffix):
    graph = Graph(parse("shift (float[2000] x) => (float[2000] y) <float w = {0}> { y = Add(x, w) }"))
    weight = np.arange(2000, dtype=np.float32) / 4
    graph.set_value("w", weight)
    Graph(graph.to_onnx()).save(path := tmp_path / f"model.{suffix}")
    assert "shift" in path.read_text(encoding="utf-8")
    np.testing.assert_array_equal(Graph(path).value("w"), weight)


def test_names_that_are_not_utf8_come_back(tmp_path):
    data = parse("g (float x) => (float y) { QQ = Neg(x) y = Abs(QQ) }").SerializeToString()
    data = data.replace(b"QQ", b"\xff\xfe")
    graph = Graph(data)
    graph.sort()
    graph.save(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == data


def test_unread_weights_and_bad_paths_are_refused(path):
    with pytest.raises(ModelError, match="Cannot save"):
        Graph(path).save(path.parent / "missing" / "model.onnx")
    with pytest.raises(ModelError, match="Cannot save"):
        Graph(path).save(path.parent)
    onnx.save(examples.yolo(), path, save_as_external_data=True, location="weights")
    (path.parent / "weights").unlink()
    with pytest.raises(ModelError, match="'weights' is missing"):
        Graph(path).save(path.with_name("copy.onnx"))
    assert files(path) == ["model.onnx"]

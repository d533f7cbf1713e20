import copy
import gc
import os
from types import SimpleNamespace

import onnx
import onnx_ir
import pytest
from support import parse
from support.models import weights_everywhere

from onnxlab import Graph, ModelError, compare, diff, examples
from onnxlab.graph import as_model

SMALL = parse("g (float[2] x) => (float[2] y) <float[2] w = {1,2}> { y = Add(x, w) }")


def save_external(model, path, **options):
    onnx.save(copy.deepcopy(model), path, save_as_external_data=True, location="m.data", **options)


def test_every_kind_of_model_argument(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    model = examples.yolo()
    onnx.save(model, tmp_path / "m.onnx")
    holder = SimpleNamespace(model_proto=model)
    for source in (tmp_path / "m.onnx", "~/m.onnx", model.SerializeToString(), model, Graph(model), holder):
        assert Graph(source).to_onnx() == model
    assert diff(onnx_ir.from_proto(model), model).same_graph


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_formats(tmp_path, suffix, encoding):
    path = tmp_path / f"m{suffix}"
    onnx.save(SMALL, path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert diff(path, SMALL).same_graph


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_text_model_in_another_encoding_is_refused_with_the_cause(tmp_path, encoding):
    path = tmp_path / "m.onnxtxt"
    path.write_text("# modèle\n" + onnx.printer.to_text(SMALL), encoding)
    with pytest.raises(ModelError, match=r"not UTF-8.*Save it as UTF-8"):
        diff(path, SMALL)


def test_weights_stay_on_disk_and_nothing_is_lost(tmp_path):
    model = weights_everywhere()
    onnx.save(model, tmp_path / "m.onnx")
    loaded = as_model(tmp_path / "m.onnx")
    assert len(loaded.places) == 5 and not loaded.problems
    assert loaded.to_proto().SerializeToString() == model.SerializeToString()
    assert Graph(model).to_onnx() == model and compare(tmp_path / "m.onnx", model)


@pytest.mark.parametrize("threshold", [0, 1024])
def test_external_data(tmp_path, threshold):
    model, path = examples.transformer(), tmp_path / "m.onnx"
    save_external(model, path, size_threshold=threshold, convert_attribute=True)
    assert Graph(path).to_onnx() == onnx.load(path)
    assert diff(path, model).identical and compare(path, model)
    assert diff(onnx_ir.load(path), model).same_graph


def test_a_download_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    save_external(examples.yolo(), blobs / "m.onnx")
    for name, blob in (("m.onnx", "1a"), ("m.data", "2b")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    result = compare(snapshot / "m.onnx", examples.faulty(examples.yolo()))
    assert diff(snapshot / "m.onnx", examples.yolo()).identical and len(result.culprits) == 1


def test_names_that_are_not_utf8():
    def named(last):
        text = "g (float[2] inQ) => (float[2] out) { midQ = Neg(inQ) midR = Abs(inQ) out = Sub(midQ, " + last
        return parse(text).SerializeToString().replace(b"Q", b"\xff").replace(b"midR", b"mid\xfe")

    a, b = named("midR) }"), named("midQ) }")
    assert Graph(a).to_onnx().SerializeToString() == a
    assert Graph(a).inputs == ["in\\xff"]
    assert diff(a, a).identical and not diff(a, b).same_graph
    assert compare(a, a) and compare(a, b).culprits.name_a.tolist() == ["out"]


def test_the_callers_model_is_a_copy():
    model = examples.yolo()
    graph = Graph(model)
    assert model == examples.yolo()
    model.graph.initializer[0].raw_data = b""
    assert graph.to_onnx() == examples.yolo()


def test_temporary_weights_go_with_their_graph():
    graph = Graph(examples.yolo())
    path = as_model(graph).places[0].location
    del graph
    gc.collect()
    assert not os.path.exists(path)


@pytest.mark.parametrize(
    "change", [lambda p: onnx.save(examples.yolo(1), p), lambda p: p.write_bytes(b""), os.remove]
)
def test_a_file_that_changed_after_loading_is_an_error(tmp_path, change):
    onnx.save(examples.yolo(), tmp_path / "m.onnx")
    os.utime(tmp_path / "m.onnx", (0, 0))
    graph = Graph(tmp_path / "m.onnx")
    change(tmp_path / "m.onnx")
    for use in (
        graph.to_onnx,
        lambda: compare(graph, graph),
        lambda: diff(graph, examples.yolo()).same_graph,
    ):
        with pytest.raises(ModelError, match="changed or removed after it was loaded"):
            use()

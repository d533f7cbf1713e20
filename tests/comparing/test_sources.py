"""The files that a result was made from: nothing replaces them, and a change to them is noticed."""

import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse
from widgets.handling import control, text

from onnxlab import Graph, ModelError, OptionError, compare, explore, profile, repair
from onnxlab.cli.command import main
from onnxlab.graph import as_model
from onnxlab.widgets.common.runs import Runs


def write(path, op, size=4, weight=2, external=True):
    model = parse(f"g (float[{size}] x) => (float[{size}] y) {{ t = Mul(x, w) u = {op}(t) y = Tanh(u) }}")
    model.graph.initializer.append(numpy_helper.from_array(np.full(size, weight, np.float32), "w"))
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=0)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(params=[4, 2000], ids=["small", "large"])
def case(request, tmp_path, monkeypatch):
    """The user's own two models and data, in the layout of a repro."""
    (data := tmp_path / "test_data_set_0").mkdir()
    write(tmp_path / "a.onnx", "Relu", request.param)
    write(tmp_path / "b.onnx", "Abs", request.param)
    x = np.linspace(-1, 1, request.param, dtype=np.float32)
    onnx.save_tensor(numpy_helper.from_array(x, "x"), data / "input_0.pb")
    np.savez(tmp_path / "data.npz", x=x)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("inputs", "data"), [("data.npz", "data.npz"), (".", "test_data_set_0/input_0.pb")])
def test_a_mended_model_replaces_no_source_but_b(inputs, data, case):
    mended = repair("a.onnx", "b.onnx", inputs=inputs)
    os.symlink("a.onnx.data", "soft")
    os.link("a.onnx", "hard")
    before, edited = contents(case), Graph(mended.graph).extract("x", "t")
    for name in ("a.onnx", "a.onnx.data", "b.onnx.data", data, "soft", "hard", "test_data_set_0/../a.onnx"):
        for graph in (mended.graph, mended.at(0), edited):
            with pytest.raises(ModelError, match="made from"):
                graph.save(name)
    for name in ("a.onnx.data", "b.onnx", data):
        assert main(["a.onnx", "b.onnx", "--inputs", inputs, "--repair", name]) == 2
        assert main(["a.onnx", "b.onnx", "--no-run", "--html", name]) == 2
    assert contents(case) == before
    mended.graph.save("b.onnx")
    assert compare("a.onnx", "b.onnx")


def test_a_graph_replaces_its_own_file_but_not_its_data(case):
    graph = Graph("a.onnx")
    for _ in range(2):
        with pytest.raises(ModelError, match="made from"):
            graph.save("a.onnx.data")
        graph.save("a.onnx")


def test_a_large_save_removes_no_data_that_its_source_reads(case, monkeypatch):
    monkeypatch.setattr("onnxlab.graph.storage.save.INLINE_LIMIT", 10)
    (case / "copy.onnx").write_bytes((case / "a.onnx").read_bytes())
    Graph("copy.onnx").save("a.onnx")
    assert compare("copy.onnx", "a.onnx")


@pytest.mark.parametrize("source", [str, onnx.load])
def test_a_repro_replaces_no_folder_that_only_looks_like_one(source, case):
    before = contents(case)
    with pytest.raises(OptionError, match="is no repro"):
        compare(source("a.onnx"), source("b.onnx"), inputs=".").save_repro("u", ".")
    assert contents(case) == before


def test_a_repro_replaces_an_earlier_one_unless_it_was_made_from_that(case):
    result = compare("a.onnx", "b.onnx")
    folder = result.save_repro("u", "repro")
    (notes := folder / "test_data_set_0" / "notes.txt").write_text("mine")
    (stale := folder / "test_data_set_0" / "input_7.pb").touch()
    result.save_repro("t", folder)
    assert notes.exists() and not stale.exists()
    os.symlink(folder, "link")
    before = contents(folder)
    for models, inputs in ((("repro/a.onnx", "repro/b.onnx"), None), (("a.onnx", "b.onnx"), folder)):
        with pytest.raises(OptionError, match="made from"):
            compare(*models, inputs=inputs).rejudge(atol=0).save_repro("t", "link")
    assert contents(folder) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("step", "failing"), [("fsync", 1), ("fsync", 3), ("replace", 6)])
def test_a_repro_that_fails_leaves_nothing_behind(step, failing, exists, case, monkeypatch):
    result, real, calls = compare("a.onnx", "b.onnx"), getattr(os, step), iter(range(99))
    if exists:
        result.save_repro("t", "out/repro")
    before = contents(case)

    def full(*arguments):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(os, step, full)
    with pytest.raises(OptionError, match="No space left"):
        result.save_repro("u", "out/repro")
    assert contents(case) == before
    folder = result.save_repro("u", "out/repro")
    assert compare(folder / "a.onnx", folder / "b.onnx", inputs=folder).verdict == "mismatch"


@pytest.mark.parametrize("change", ["model", "data", "link"])
def test_a_small_file_that_is_exported_again_gets_no_verdict_for_its_old_contents(change, tmp_path):
    a, b, link = (tmp_path / name for name in ("a.onnx", "b.onnx", "link.onnx"))
    write(a, "Relu", external=False)
    write(b, "Relu", external=change == "data")
    link.symlink_to(b)
    models, runs = (as_model(a), as_model(link)), Runs({})
    assert runs.result(*models, {}).comparison
    if change == "link":
        write(other := tmp_path / "other.onnx", "Abs")
        link.unlink()
        link.symlink_to(other)
    elif change == "data":
        (tmp_path / "b.onnx.data").write_bytes(bytes(16))
    else:
        write(b, "Abs", external=False)
    for chosen in ({"atol": 0.1}, {"seed": 1}):
        assert "was changed" in str(runs.result(*models, chosen).error)
    for call in (compare, repair, profile):
        with pytest.raises(ModelError, match="was changed"):
            call(*models)
    assert compare(a, link).verdict == "mismatch"


def test_an_open_view_says_that_its_small_file_has_changed(tmp_path):
    for name in "ab":
        write(tmp_path / name, "Relu", external=False)
    view = explore(tmp_path / "a", tmp_path / "b")
    write(tmp_path / "b", "Abs", external=False)
    control(view, "seed").value += 1
    assert "was changed" in text(view) and "agrees" not in text(view)
    view.close()


def test_a_small_graph_outlives_its_file(tmp_path):
    write(path := tmp_path / "a.onnx", "Relu", external=False)
    graph = Graph(path)
    path.unlink()
    assert compare(graph, graph)

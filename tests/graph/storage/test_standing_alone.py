"""Copies outlive their originals, and temporary files do not outlive their process."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import helper, numpy_helper
from support import parse
from support.models import weights_everywhere

from onnxlab import Graph, ModelError, Pattern, compare, diff, examples, rewrite

COPIES = [copy.copy, copy.deepcopy, pickle.dumps]


def revived(made):
    gc.collect()
    return pickle.loads(made) if isinstance(made, bytes) else made


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_of_a_graph_keeps_its_weights(duplicate):
    graph = revived(duplicate(Graph(weights_everywhere())))
    assert graph.to_onnx() == weights_everywhere()


def test_a_pickle_outlives_its_file(tmp_path):
    onnx.save(weights_everywhere(), path := tmp_path / "m.onnx")
    data = pickle.dumps(Graph(path))
    early = revived(data)
    path.unlink()
    assert early.to_onnx() == revived(data).to_onnx() == weights_everywhere()


@pytest.mark.parametrize("duplicate", COPIES)
def test_results_stand_alone(duplicate):
    model, rule = examples.transformer(), "y = Erf(x)\n=>\ny = Tanh(x)"
    assert revived(duplicate(diff(model, examples.quantized(model)))).weights.rel_l2.max() > 0
    matches = revived(duplicate(Pattern("y = MatMul(x, w)\nwhere const(w)").find(model)))
    assert revived(duplicate(matches[0])).constant("w").shape == (32, 32)
    result = revived(duplicate(rewrite(model, rule)))
    assert result.new_nodes(0)[0].op_type == "Tanh"
    assert result.graph.to_onnx().ByteSize() > 0.99 * model.ByteSize()


def test_the_next_process_removes_what_a_killed_one_left(tmp_path):
    load = "from onnxlab import Graph, examples; graph = Graph(examples.yolo()); print(flush=True)"
    environment = os.environ | {"TMPDIR": str(tmp_path)}

    def start():
        command = [sys.executable, "-c", f"{load}; input()"]
        process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    with start() as alive, start() as killed:
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.glob("*/*.weights"))) == 2
        subprocess.run([sys.executable, "-c", load], env=environment, check=True)
        assert len(list(tmp_path.glob("*/*.weights"))) == 1
        alive.communicate(b"\n")
    assert list(tmp_path.iterdir()) == []


def test_a_missing_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(ModelError, match=r"temporary folder .*gone.*TMPDIR"):
        Graph(examples.yolo())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("name", [b"~old.onnx", b"caf\xe9 100%.onnx"])
def test_odd_file_names_load_run_and_save(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Graph(examples.yolo()).save(path := os.fsdecode(name))
    assert diff(path, examples.yolo()).identical
    assert compare(path, examples.yolo(), samples=1)
    assert repr(Graph(path)).encode()


def saved_with_data(model, path):
    onnx.save(model, path, save_as_external_data=True, location="data.bin")
    return path


def test_a_length_of_zero_means_that_none_is_stated(tmp_path):
    model = onnx.load(path := saved_with_data(examples.yolo(), tmp_path / "m.onnx"), load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "0" if entry.key == "length" else entry.value
    path.write_bytes(model.SerializeToString())
    assert diff(path, examples.yolo()).same_graph


def test_a_data_file_that_links_elsewhere_is_refused_as_a_link(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = saved_with_data(examples.yolo(), folder / "m.onnx")
    (folder / "data.bin").symlink_to((folder / "data.bin").rename(tmp_path / "elsewhere.bin"))
    with pytest.raises(ModelError, match=r"symbolic link.*elsewhere\.bin"):
        Graph(path)
    (folder / "data.bin").unlink()
    (folder / "data.bin").symlink_to("gone.bin")
    with pytest.raises(ModelError, match="broken symbolic link"):
        Graph(path).save(tmp_path / "copy.onnx")


def test_an_ir_model_may_have_external_data_only_in_a_subgraph(tmp_path):
    model = parse("""g (bool c) => (float[2000] y) {
        y = If(c) <then_branch = a () => (float[2000] p) { p = Neg(w) },
        else_branch = b () => (float[2000] q) { q = Abs(w) }> }""")
    for attribute in model.graph.node[0].attribute:
        attribute.g.initializer.append(numpy_helper.from_array(np.ones(2000, np.float32), "w"))
    loaded = onnx_ir.load(saved_with_data(model, tmp_path / "m.onnx"))
    assert Graph(loaded).value("w").sum() == 2000


def test_a_split_with_600_sizes_runs(tmp_path):
    model = parse("g (float[600] x) => (float[1] y) { y = Identity(p599) }")
    model.graph.node.insert(0, helper.make_node("Split", ["x", "sizes"], [f"p{n}" for n in range(600)]))
    model.graph.initializer.append(numpy_helper.from_array(np.ones(600, np.int64), "sizes"))
    onnx.save(model, path := tmp_path / "m.onnx")
    assert compare(model, path, samples=1)
    assert Graph(path).shape("p7") == (1,)

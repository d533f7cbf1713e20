import hashlib
import html
import re
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from IPython.utils.capture import capture_output
from onnx import helper
from support import parse
from widgets.handling import click_node, control, ipython, open_tab, send, snapshot, walk, words

import onnxlab
from onnxlab import PatternLab, examples, explore
from onnxlab.widgets.common import panel

TO_RELU = "s = Sigmoid(x)\ny = Mul(x, s)\n=>\ny = Relu(x)"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(examples.yolo(), "a.onnx")
    onnx.save(examples.faulty(examples.yolo()), "b.onnx")
    return tmp_path / "a.onnx", tmp_path / "b.onnx"


def code(view):
    return html.unescape(re.sub("<[^>]*>", "", re.findall("<pre[^>]*>(.*?)</pre>", snapshot(view), re.S)[-1]))


def reproduce(view, **variables):
    """As in a new notebook."""
    text = code(view)
    with ipython(), capture_output() as captured:
        exec(text, variables)
    return SimpleNamespace(**variables, outputs=[output.data for output in captured.outputs])


def test_the_explorers_call_reproduces_its_state(files):
    view = explore(*files, min_cosine=0.5)
    for name, value in {"seed": 4, "rtol": 0.003, "batch": 5, "optimization": "basic"}.items():
        control(view, name).value = value
    again = reproduce(view)
    assert again.comparison.reason == view.comparison.reason
    assert again.comparison.samples.equals(view.comparison.samples)
    assert again.diff.nodes.equals(view.diff.nodes)


def test_the_labs_call_reproduces_its_state(files):
    lab = PatternLab(files[0], TO_RELU)
    control(lab, "seed").value = 2
    assert reproduce(lab).comparison.reason == lab.comparison.reason
    lab.apply()
    again = reproduce(lab)
    assert again.comparison.reason == lab.comparison.reason
    assert onnxlab.diff(again.graph, lab.graph).identical and again.overall.reason == lab.overall.reason


def test_the_call_shows_the_verdict_the_culprits_and_the_picture(files):
    view = explore(*files, layers=True, seed=np.int64(4), max_rel_l2=1e-9, rtol=float("inf"))
    shown = reproduce(view).outputs
    texts = " ".join(each["text/plain"] for each in shown)
    assert view.comparison.reason in texts and view.comparison.culprits.op[0] in texts
    assert sum("image/png" in each for each in shown) == 3  # the map, the culprit, and the error by depth


def test_files_of_one_name_are_told_apart(files, tmp_path, monkeypatch):
    (tmp_path / "int8").mkdir()
    other = files[1].rename(tmp_path / "int8/a.onnx")
    view = explore(files[0], other)
    assert reproduce(view).comparison.verdict == "mismatch" and "B int8/a.onnx" in words(snapshot(view))
    (deep := tmp_path / "one/two/three").mkdir(parents=True)
    monkeypatch.chdir(deep)
    onnx.save(examples.yolo(), "a.onnx")
    assert "compare('a.onnx', '…/int8/a.onnx'" in code(explore("a.onnx", other))


def test_models_in_memory_have_their_own_names_or_placeholders():
    a, c, feed = examples.yolo(), examples.yolo(), {}
    with ipython() as shell:
        shell.user_ns.update(a=a, c=c, feed=feed)
        view = explore(c, a, inputs=feed, metrics={"zero": lambda *_: 0})
    assert "compare(c, a, seed=0, inputs={}, metrics=YOUR_METRICS)" in code(view)
    assert "diff(YOUR_MODEL_A, YOUR_MODEL_B)" in code(explore(a, c)) and "First define" in code(view)


def test_it_says_what_a_table_leaves_out():
    view = explore(examples.transformer(), examples.quantized(examples.transformer()), layers=True)
    total = len(view.comparison.culprits)
    send(open_tab(view, "Culprits"), turn=1)
    assert f"Rows 6 to 10 of {total}." in words(snapshot(view))
    control(view, "filter").value = "query"
    assert f"Only those with 'query' are listed, of {total} rows." in words(snapshot(view))


def test_an_error_names_no_folder(files):
    view = explore(*files)
    files[1].write_bytes(b"changed")
    control(view, "seed").value = 1
    assert "Not compared" in snapshot(view) and files[0].parent.name not in snapshot(view) + repr(view)


def test_a_view_is_also_a_page(files):
    page = explore(*files, layers=True).to_html("page.html")
    assert page.startswith("<!DOCTYPE") and all(
        part in page for part in ("Mismatch", "Culprits", "processor")
    )


def test_colab_gets_the_metadata_that_loads_the_widgets(files, monkeypatch):
    view = explore(*files, run=False)
    monkeypatch.setattr("anywidget._util.get_repr_metadata", lambda: {"colab": "manager"})
    with ipython(), capture_output() as captured:
        view._ipython_display_()
    assert captured.outputs[0].metadata == {"colab": "manager"}


def test_it_identifies_models_and_libraries_but_no_folder(files, monkeypatch):
    (far := files[0].parent / "three" / "folders" / "down").mkdir(parents=True)
    monkeypatch.chdir(far)
    saved = snapshot(explore(*files))
    assert hashlib.sha256(files[0].read_bytes()).hexdigest() in saved
    assert f"{files[0].stat().st_size / 1e3:.1f} kB" in saved
    assert f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}" in saved
    assert "data:image/png" in saved and "<svg" not in saved and "<script" not in saved
    assert files[0].parent.name not in saved


def test_the_hash_is_that_of_the_file_as_it_is_now(files):
    for model in (examples.yolo(), examples.transformer(), None):
        if model:
            onnx.save(model, files[0])
        assert hashlib.sha256(files[0].read_bytes()).hexdigest() in snapshot(PatternLab(files[0]))


def test_it_follows_each_result_and_each_error(files):
    with ipython() as shell:
        published = []
        shell.display_pub.publish = lambda data, *_, **how: published.append((data, how))
        lab = PatternLab(files[0], "y = Conv(x, ...)")
        lab._ipython_display_()
        lab.text = "y = Concat(...)"
        lab.text = "y = Concat("
    (live, _), (first, shown), *updates = published
    assert live["text/html"] == "" and "application/vnd.jupyter.widget-view+json" in live
    assert "Conv" in first["text/html"] and len(updates) == 2
    assert all(how["update"] and how["transient"] == shown["transient"] for _, how in updates)
    assert "Pattern error" in updates[1][0]["text/html"] and "Concat" in updates[1][0]["text/plain"]


def test_a_closed_view_still_displays_its_snapshot(files):
    view = explore(*files)
    view.close()
    with ipython(), capture_output() as captured:
        view._ipython_display_()
    assert [set(output.data) for output in captured.outputs] == [{"text/html", "text/plain"}] * 2
    assert "Mismatch" in captured.outputs[1].data["text/html"]


def chain(ops, name):
    names = [f"{n}{name}" for n in range(len(ops) + 1)]
    nodes = [helper.make_node(op, [x], [y], y) for op, x, y in zip(ops, names, names[1:], strict=False)]
    model = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    model.graph.name, model.graph.input[0].name, model.graph.output[0].name = name, names[0], names[-1]
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def everything(name, length):
    """An explorer with every tab, a node and a lab open."""
    ops = np.random.default_rng(0).choice(["Sin", "Cos", "Tanh", "Erf", "Atan"], length).tolist()
    view = explore(chain(["Neg", *ops], name), chain(["Abs", *ops[::-1]], name))
    for title in ("Nodes", "Weights", "Outputs", "Inputs", "Culprits"):
        open_tab(view, title)
    control(view, "Overview").click()
    control(view, "Next ›").click()
    click_node(view, "Neg")
    control(view, "Open as pattern").click()
    return view


@pytest.mark.parametrize(
    ("name", "length"), [("<&'>" * 50_000, 2), ("<&'>" * 40, 300)], ids=["names", "nodes"]
)
def test_it_stays_small(name, length):
    saved = snapshot(everything(name, length))
    assert len(saved.encode()) < 450_000 and "Mismatch" in saved and "sha256" in saved


def test_names_stay_text():
    view = everything(name := "<img src=x onerror=alert(1)>", 2)
    markup = [snapshot(view), *(each.value for each in walk(view) if "<" in str(getattr(each, "value", "")))]
    assert not any("<img src=x" in each for each in markup) and name in words(markup[0])


@pytest.mark.parametrize("colab", [True, False])
def test_only_colab_is_synchronous_among_kernels(colab, monkeypatch):
    monkeypatch.setattr(panel, "get_ipython", lambda: SimpleNamespace(kernel=object()))
    if colab:
        monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    assert PatternLab(examples.yolo())._jobs.synchronous == colab

import gc

import numpy as np
import onnx
import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output
from support import parse
from widgets.handling import control, ipython, open_widgets, snapshot, text, words

import onnxlab.widgets

A = parse("g (float[n, 4] x) => (float[n, 4] y) { t = Relu(x) y = Neg(t) }")
B = parse("g (float[n, 4] x) => (float[n, 4] y) { t = Abs(x) y = Neg(t) }")


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(A, "a.onnx")
    onnx.save(B, "b.onnx")
    with ipython() as shell:
        shell.run_line_magic("load_ext", "onnxlab")
        yield shell
    for view in list(onnxlab.widgets.views.values()):
        view.close()


def onnxdiff(shell, line):
    return shell.run_line_magic("onnxdiff", line)


def snapshots(shell, cell):
    with capture_output() as captured:
        shell.run_cell(cell).raise_error()
    return [each.data["text/html"] for each in captured.outputs if each.data.get("text/html")]


def test_assignment_gives_the_results(shell):
    assert len(snapshots(shell, "x = %onnxdiff a.onnx b.onnx")) == 1
    x = shell.user_ns["x"]
    assert not x.diff.same_graph and x.comparison.verdict == "mismatch"
    assert len(snapshots(shell, "x")) == 1


def test_each_magic_of_a_cell_shows_once_and_in_order(shell):
    first, second = snapshots(shell, "%onnxdiff a.onnx b.onnx\n%onnxdiff a.onnx a.onnx")
    assert "Mismatch" in first and "Exact match" in second


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("my model.onnx", '"my model.onnx"'),
        ("my model.onnx", "'my model.onnx'"),
        ("my model.onnx", r"my\ model.onnx"),
        ("model (1).onnx", r"model\ \(1\).onnx"),
        ("epoch=3.onnx", r"epoch\=3.onnx"),
        ("it's#{path}[2]&.onnx", r"it\'s\#\{path\}\[2\]\&.onnx"),
        ("my model.onnx", "$path"),
        ("my model.onnx", "{path}"),
        ("my model.onnx", "$folder/${stem}.onnx"),
        ("my model.onnx", '"$stem.onnx"'),
        ("$path.onnx", "'$path.onnx'"),
        ("john's.onnx", "john's.onnx"),
        ("v#1{x}.onnx", "v#1{x}.onnx"),
        (r".\tab\new.onnx", r".\tab\new.onnx"),
        (r".\tab\my new.onnx", r'".\tab\my new.onnx"'),
    ],
)
def test_paths(shell, tmp_path, name, word):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    onnx.save(A, name)
    shell.user_ns.update(path=name, folder=tmp_path, stem="my model")
    assert onnxdiff(shell, f"{word} {word} --no-run  # a comment").diff.identical


def test_variables_hold_any_model(shell):
    shell.user_ns.update(proto=A, data=B.SerializeToString(), lab=onnxlab.PatternLab(A))
    view = onnxdiff(shell, "$proto $data --no-run")
    assert view.diff.nodes.equals(onnxlab.diff(A, B).nodes)
    assert "onnxlab.diff(proto, data)" in words(snapshot(view))
    assert onnxdiff(shell, "$lab.graph a.onnx --no-run").diff.identical


def test_variables_of_a_function(shell):
    shell.user_ns["model"] = A
    shell.run_cell("def f(local):\n    x = %onnxdiff $local $model --no-run\n    return x").raise_error()
    assert not shell.user_ns["f"](B).diff.same_graph


def test_flags(shell):
    shell.user_ns["size"] = 7
    flags = "--seed 3 --dim n=$size --atol 1e-3 --rtol=0.5 --min-cosine 0.1 --optimization all"
    view = onnxdiff(shell, f"a.onnx {flags} b.onnx")
    options = {"seed": 3, "dims": {"n": 7}, "atol": 1e-3, "rtol": 0.5, "min_cosine": 0.1}
    assert view.comparison.reason == onnxlab.compare(A, B, **options).reason
    assert control(view, "optimization").value == "all"
    assert onnxdiff(shell, "a.onnx b.onnx --max-rel-l2 50 --dim n=9").comparison.verdict == "match"
    assert onnxdiff(shell, "a.onnx b.onnx --no-run").comparison is None
    assert "culprit" in text(onnxdiff(shell, "a.onnx b.onnx --layers"))


@pytest.mark.parametrize("flag", ["--inputs in.npz", "--inputs $feed", "--inputs=$feed"])
def test_inputs(shell, flag):
    shell.user_ns["feed"] = {"x": np.ones((1, 4), np.float32)}
    np.savez("in.npz", **shell.user_ns["feed"])
    assert onnxdiff(shell, f"a.onnx b.onnx {flag}").comparison.verdict == "match"


def test_the_call_has_the_names_of_the_variables(shell):
    shell.user_ns.update(b=A, a=B, feed={"x": np.ones((1, 4), np.float32)})
    view = onnxdiff(shell, "$b $a --inputs $feed")
    assert "onnxlab.compare(b, a, seed=0, inputs=feed)" in words(snapshot(view))


def test_a_torch_module_is_blamed_without_the_structural_tabs(shell):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4)).eval()
    torch.onnx.export(module, (torch.ones(2, 4),), "exported.onnx", dynamo=False, input_names=["input"])
    module[2].bias.data += 1
    shell.user_ns["module"] = module
    view = onnxdiff(shell, "$module exported.onnx --layers")
    assert view.comparison.culprits.name_a[0] == "2" and "culprit" in text(view) and "score" not in text(view)
    assert "onnxlab.compare(module, 'exported.onnx'" in words(snapshot(view))


def test_an_interrupt_gets_one_line(shell):
    def inputs():
        raise KeyboardInterrupt
        yield

    shell.user_ns["feed"] = inputs()
    with pytest.raises(UsageError, match="Interrupted"):
        onnxdiff(shell, "a.onnx b.onnx --inputs $feed")


def test_help(shell, capsys):
    assert onnxdiff(shell, "--help") is None
    assert shell.run_cell_magic("onnxmatch", "--help", "y = Neg(x)") is None
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("usage: %onnxdiff", "--max-rel-l2", "usage: %%onnxmatch"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "two models"),
        ("my a.onnx b.onnx", "quotes"),
        ("a.onnx missing.onnx", "missing.onnx"),
        ("a.onnx $nobody", "nobody"),
        ("a.onnx $things", "list is not a model"),
        ("a.onnx $things[0]", "no plain variable"),
        ("a.onnx $things.first", "no attribute 'first'"),
        ("a.onnx 'b.onnx", "never closed"),
        ("a.onnx b.onnx --sed 1", "--sed"),
        ("a.onnx b.onnx --seed one", "--seed"),
        ("a.onnx b.onnx --dim n", "NAME=N"),
        ("a.onnx b.onnx --dim m=1", "'m'"),
        ("a.onnx b.onnx --atol=-1", "atol"),
        ("a.onnx b.onnx --inputs none.npz", "none.npz"),
        ("a.onnx b.onnx --layers --no-run", "not both"),
    ],
)
def test_a_mistake_gets_one_line(shell, line, cause):
    shell.user_ns["things"] = [A]
    with pytest.raises(UsageError) as raised:
        onnxdiff(shell, line)
    assert cause in str(raised.value) and "\n" not in str(raised.value)


def test_onnxmatch_leaves_the_pattern_alone(shell):
    shell.user_ns.update(model=parse("g (float[2] x) => (float[2] y) { y = Softmax(x) }"), k="expanded")
    (saved,) = snapshots(shell, "%%onnxmatch $model\ny = Softmax<axis=$k>(?)\n")
    assert "1 match" in saved and "onnxlab.Graph(model)" in words(saved)
    assert shell.run_cell_magic("onnxmatch", "a.onnx", "Relu(?, ?)").matches[0].nodes[0].op_type == "Relu"


@pytest.mark.parametrize("line", ["", "a.onnx b.onnx", "missing.onnx"])
def test_onnxmatch_takes_one_model(shell, line):
    with pytest.raises(UsageError):
        shell.run_cell_magic("onnxmatch", line, "y = Neg(x)")


@pytest.mark.parametrize("cell", ["%onnxdiff a.onnx b.onnx", "x = %onnxdiff a.onnx b.onnx"])
def test_running_a_cell_again_piles_nothing_up(shell, cell, request):
    gc.freeze()  # Searching all that earlier tests have made would take seconds each time.
    request.addfinalizer(gc.unfreeze)

    def run():
        with capture_output(display=False):
            shell.run_cell(cell, store_history=True, cell_id="one").raise_error()
        gc.collect()
        return len(open_widgets()), sum(type(each) is onnxlab.Diff for each in gc.get_objects())

    counts = [run() for _ in range(6)]  # `_`, `__` and `___` hold the last three
    assert counts[3] == counts[5]


def test_a_cells_next_run_spares_other_views_and_kept_results(shell):
    both = "x = %onnxdiff a.onnx b.onnx\ny = %onnxdiff a.onnx a.onnx"
    for cell, name in ((both, "one"), ("old = x\nother = %onnxdiff b.onnx b.onnx", "two"), (both, "one")):
        shell.run_cell(cell, store_history=True, cell_id=name).raise_error()
    views = shell.user_ns
    assert [name for name in ("old", "other", "x", "y") if views[name].comm is None] == ["old"]
    assert views["old"].comparison.verdict == "mismatch"
    views["old"].close()
    assert views["old"].comparison is None

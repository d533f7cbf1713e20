"""A function, a torch module or stored outputs on one side."""

import subprocess
import sys
import traceback

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse

from onnxlab import OptionError, RunError, compare

SUB = parse("g (float[N,4] x, float[N,4] w) => (float[N,4] y) { y = Sub(x, w) }")
BOTH = parse("g (float[N,4] x) => (float[N,4] p, float[N,4] q) { p = Relu(x) q = Neg(x) }")


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x - w,
        lambda first, second: first - second,
        lambda w, other: other - w,
        lambda *arrays: [arrays[0] - arrays[1]],
        lambda **named: {"y": named["x"] - named["w"]},
        lambda x, w: np.subtract(x, w, out=x),
        lambda x, w, scale=1: (scale * (x.astype(float) - w)).tolist(),
        np.subtract,
    ],
)
def test_a_function_is_called_by_name_or_in_order(function):
    assert compare(function, SUB, samples=2) and compare(SUB, function, samples=2)


def test_results_pair_by_name_then_by_position():
    assert compare(lambda x: {"q": -x, "p": x.clip(0)}, BOTH)
    assert compare(lambda x: (x.clip(0), (None, [-x])), BOTH)
    assert compare(lambda v: {"neg": -v, "relu": v.clip(0)}, BOTH, names={"v": "x", "neg": "q", "relu": "p"})
    assert "'q' is missing from A" in compare(lambda x: x.clip(0), BOTH).reason
    assert compare(lambda x: x.clip(0), BOTH, outputs=["p"])
    assert "A returns 1 more result" in " ".join(compare(lambda x: (x.clip(0), -x, x), BOTH).notes)


def test_the_search_works_with_one_graph():
    half_up = parse("g (float[N,8] x) => (y) <float h = {0.5}> { u = Add(x, h) y = Floor(u) }")
    assert "halves" in compare(lambda x: np.round(x), half_up).reason
    tenths = parse("g (float[N,8] x) => (y) <float k = {0.1}> { u = Mul(x, k) y = Round(u) }")
    assert compare(lambda x: np.round(x / np.float32(10)), tenths)


def test_an_input_that_the_function_rejects_is_skipped():
    def picky(x, w):
        assert x.any(), "all zero"
        return x - w

    assert compare(picky, SUB)
    assert "AssertionError: all zero" in compare(SUB, picky).reason


def test_an_exception_arrives_with_its_own_traceback():
    def broken(x, w):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        compare(broken, SUB)
    assert traceback.extract_tb(caught.tb)[-1].name == "broken"


def test_what_needs_two_graphs_says_so():
    result = compare(lambda x, w: x + w, SUB)
    assert not result and "Mismatch" in result.to_html()
    with pytest.raises(RunError, match="two graphs"):
        _ = result.layers
    with pytest.raises(OptionError, match="two graphs"):
        _ = result.coverage
    with pytest.raises(OptionError, match="Neither side"):
        compare(np.add, np.add)
    with pytest.raises(OptionError, match="function takes 'x', but the model's inputs are 'x', 'w'"):
        compare(lambda x: x, SUB)


def test_torch_is_not_imported():
    script = "import sys, onnxlab; from onnxlab import examples; m = examples.yolo()\n"
    script += "onnxlab.compare(lambda images: images, m); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_module_matches_its_export_and_is_left_as_it_was(dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()).eval()
    shapes = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    path = tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.randn(2, 4),), path, input_names=["x"], dynamo=dynamo, **shapes)
    assert compare(module, path) and compare(path, module)

    module.train()[1].eval()
    state = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.warns(UserWarning, match="training mode") as warned:
        result = compare(module, path, inputs=-torch.ones(3, 4))
    assert result and result.feed()["x"].max() == -1 and warned[0].filename == __file__
    assert [each.training for each in module.modules()] == [True, True, False, True, True]
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())

    with torch.no_grad():
        module.eval()[1].bias += 0.1
    faulty = compare(module, path)
    assert not faulty and faulty.culprits.name_a[0] in ("1", "2")  # The export folds the two into one.


def test_scikit_learn_is_checked_against_its_conversion():
    skl2onnx, ensemble = pytest.importorskip("skl2onnx"), pytest.importorskip("sklearn.ensemble")
    rows = np.random.default_rng(0).normal(50, 10, (200, 3)).astype(np.float32)
    forest = ensemble.RandomForestClassifier(5, random_state=0).fit(rows, rows[:, 0] > rows[:, 1] + 1)
    forest.classes_ = forest.classes_.astype(np.int64)
    model = skl2onnx.to_onnx(forest, rows[:1], options={"zipmap": False})
    result = compare(lambda X: (forest.predict(X), forest.predict_proba(X)), model)
    assert result and "tree thresholds" in set(result.edges.edge)


def test_stored_outputs_are_a_reference(tmp_path):
    for number in range(3):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        x = np.full((2, 4), number, np.float32)
        for name, array in {"input_0": x, "input_1": -x, "output_0": 2 * x + (number == 2)}.items():
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"{name}.pb")
    result = compare(tmp_path, SUB)
    assert result.samples.status.tolist() == ["match", "match", "mismatch"]
    assert compare(tmp_path / "test_data_set_1", SUB, search=True).edges.empty
    assert compare(str(tmp_path), SUB, inputs=result.feed(1))
    with pytest.raises(OptionError, match="stores no outputs for these inputs"):
        compare(tmp_path, SUB, inputs={})
    with pytest.raises(OptionError, match="Pass it first"):
        compare(SUB, tmp_path)


@pytest.mark.parametrize("epsilon, verdict", [(1e-5, "match"), (1e-6, "mismatch")])
def test_a_norm_of_a_plain_image_may_round_but_not_take_another_epsilon(epsilon, verdict):
    def exact(x):
        h = x.astype(float) + 0.1
        return ((h - h.mean()) / np.sqrt(h.var() + 1e-5)).astype(np.float32)

    export = parse(f"""g (float[1,1,224,224] x) => (y)
        <float bias = {{0.1}}, float[1] s = {{1}}, float[1] b = {{0}}>
        {{ h = Add(x, bias) y = InstanceNormalization<epsilon = {epsilon:.7f}>(h, s, b) }}""")
    assert compare(exact, export).verdict == verdict

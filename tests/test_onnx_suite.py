"""Every model that the onnx package ships or builds: its operator cases and its CNN skeletons.

Run with `-s` to see the counts.
"""

import warnings
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from onnxlab import Graph, OnnxLabError, Runtime, compare, diff, examples
from onnxlab.graph import as_model
from onnxlab.inputs.dimensions import CHOICES
from onnxlab.inputs.feeds import Feeds
from onnxlab.inputs.ports import pair_ports

SKELETONS = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def own_inputs(case):
    values = (
        numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in case.data_sets[0][0]
    )
    return dict(zip(Graph(case.model).inputs, values, strict=True))


def outcome(model, inputs):
    try:
        return compare(model, model, inputs=inputs, runtime_b=Runtime()).verdict
    except OnnxLabError as error:
        return f"refused ({type(error).__name__})"


def test_operator_cases_round_trip(cases):
    assert len(cases) > 1000
    assert [case.name for case in cases if Graph(case.model).to_onnx() != case.model] == []


def test_operator_cases_equal_their_scrambled_copies(cases):
    assert [
        case.name for case in cases if not diff(case.model, examples.scrambled(case.model)).same_graph
    ] == []


def test_no_operator_case_mismatches_itself(cases):
    if version("onnxruntime").startswith("1.23."):  # Its grouped Attention differs from one run to the next.
        cases = [case for case in cases if "attention" not in case.name]
    outcomes = {case.name: outcome(case.model, own_inputs(case)) for case in cases}
    counts = Counter(outcomes.values())
    print(f"\n{len(cases)} operator cases: {dict(counts)}")
    assert [name for name, result in outcomes.items() if result == "mismatch"] == []
    assert counts["match"] > len(cases) / 2


def test_inputs_can_be_generated_for_every_operator_case(cases):
    for case in cases:
        model = as_model(case.model)
        feeds = Feeds((model, model), pair_ports(model, model, {})[0], 0, {}, {}, "random")
        assert list(feeds.make(0, CHOICES[0], {}).a) == model.fed_inputs, case.name


@pytest.mark.parametrize("path", SKELETONS, ids=lambda path: path.stem)
def test_skeleton(path):
    model = onnx.load(path)
    assert Graph(path).to_onnx() == model
    assert diff(path, examples.scrambled(model)).same_graph
    assert compare(path, path, samples=1, runtime_b=Runtime()).verdict == "match"

import tomllib
from pathlib import Path

import pytest
from support import parse

from onnxlab import Runtime, bisect_optimizers, compare

CASES = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())


def cases_with(key):
    return pytest.mark.parametrize(
        "case", [pytest.param(c, id=name) for name, c in CASES.items() if key in c]
    )


def run(case, **options):
    return compare(parse(case["a"]), parse(case.get("b", case["a"])), inputs=case.get("inputs"), **options)


@cases_with("verdict")
@pytest.mark.parametrize("seed", range(3))
def test_verdict(case, seed):
    result = run(case, seed=seed)
    assert result.verdict == case["verdict"], result.reason
    assert bool(result) == (case["verdict"] == "match")


@cases_with("culprit")
def test_culprit(case):
    assert run(case).culprits.name_a.tolist() == [case["culprit"]]


@cases_with("optimizer")
def test_optimizer(case):
    table = bisect_optimizers(parse(case["a"]), inputs=case["inputs"])
    assert table[["level", "optimizer"]].values.tolist() == [["basic", case["optimizer"]]]
    assert table.max_abs[0] > 0.1


def test_a_model_that_an_optimizer_changes_still_matches_itself():
    assert run(CASES["optimizer_changes_result"]).verdict == "match"


def test_blame_names_the_optimizer_whose_fault_exposing_tensors_hides():
    result = run(CASES["optimizer_changes_result"], runtime_b=Runtime(optimization="all"))
    assert result.verdict == "mismatch" and list(result.culprits.optimizer) == ["DoubleQDQPairsRemover"]
    assert any("disabled_optimizers=['DoubleQDQPairsRemover']" in note for note in result.notes)


def test_float16_overflow_is_a_mismatch_and_is_found():
    result = run(CASES["float16_overflow"])
    assert result.verdict == "mismatch" and "On float16 hardware 'p' overflows" in result.reason
    assert result.culprits.status[0] == "nonfinite" and "overflow" in result.culprits.detail[0]


def test_a_missing_output_leaves_the_others_compared():
    table = run(CASES["output_missing"]).outputs.set_index("name_a")
    assert table.status.to_dict() == {"p": "match", "q": "mismatch"}
    assert table.shape_a["q"] == (8,) and table.shape_b["q"] is None


@pytest.mark.parametrize("name", ["folded_batch_norm", "random_operator"])
def test_rounding_and_randomness_are_no_culprits(name):
    result = run(CASES[name])
    assert len(result.layers) and result.culprits.empty

"""A plain comparison of models with state: the state is their own, and the search runs a few steps."""

import numpy as np
import pytest
from support import parse
from support.stateful import FAULTS, decoder, detector

from onnxlab import compare

A = decoder()
IDS = np.array([[5, 6, 7, 8, 9]])


def test_a_mask_that_spans_only_the_tokens_gets_an_empty_cache():
    for inputs in (
        {"input_ids": IDS, "attention_mask": IDS * 0 + 1},
        {"input_ids": [5] * 5, "attention_mask": [1] * 5},
    ):
        result = compare(A, decoder(noise=1e-8), inputs=inputs)
        assert result, result.reason
        assert result.feed()["past_key_values.0.key"].shape == (1, 1, 0, 16)
        assert result.feed()["position_ids"].tolist() == [[0, 1, 2, 3, 4]]


def test_a_longer_mask_gets_a_cache_that_the_model_made():
    feed = compare(A, A, inputs={"input_ids": IDS, "attention_mask": np.ones((1, 8), int)}).feed(0)
    weights = {
        each.name: np.frombuffer(each.raw_data, np.float32).reshape(each.dims)
        for each in A.graph.initializer
        if each.raw_data
    }
    waves = np.sin(np.arange(3)[:, None] * weights["frequencies"])
    possible = (weights["table"][:, None] + waves) @ weights["wk0"]  # for each token at each position
    distances = np.abs(possible - feed["past_key_values.0.key"][0, 0]).max(axis=2)
    assert distances.min(axis=0).max() < 1e-4


def test_recurrent_state_is_never_noise():
    """B clips its state to a range that it never leaves."""
    text = """g (float[N,4] x, float[N,4] h) => (float[N,4] y, float[N,4] hn)
        <float low = {-1}, float high = {1}> { old = %s y = Add(x, old) hn = Tanh(y) }"""
    a, b = parse(text % "Identity(h)"), parse(text % "Clip(h, low, high)")
    result = compare(a, b, search=False)
    assert result and all(0 < np.abs(result.feed(n)["h"]).max() <= 1 for n in range(3))
    assert compare(a, b, ranges={"h": (-3, 3)}).verdict == "mismatch"


def test_an_output_that_is_only_named_like_state_leaves_the_input_random():
    text = "g (float[N,4] sample, float[N,4] t) => (float[N,4] out_sample) { out_sample = Add(sample, t) }"
    assert "state" not in " ".join(compare(parse(text), parse(text)).inputs.why)


@pytest.mark.parametrize("fault", ["swap", "leak"])
def test_the_search_runs_steps(fault):
    result = compare(A, decoder(fault), outputs=["logits"])
    assert "each model is fed its own state" in result.reason and "first at step 1" in result.reason
    assert (
        result.culprits.name_b[0].replace("1.value", "1.key") == FAULTS[fault][0]
        and result.culprits.step[0] == 0
    )


def test_a_leak_that_passes_each_single_step_is_found():
    assert compare(detector(), detector(0.02), max_rel_l2=0.05, search=False)
    assert compare(detector(), detector(0.02), max_rel_l2=0.05).culprits.node_b[0] == "leak"


def test_a_model_without_a_cache_meets_an_empty_one():
    result = compare(decoder(cache=None), A, outputs=["logits"])
    assert result, result.reason


def test_a_sound_form_passes_the_search():
    result = compare(A, decoder(cache="float16"))
    assert result, result.reason
    assert result.edges.set_index("edge").status["steps"] == "agrees"

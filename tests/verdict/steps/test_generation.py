"""`steps=N`: both sides generate from a prompt, each on its own cache."""

import pickle

import numpy as np
import pytest
from support import parse, stateful
from support.stateful import FAULTS, Letters, decoder, plain_loop, session

from onnxlab import OptionError, compare, repair

PROMPTS = ["hello", "a much longer prompt", "x"]
A, NOISY = decoder(), decoder(noise=0.1)


def run(a, b, inputs="hello", steps=16, **options):
    return compare(a, b, inputs=inputs, steps=steps, **{"tokenizer": Letters(), **options})


@pytest.fixture(scope="module")
def noisy():
    return run(A, NOISY, PROMPTS, require="kl < 0.001")


def test_the_figures_are_those_of_a_plain_loop(noisy):
    a, b, every = session(A), session(NOISY), []
    for sample, prompt in enumerate(PROMPTS):
        ids = Letters().encode(prompt)
        in_a, in_b, kl, error = np.array(plain_loop(a, b, ids, 16)).T
        steps, row = noisy.steps.query("sample == @sample"), noisy.divergences.iloc[sample]
        assert steps.step.tolist() == list(range(16)) and set(steps.output) == {"logits"}
        assert steps.top1.tolist() == (in_a == in_b).tolist()
        for found, expected in ((steps.kl, kl), (steps.max_abs, error), (noisy.tokens(sample).kl, kl)):
            np.testing.assert_allclose(found, expected, rtol=1e-4)
        first = np.flatnonzero(in_a != in_b)[0]
        assert (row.step, row.token_a, row.token_b) == (first, in_a[first], in_b[first]) and row.margin > 0
        assert row.text_a == Letters().decode(in_a.astype(int))
        assert row.text_b == Letters().decode([token for token, *_ in plain_loop(b, b, ids, 16)])
        assert "".join(noisy.tokens(sample, "b").text) == row.text_b
        every += kl.tolist()
    assert not noisy and noisy.scores.set_index("metric")["mean"].kl == pytest.approx(
        np.mean(every), rel=1e-4
    )
    assert "B chooses another token for 3 of 3 prompts" in noisy.reason


def test_steps_can_be_rejudged_and_pickled(noisy):
    assert noisy.rejudge(require="kl < 5")
    largest = noisy.steps.max_abs.max()
    assert noisy.rejudge(require=None, atol=1.01 * largest, rtol=0)
    assert not noisy.rejudge(require=None, atol=0.99 * largest, rtol=0)
    assert pickle.loads(pickle.dumps(noisy)).divergences.equals(noisy.divergences)


@pytest.mark.parametrize("require", [None, "kl < 1e-7"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_followed_back_to_its_step_and_node(fault, require):
    node, step, shown = FAULTS[fault]
    result = run(A, decoder(fault), require=require)
    assert result.verdict == "mismatch"
    assert result.steps.query("not max_abs < 1e-4").step.min() == shown
    assert require or f"at step {shown}," in result.reason
    first = result.culprits.iloc[0]
    assert first.step == step and first.name_b in (node, node.replace("key", "value") * (fault == "swap"))


@pytest.mark.parametrize("fault", ["swap", "cut", "window"])
def test_a_fault_is_found_behind_a_lossy_model(fault):
    node, step, _ = FAULTS[fault]
    first = run(A, decoder(fault, noise=0.003), max_rel_l2=0.03).culprits.iloc[0]
    assert first.step == step and first.name_b.replace("value", "key") == node


def test_any_step_can_be_blamed(noisy):
    assert set(noisy.at(7, sample=2).culprits.step) == {7}
    swapped = run(A, decoder("swap")).at(5)
    assert swapped.culprits.step[0] == 0 and "state that step 0 spoiled" in " ".join(swapped.notes)
    with pytest.raises(OptionError, match="from 0 to 15"):
        noisy.at(16)


@pytest.mark.parametrize(
    "other", [{}, {"cache": None}, {"cache": "float16"}, {"grouped": True}], ids=lambda each: str(each)
)
def test_other_forms_of_one_decoder_match_on_a_padded_batch(other):
    alone = run(A, A, PROMPTS).divergences.text_a.tolist()
    for a, b in ((A, decoder(**other)), (decoder(**other), A)):
        result = run(a, b, PROMPTS, batch_size=3)
        assert result, result.reason
        assert result.divergences.text_a.tolist() == alone and result.divergences.row.tolist() == [0, 1, 2]


def test_sides_that_pad_differently_are_blamed_on_one_row():
    culprits = run(A, decoder("leak", grouped=True), PROMPTS, batch_size=3).culprits
    assert culprits[["name_b", "step"]].values.tolist() == [["present.0.value", 0]]


def test_grouped_attention_is_fed_what_it_takes_without_steps():
    result = compare(A, decoder(grouped=True))
    assert result, result.reason
    assert "empty mask row" not in result.edges.edge.tolist()
    assert compare(A, decoder("leak", grouped=True)).verdict == "mismatch"


def test_state_that_is_not_given_is_still_found():
    result = run(A, decoder("leak"), state={"present.1.*": "past_key_values.1.*"})
    assert "first at step 1" in result.reason and result.coverage.status.tolist() == ["differs"]


def test_a_row_stops_at_its_end_token():
    texts = run(A, A, PROMPTS).divergences.text_a
    end = texts[0][3]
    expected = [text[: text.find(end) + 1] or text for text in texts]
    result = run(A, NOISY, PROMPTS, batch_size=3, tokenizer=Letters(Letters().encode(end)[0]))
    assert result.divergences.text_a.tolist() == expected
    assert set(result.scores.rows) == {sum(map(len, expected))}


def test_prompts_come_in_any_form(tmp_path):
    ids, expected = Letters().encode("hello"), run(A, A).divergences.text_a[0]
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfhello\r\n\r\n")
    forms = [
        {"input_ids": ids, "attention_mask": [1] * 5},
        {"input_ids": [ids, ids[:2]]},
        {"input_ids": np.array([[*ids, 0, 0]]), "attention_mask": np.array([[1] * 5 + [0, 0]])},
        np.array([ids]),
        iter(["hello"]),
        tmp_path / "prompts.txt",
    ]
    assert {run(A, A, form).divergences.text_a[0] for form in forms} == {expected}
    assert len(compare(A, A, steps=4).steps) == 12


def test_a_function_without_state_reads_the_whole_sequence():
    loaded, lengths = session(decoder(cache=None)), []

    def source(input_ids):
        lengths.append(input_ids.shape[1])
        positions = np.arange(input_ids.shape[1])[None]
        feed = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids), "position_ids": positions}
        return loaded.run(None, feed)[0]

    assert run(source, A, steps=4) and lengths == [5, 6, 7, 8]
    assert "first at step 1" in run(source, decoder("swap")).reason


def test_a_function_with_state_keeps_its_own():
    loaded = session(decoder("swap"))
    assert "first at step 1" in run(A, lambda **feed: loaded.run(None, feed)).reason


def test_a_side_without_a_cache_can_be_blamed():
    first = run(decoder(cache=None), decoder("window")).culprits.iloc[0]
    assert (first.step, first.name_b) == (8, "visible")


def test_a_model_that_takes_one_token_a_call_reads_its_prompt_so():
    single = decoder()
    for value in single.graph.input[0], single.graph.input[2]:
        value.type.tensor_type.shape.dim[1].dim_value = 1
    assert run(single, A) and run(A, single)
    assert run(single, decoder("swap")).culprits.step[0] == 0


def test_slots_switches_and_a_constant_cache_are_driven():
    model = parse("""g (int64[B,new] input_ids, int64[new] cache_position, bool[1] use_cache_branch,
            int64 num_logits_to_keep, float[B,2] encoder_states, float[B,length] past_encoder)
        => (float[B,5] logits, float[B,?] present_encoder) <int64[1] end = {-1}, int64[2] rows = {-1, 1}> {
            present_encoder, known = If(use_cache_branch) <
                then_branch = t () => (none, old)
                    { none = Constant<value = float[0,2] {}>() old = Identity(past_encoder) },
                else_branch = e () => (made, new) { made = Neg(encoder_states) new = Identity(made) }>
            slot = Gather(cache_position, end) switch = Cast<to = 7>(use_cache_branch)
            kept = Reshape(num_logits_to_keep, end) whole = Concat<axis = 0>(slot, switch, kept)
            row = Cast<to = 1>(whole) column = Reshape(row, rows) flat = Transpose(column)
            logits = Concat<axis = 1>(flat, known) }""")
    seen = []
    inputs = {"input_ids": [[1, 2, 3]], "encoder_states": [[7, 8]]}
    assert compare(
        model, model, inputs=inputs, steps=3, metrics={"seen": lambda a, _: seen.append(a[0].tolist()) or 0}
    )
    assert seen == [[2, 0, 1, -7, -8], [3, 1, 1, -7, -8], [4, 1, 1, -7, -8]]


def test_repair_measures_each_mixture_on_its_own_state():
    mended = repair(A, decoder("swap"), inputs=PROMPTS, tokenizer=Letters(), steps=6, require="kl < 1e-6")
    assert mended and len(mended.restored) == 2
    assert mended.steps.figure[0] == pytest.approx(run(A, decoder("swap"), PROMPTS, 6).steps.kl.mean())
    assert run(A, mended.graph)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "from 1 to 100,000"),
        ({"steps": 10**9}, "from 1 to 100,000"),
        ({"tokenizer": None, "inputs": ["hello"]}, "Give tokenizer="),
        ({"tokenizer": "gpt2"}, "AutoTokenizer"),
        ({"inputs": [""]}, "has no tokens"),
        ({"state": {"logits": "nothing"}}, "not an output and an input"),
        ({"inputs": {"input_ids": [[1, 2]], "attention_mask": [[1, 1, 1]]}}, "Let the mask span both"),
    ],
)
def test_what_cannot_be_driven_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        run(A, A, **options)


def test_a_model_without_tokens_is_sent_to_streams():
    with pytest.raises(OptionError, match="steps=True"):
        compare(stateful.detector(), stateful.detector(), steps=4)

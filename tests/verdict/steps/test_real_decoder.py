"""Three layers of SmolLM2: the figures are those of a plain loop, and the export agrees with its source."""

import numpy as np
import pytest
from support import real_pairs, unavailable
from support.stateful import plain_loop, session

from onnxlab import compare

transformers = pytest.importorskip("transformers")
PROMPTS = ["The capital of France is", "def fibonacci(n):"]


@pytest.fixture(scope="module")
def tokenizer():
    try:
        real_pairs.decoder()
        return transformers.AutoTokenizer.from_pretrained(real_pairs.DECODER)
    except OSError as error:
        unavailable(f"cannot download a test model: {error}")


def test_the_figures_of_int4_are_those_of_a_plain_loop(tokenizer):
    a, b = real_pairs.decoder(), real_pairs.decoder("int4")
    result = compare(a, b, inputs=PROMPTS[:1], tokenizer=tokenizer, steps=8, require="kl < 1e-4")
    in_a, in_b, kl, error = np.array(plain_loop(session(a), session(b), tokenizer.encode(PROMPTS[0]), 8)).T
    assert result.verdict == "mismatch" and result.steps.top1.tolist() == (in_a == in_b).tolist()
    np.testing.assert_allclose(result.steps[["kl", "max_abs"]].T, [kl, error], rtol=1e-5)
    assert "".join(result.tokens().text) == tokenizer.decode(in_a.astype(int).tolist())


def test_an_export_generates_what_its_source_does(tokenizer):
    import torch

    source = transformers.AutoModelForCausalLM.from_pretrained(
        real_pairs.DECODER, num_hidden_layers=real_pairs.DECODER_LAYERS, dtype=torch.float32
    )
    result = compare(source, real_pairs.decoder(), inputs=PROMPTS, tokenizer=tokenizer, steps=6, batch_size=2)
    assert result and result.divergences.step.isna().all(), result.reason

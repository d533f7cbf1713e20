"""Many steps of SmolLM2, beside a plain loop over both models; and memory over 2,000 steps."""

import sys

import numpy as np
from harness import ROOT, Row, in_turns, peak_memory, run_script
from support import real_pairs
from support.stateful import plain_loop, session
from transformers import AutoTokenizer

import onnxlab

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time,", "To make tea, first"]
STEPS = 64

# A state of 4 MiB, of which 2,000 would take 8 GiB.
STREAM = """
import json, sys
import numpy as np, onnxlab
sys.path.append(sys.argv[2])
from support import parse
model = parse('''g (float[1,1] x, float[1,1048576] state) => (float y, float[1,1048576] new_state)
    { new_state = Add(x, state) y = ReduceMean<keepdims = 0>(new_state) }''')
stream = ({"x": np.ones((1, 1), np.float32)} for _ in range(int(sys.argv[1])))
print(json.dumps(len(onnxlab.compare(model, model, inputs=stream, steps=True).steps)))
"""


def run():
    tokenizer = AutoTokenizer.from_pretrained(real_pairs.DECODER)
    for form in ("int4", "int8"):
        yield against_a_loop(real_pairs.smollm2(), real_pairs.smollm2(form), form, tokenizer)
    yield memory()


def against_a_loop(a, b, form, tokenizer):
    """Both load the models, and both compute each step's KL and largest error."""
    found = {}

    def ours():
        options = {"tokenizer": tokenizer, "steps": STEPS, "require": "kl < 0.05"}
        found["ours"] = onnxlab.compare(a, b, inputs=PROMPTS, **options).steps.kl

    def plain():
        loaded, end = (session(a), session(b)), tokenizer.eos_token_id
        rows = (plain_loop(*loaded, tokenizer.encode(prompt), STEPS, end) for prompt in PROMPTS)
        found["plain"] = [kl for each in rows for _, _, kl, _ in each]

    own, peer = in_turns(3, ours, plain)
    np.testing.assert_allclose(found["ours"], found["plain"], rtol=1e-6)
    measured = f"{own / peer:.2f}× a plain loop ({own:.0f} s), with the same KL at every step"
    return Row(
        f"{len(PROMPTS)} prompts of {STEPS} steps, SmolLM2 in {form}", measured, "1.25×", own <= 1.25 * peer
    )


def memory():
    peaks = []
    for steps in (20, 2_000):
        with peak_memory() as peak:
            assert run_script(sys.executable, STREAM, steps, ROOT / "tests") == steps
        peaks.append(peak.bytes)
    ratio = peaks[1] / peaks[0]
    measured = f"{ratio:.2f}× that of 20 steps ({peaks[1] / 2**20:.0f} MiB)"
    return Row("memory for 2,000 steps with 4 MiB of state", measured, "1.1×", ratio <= 1.1)

"""Steps on a cluster, for many variants, and from the command."""

import json

import numpy as np
import onnx
import pytest
from support.stateful import Letters, decoder, detector

from onnxlab import compare, compare_all, profile
from onnxlab.cli import main

A, SWAPPED = decoder(), decoder("swap")
PROMPTS = {"inputs": ["hello", "world", "again"], "tokenizer": Letters(), "steps": 6, "require": "kl < 1e-4"}
CHUNKS = {"chunk": np.ones((20, 4), np.float32)}


def test_each_variant_runs_on_its_own_state():
    variants = {"swapped": SWAPPED, "half": decoder(cache="float16"), "uncached": decoder(cache=None)}
    found = compare_all(A, variants, **PROMPTS)
    assert found.table.verdict.tolist() == ["mismatch", "match", "match"]
    for name, variant in variants.items():
        assert found[name].steps.equals(compare(A, variant, **PROMPTS).steps)
    assert found["swapped"].culprits.step[0] == 0
    leaks = compare_all(
        detector(), {"a": detector(), "b": detector(0.02)}, inputs=CHUNKS, batch_size=1, steps=True
    )
    assert leaks.table.verdict.tolist() == ["match", "mismatch"] and len(leaks["b"].steps) == 20


def test_a_cluster_gives_the_same_steps():
    distributed = pytest.importorskip("distributed")
    stream = {"inputs": CHUNKS, "batch_size": 1, "steps": True}
    with distributed.Client(n_workers=1, processes=False, dashboard_address="127.0.0.1:0") as client:
        for a, b, options in ((A, SWAPPED, PROMPTS), (detector(), detector(0.02), stream)):
            there, here = compare(a, b, client=client, **options), compare(a, b, **options)
            assert there.steps.equals(here.steps) and there.divergences.equals(here.divergences)
            assert there.culprits.step[0] == 0


def test_a_prompt_can_be_timed():
    assert "new=5, total=5, past=0" in profile(A, SWAPPED, inputs="hello", tokenizer=Letters(), runs=1).reason


def test_the_command_runs_a_stream(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(detector(), "a.onnx")
    onnx.save(detector(0.02), "b.onnx")
    np.savez("chunks.npz", **CHUNKS)
    words = (
        "a.onnx b.onnx --steps stream --inputs chunks.npz --batch-size 1 --state stateN=state --layers --json"
    )
    assert main(words.split()) == 1
    found = json.loads(capsys.readouterr().out)
    assert len(found["steps"]) == 20 and found["divergences"][0]["step"] == 1
    assert (found["culprits"][0]["node_b"], found["culprits"][0]["step"]) == ("leak", 0)


def test_the_command_generates_from_prompts(tmp_path, monkeypatch, capsys):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    onnx.save(A, "a.onnx")
    onnx.save(SWAPPED, "b.onnx")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + n): n for n in range(96)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("letters")
    assert main("a.onnx b.onnx --steps 6 --tokenizer letters --prompt hello --json".split()) == 1  # noqa: SIM905
    expected = compare(A, SWAPPED, **PROMPTS).divergences.text_b[0]
    assert json.loads(capsys.readouterr().out)["divergences"][0]["text_b"] == expected

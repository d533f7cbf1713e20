"""Repair and profile, on real quantized and float16 models."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from harness import Row, in_turns, peer_python, run_script
from support import real_pairs
from support.faults import plant
from support.real_models import minilm
from support.weighted import with_weights

import onnxlab
from onnxlab.graph import as_model

SECONDS = 120
PROMPTS = [
    *("The history of the bicycle begins", "def fibonacci(n):", "To make a good omelette, you"),
    *("In 1969, astronauts", "My favourite book is", "The main causes of inflation are"),
    *("Once upon a time", "Water boils when"),
]
PEER_SECONDS = 900

NNCF = """
import json, sys, time
sys.modules["openvino_telemetry"] = None  # NNCF would report its use.
import nncf, numpy as np, onnx, onnxruntime

model, data = onnx.load(sys.argv[1]), dict(np.load(sys.argv[2]))
batches = [{name: value[at : at + 8] for name, value in data.items()} for at in range(0, 200, 8)]

def classes(model, batches):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [session.run(None, feed)[0].argmax(-1) for feed in batches]

wanted = dict(zip(map(id, batches), classes(model, batches)))

def agreement(model, items):
    items = list(items)
    shares = [float(np.mean(made == wanted[id(feed)])) for feed, made in zip(items, classes(model, items))]
    return float(np.mean(shares)), shares

start = time.perf_counter()
mixed = nncf.quantize_with_accuracy_control(
    model, nncf.Dataset(batches[:4]), nncf.Dataset(batches), agreement, max_drop=0.02, subset_size=4,
    model_type=nncf.ModelType.TRANSFORMER,
)
print(json.dumps([time.perf_counter() - start, mixed.ByteSize(), agreement(mixed, batches)[0]]))
"""


def run():
    yield chain()
    yield from halved_errors()
    yield overflow()
    yield three_faults()
    yield slow_conv()
    yield generation()
    yield classifier()


def halved_errors():
    def sentences(seed):
        tokens = real_pairs.tokens(real_pairs.sentences(64, seed))
        return tokens | {"token_type_ids": np.zeros_like(tokens["input_ids"])}

    def images(seed):
        return {"pixel_values": real_pairs.images(16, seed)}

    yield halving("MiniLM int8, 64 sentences", minilm(), minilm("quantized"), sentences, 8)
    yield halving("ResNet-50 QDQ, 16 images", real_pairs.resnet(), real_pairs.resnet("qdq"), images, 1)


def timed(*models, **options):
    start = time.perf_counter()
    return onnxlab.repair(*models, **options), time.perf_counter() - start


def classifier():
    """NNCF is told that it has a transformer, so it spares the harmful pieces and need not search."""
    a, b = real_pairs.distilbert(), real_pairs.distilbert("qdq")
    texts = list(dict.fromkeys(real_pairs.sentences(800)))
    seen, unseen = real_pairs.tokens(texts[:200]), real_pairs.tokens(texts[200:400])
    python = peer_python("nncf")
    mended, seconds = timed(a, b, inputs=seen, batch_size=8, require="top1 >= 0.98")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "data.npz"), **seen)
        theirs, _, top1 = run_script(python, NNCF, a, data, timeout=PEER_SECONDS)
    held = onnxlab.compare(a, mended.graph, inputs=unseen, batch_size=8, metrics=["top1"]).scores["mean"][0]
    (_, ms_b, ms), (_, size_b, size) = mended.times.median_ms, mended.times.file_bytes
    return Row(
        "repair DistilBERT QDQ to `top1 >= 0.98`, 200 sentences",
        f"{mended.steps.figure.iloc[0]:.3f} → {held:.3f} on 200 other sentences, with {len(mended.restored)} "
        f"pieces; {size / size_b:.3f}× B's size and {ms / ms_b:.2f}× its time; {seconds / theirs:.2f}× "
        f"NNCF's time ({seconds:.0f} s against {theirs:.0f} s, for {top1:.3f})",
        "met; 1.05× B's size; 1× NNCF's time",
        bool(mended) and held >= 0.98 and size <= 1.05 * size_b and seconds <= theirs,
    )


def halving(work, a, b, data, batch_size):
    def error(model, seed):
        return onnxlab.compare(
            a, model, inputs=data(seed), batch_size=batch_size, max_rel_l2=9
        ).samples.rel_l2

    mended, seconds = timed(a, b, inputs=data(0), batch_size=batch_size, max_rel_l2=error(b, 0).max() / 2)
    share = mended.steps["bytes"].iloc[-1] / (a.stat().st_size - b.stat().st_size)
    left = error(mended.graph, 1).max() / error(b, 1).max()
    return Row(
        f"halve the error of {work}",
        f"{share:.2%} of the bytes saved; {left:.2f} of B's error on other data; {seconds:.0f} s",
        "2%",
        bool(mended) and share < 0.02,
    )


def generation():
    from transformers import AutoTokenizer

    a, b = real_pairs.smollm2(), real_pairs.smollm2("int4")
    tokenizer = AutoTokenizer.from_pretrained(real_pairs.DECODER)
    options = {"tokenizer": tokenizer, "steps": 64, "batch_size": 2}

    def kl(comparison):
        return comparison.scores.set_index("metric")["mean"]["kl"]

    before = onnxlab.compare(a, b, inputs=PROMPTS, **options, require="kl < 9")
    mended, seconds = timed(a, b, inputs=PROMPTS, **options, require=f"kl < {0.7 * kl(before)}")
    held = before.samples.kl[2]  # The third of the four samples is held out.
    (_, size_b, size), left = mended.times.file_bytes, kl(mended.comparison) / held
    return Row(
        "lower the KL of SmolLM2 int4 by 30%, over 64 steps",
        f"{held:.3f} → {kl(mended.comparison):.3f} on the prompts held out; "
        f"{size / size_b:.3f}× B's size; {seconds:.0f} s",
        "30% lower; 1.05×",
        bool(mended) and left <= 0.7 and size <= 1.05 * size_b,
    )


def chain():
    data = {"t0": np.random.default_rng(0).standard_normal((16, 64), np.float32)}

    def work(layers):
        text = " ".join(f"m{n} = MatMul(t{n}, w{n}) t{n + 1} = Tanh(m{n})" for n in range(layers))
        weights = {f"w{n}": (64, 64) for n in range(layers)}
        a = with_weights(f"g (float[N,64] t0) => (t{layers}) {{ {text} }}", weights)
        b = onnxlab.examples.quantized(a)
        limit = onnxlab.compare(a, b, inputs=data).outputs.rel_l2[0] / 2
        return partial(onnxlab.repair, a, b, inputs=data, max_rel_l2=limit)

    short, long = in_turns(3, work(6), work(60))
    measured = f"{long / short:.1f}× the time ({short:.2f} s, {long:.1f} s)"
    return Row("halve the error of an int8 chain of 6 and 60 layers", measured, "15×", long <= 15 * short)


def overflow():
    b = real_pairs.decoder("float16")
    mended, seconds = timed(real_pairs.decoder(), b)
    share = mended.steps["bytes"].iloc[-1] / b.stat().st_size
    return Row(
        "repair the float16 decoder's overflow",
        f"{len(mended.restored)} pieces, {share:.4%} more bytes; {seconds:.0f} s",
        "1%; 120 s",
        bool(mended) and len(mended.restored) > 0 and share < 0.01 and seconds < SECONDS,
    )


def three_faults():
    b = as_model(onnxlab.examples.scrambled(onnx.load(minilm())))
    for seed in range(3):
        b, name = plant(b, seed)
        proto = b.copy_proto()
        proto.graph.node[b.main.by_name[name][0].index].name = f"fault{seed}"
        b = b.derive(proto)
    mended, seconds = timed(minilm(), b)
    measured = f"{len(mended.restored)} pieces; {seconds:.0f} s"
    return Row(
        "repair three faults in MiniLM", measured, "3; 120 s", bool(mended) and len(mended.restored) == 3
    )


def slow_conv():
    """A 3×3 kernel that is padded with zeros to 11×11 computes the same with 13 times the work."""
    b = onnxlab.Graph(real_pairs.resnet())
    conv = [node for node in b.nodes if node.op_type == "Conv" and b.shape(node.input[1])[2] == 3][5]
    kernel = np.pad(b.value(conv.input[1]), [(0, 0), (0, 0), (4, 4), (4, 4)])
    wider = onnx.helper.make_node("Conv", [conv.input[0], "wide", conv.input[2]], conv.output, pads=[5] * 4)
    b.replace(conv, [wider, onnx.numpy_helper.from_array(kernel, "wide")])
    first = onnxlab.profile(real_pairs.resnet(), b, dims={"batch": 1}).regions.iloc[0]
    measured = f"first row: {first.kind}, {first.ms_a:.1f} → {first.ms_b:.1f} ms"
    return Row("profile ResNet-50 with one slow Conv", measured, "that Conv", first.ms_b > 5 * first.ms_a > 0)

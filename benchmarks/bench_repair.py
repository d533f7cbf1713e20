"""Repair and profile, on real quantized and float16 models."""

import tempfile
import time
from pathlib import Path
from subprocess import TimeoutExpired

import numpy as np
import onnx
from harness import Row, peer_python, run_script
from support import real_pairs
from support.faults import plant
from support.real_models import minilm

import onnxlab
from onnxlab.graph import as_model
from onnxlab.repairing import repair

SECONDS = 120
PEER_SECONDS = 900

NNCF = """
import json, sys, time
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
    model, nncf.Dataset(batches[:4]), nncf.Dataset(batches), agreement, max_drop=0.03, subset_size=4,
    model_type=nncf.ModelType(sys.argv[3]) if sys.argv[3] else None,
)
print(json.dumps([time.perf_counter() - start, mixed.ByteSize(), agreement(mixed, batches)[0]]))
"""


def run():
    yield from halved_errors()
    yield overflow()
    yield three_faults()
    yield slow_conv()
    yield from classifier()  # It comes last, because its peer is slow.


def halved_errors():
    sentences = real_pairs.tokens(real_pairs.sentences(32))
    sentences["token_type_ids"] = np.zeros_like(sentences["input_ids"])
    yield halving("MiniLM int8, 32 sentences", minilm(), minilm("quantized"), sentences, 8)
    images = {"pixel_values": real_pairs.images(16)}
    yield halving("ResNet-50 QDQ, 16 images", real_pairs.resnet(), real_pairs.resnet("qdq"), images, 1)


def timed(*models, **options):
    start = time.perf_counter()
    return onnxlab.repair(*models, **options), time.perf_counter() - start


def classifier():
    a, b = real_pairs.distilbert(), real_pairs.distilbert("qdq")
    texts = list(dict.fromkeys(real_pairs.sentences(800)))
    seen, unseen = real_pairs.tokens(texts[:200]), real_pairs.tokens(texts[200:400])
    mended, seconds = timed(a, b, inputs=seen, batch_size=8, require="top1 >= 0.97")
    share = (b.stat().st_size + mended.steps["bytes"].iloc[-1]) / a.stat().st_size
    held = onnxlab.compare(a, mended.graph, inputs=unseen, batch_size=8, metrics=["top1"]).scores["mean"][0]
    figures = mended.steps.figure
    yield Row(
        "repair DistilBERT QDQ to `top1 >= 0.97`, 200 sentences",
        f"{figures.iloc[0]:.3f} → {figures.iloc[-1]:.3f} with {len(mended.restored)} pieces, "
        f"{share:.0%} of the float file; {held:.3f} on 200 unseen sentences; {seconds:.0f} s",
        "40%; 0.95; 120 s",
        bool(mended) and share <= 0.4 and held >= 0.95 and seconds < SECONDS,
    )
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "data.npz"), **seen)
        # Told that it has a transformer, NNCF spares the pieces that do the harm, and need not search.
        for model_type in ("transformer", ""):
            yield against_nncf(a, data, model_type, seconds)


def against_nncf(model, data, model_type, ours):
    python = peer_python("nncf")
    try:
        theirs, size, top1 = run_script(python, NNCF, model, data, model_type, timeout=PEER_SECONDS)
        outcome = f"{theirs:.0f} s, {size / model.stat().st_size:.0%} of the float file, top1 {top1:.3f}"
    except TimeoutExpired:
        theirs, outcome = PEER_SECONDS, f"stopped after {PEER_SECONDS} s"
    return Row(
        f"the same with NNCF's `quantize_with_accuracy_control`, `model_type` {model_type or 'not given'}",
        f"{outcome}; ours takes {ours / theirs:.2f} of that time",
        "0.2",
        ours / theirs <= 0.2,
    )


def halving(work, a, b, data, batch_size):
    options = {"inputs": data, "batch_size": batch_size}
    before = onnxlab.compare(a, b, **options)
    options["max_rel_l2"] = before.samples.rel_l2.max() / 2
    mended, seconds = timed(a, b, **options)
    ours, in_order = mended.steps["bytes"].iloc[-1], in_culprits_order(a, b, before.culprits.name_a, options)
    return Row(
        f"halve the error of {work}",
        f"{ours / 1e6:.1f} MB added, {ours / in_order:.0%} of what `culprits` order needs; {seconds:.0f} s",
        "70%; 120 s",
        bool(mended) and ours <= 0.7 * in_order and seconds < SECONDS,
    )


def in_culprits_order(a, b, names, options):
    """The bytes that the fewest leading culprits add, when they are restored until the target is met."""
    target = onnxlab.comparing.prepare(a, b, **options)
    _, grafter = repair.blame_for_grafting(target)
    low, high = 0, len(names)
    while low < high:
        middle = (low + high) // 2
        if onnxlab.compare(a, grafter.graft(list(names[:middle])), runtime_b=onnxlab.Runtime(), **options):
            high = middle
        else:
            low = middle + 1
    return grafter.graft(list(names[:low])).size - grafter.graft([]).size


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

"""The structural diff: against onnxdiffer, on very large weights, and on very many nodes."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from harness import Row, best_of, peak_memory, peer_python, run_script
from onnx import TensorProto, helper
from support.edits import blocks, edit, reported
from support.real_models import download, minilm, piper

import onnxlab
from onnxlab.examples import scrambled

_PEER = """
import sys, time, onnx
from onnxdiff.structs_parameters import OnnxDiff
start = time.perf_counter()
OnnxDiff(onnx.load(sys.argv[1]), onnx.load(sys.argv[2])).summary()
print(time.perf_counter() - start)
"""
_FIND_WEIGHT = """
import json, sys, onnxlab
weights = onnxlab.diff(*sys.argv[1:]).weights
print(json.dumps(weights.name_a[weights.status != "same"].tolist()))
"""
_LAYERS, _WIDTH = 12, 8192  # 256 MiB a layer


def run():
    yield _against_peer("The two Piper voices", piper("ljspeech"), piper("john"), 100)
    yield _against_peer("MiniLM against its quantized form", minilm(), minilm("quantized"), 15)
    yield _against_peer("Kokoro against its int8 form", _kokoro("model"), _kokoro("model_quantized"), 100)
    yield _residual_stack()
    with tempfile.TemporaryDirectory() as folder:
        yield _large_weights(Path(folder))
        yield _many_nodes(Path(folder))


def _kokoro(name):
    return download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx")


def _residual_stack():
    small, large = _time_stack(1000), _time_stack(16_000)
    work = "1,000 and 16,000 nodes of c + -tanh(c), with every tenth Tanh changed, to `regions`"
    measured = f"{large / small:.1f}× ({small:.2f} s, {large:.1f} s)"
    return Row(work, measured, "at most 21× the time", large <= 21 * small)


def _time_stack(nodes):
    a, b = _stack(nodes // 3, "Tanh"), scrambled(_stack(nodes // 3, "Sigmoid"))
    assert len(onnxlab.diff(a, b).regions) == len(range(0, nodes // 3, 10))
    return best_of(3, lambda: onnxlab.diff(a, b).regions)


def _stack(layers, every_tenth):
    nodes = []
    for n in range(layers):
        nodes.append(helper.make_node("Tanh" if n % 10 else every_tenth, [f"c{n}"], [f"t{n}"]))
        nodes.append(helper.make_node("Neg", [f"t{n}"], [f"n{n}"]))
        nodes.append(helper.make_node("Add", [f"c{n}", f"n{n}"], [f"c{n + 1}"]))
    x, y = (helper.make_tensor_value_info(f"c{n}", TensorProto.FLOAT, [4]) for n in (0, layers))
    return helper.make_model(helper.make_graph(nodes, "stack", [x], [y]))


def _against_peer(pair, a, b, target):
    ours = best_of(5, lambda: onnxlab.diff(a, b).summary)
    theirs = run_script(peer_python(), _PEER, a, b)
    measured = f"{theirs / ours:.0f}× ({ours:.2f} s against {theirs:.1f} s)"
    return Row(f"{pair}, files to `summary`", measured, f"{target}× onnxdiffer", theirs / ours >= target)


def _large_weights(folder):
    paths = [_write_large(folder / name, faulty) for name, faulty in (("a", None), ("b", 7))]
    with peak_memory() as peak:
        found = run_script(sys.executable, _FIND_WEIGHT, *paths)
    measured = f"found {', '.join(found)} in {peak.bytes / 1e6:.0f} MB"
    met = found == ["w7"] and peak.bytes < 500e6
    return Row("Two 3 GiB models that differ in one weight", measured, "found, under 500 MB", met)


def _write_large(stem, faulty):
    """A stack of MatMuls. In the layer `faulty`, the very last value differs."""
    nodes, weights = [], []
    with open(stem.with_suffix(".data"), "wb") as file:
        for layer in range(_LAYERS):
            values = np.random.default_rng(layer).random(_WIDTH * _WIDTH, np.float32)
            values[-1] += layer == faulty
            weights.append(
                weight := TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[_WIDTH] * 2)
            )
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", f"{stem.name}.data"), ("offset", file.tell())):
                weight.external_data.add(key=key, value=str(value))
            values.tofile(file)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"x{layer + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [1, _WIDTH]) for n in (0, _LAYERS))
    path = stem.with_suffix(".onnx")
    path.write_bytes(
        helper.make_model(helper.make_graph(nodes, "stack", [x], [y], weights)).SerializeToString()
    )
    return path


def _many_nodes(folder):
    (small, exact_small), (large, exact_large) = (_time_edits(folder, nodes) for nodes in (10_000, 100_000))
    exact = exact_small and exact_large
    measured = f"{large / small:.1f}× ({small:.2f} s, {large:.1f} s); edits {'exact' if exact else 'wrong'}"
    work = "10,000 and 100,000 nodes in identical blocks, scrambled, with 10 edits"
    return Row(work, measured, "at most 13× the time", exact and large <= 13 * small)


def _time_edits(folder, nodes):
    a, b = folder / "blocks.onnx", folder / "edited.onnx"
    onnx.save(model := blocks(nodes // 10), a)
    expected = edit(model, 10)
    onnx.save(scrambled(model), b)
    return best_of(2, lambda: onnxlab.diff(a, b).summary), reported(onnxlab.diff(a, b)) == expected

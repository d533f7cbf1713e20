"""Blame: time against Polygraphy, memory under a budget, and growth with the graph."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from harness import Row, best_of, in_turns, peak_memory, peer_python, run_script
from onnx import TensorProto, helper, numpy_helper
from support.real_models import minilm

import onnxlab

POLYGRAPHY = """
import json, sys, time
import numpy as np
from polygraphy import constants
from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator

def work():
    marked = [ModifyOutputs(OnnxFromPath(path), outputs=constants.MARK_ALL) for path in sys.argv[1:3]]
    runners = [OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(model))) for model in marked]
    Comparator.compare_accuracy(Comparator.run(runners, data_loader=[dict(np.load(sys.argv[3]))]))

times = []
for _ in range(3):
    start = time.perf_counter()
    work()
    times.append(time.perf_counter() - start)
print(json.dumps(min(times)))
"""

LAYERS = """
import json, sys
import onnxlab
result = onnxlab.compare(*sys.argv[1:3], samples=1, memory_budget=int(sys.argv[3]))
print(json.dumps(result.layers.to_json()))
"""

BUDGET = 256 << 20
WIDTH, ROWS, DEPTH = 512, 4096, 128  # 2 tensors of 8 MiB a step: 2 GiB in all


def run():
    with tempfile.TemporaryDirectory() as name:
        yield against_polygraphy(Path(name))
        yield under_budget(Path(name))
    yield growth()
    yield growth_of_a_fading_error()


def growth():
    seconds = []
    for size in (1000, 4000):
        a, b = stack(size, "Tanh"), stack(size, "Sigmoid")
        seconds.append(best_of(2, lambda: onnxlab.compare(a, b).culprits))  # noqa: B023
    ratio = seconds[1] / seconds[0]
    measured = f"{ratio:.1f}× the time ({seconds[0]:.1f} s, {seconds[1]:.1f} s)"
    return Row("1,000 and 4,000 nodes, every tenth Tanh changed, to `culprits`", measured, "5×", ratio <= 5)


def growth_of_a_fading_error():
    """With Sin, the values shrink to subnormal numbers, on which the two kernels differ again."""

    def layers(blocks):
        a, b = stack(3 * blocks, "Tanh"), stack(3 * blocks, "Sin")
        return lambda: onnxlab.compare(a, b).layers

    seconds = in_turns(2, *map(layers, (250, 500, 1000, 2000)))
    ratio = seconds[-1] / seconds[0]
    measured = f"{ratio:.1f}× the time ({', '.join(f'{each:.1f}' for each in seconds)} s)"
    return Row(
        "250 to 2,000 residual blocks, every tenth Tanh a Sin, to `layers`", measured, "10×", ratio <= 10
    )


def stack(size, tenth):
    """`c = Add(c, Neg(Tanh(c)))` over and over, with the operator `tenth` in place of every tenth Tanh."""
    nodes = []
    for step in range(size // 3):
        nodes.append(helper.make_node("Tanh" if step % 10 else tenth, [f"c{step}"], [f"t{step}"]))
        nodes.append(helper.make_node("Neg", [f"t{step}"], [f"n{step}"]))
        nodes.append(helper.make_node("Add", [f"c{step}", f"n{step}"], [f"c{step + 1}"]))
    ends = ([helper.make_tensor_value_info(f"c{step}", TensorProto.FLOAT, [8])] for step in (0, size // 3))
    graph = helper.make_graph(nodes, "stack", *ends)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def against_polygraphy(folder):
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    inputs = folder / "inputs.npz"
    np.savez(inputs, input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    paths = minilm().resolve(), minilm("quantized").resolve()

    def work():
        assert len(onnxlab.compare(*paths, inputs=inputs).culprits) == 39

    work()  # starts the worker
    ours, theirs = best_of(3, work), run_script(peer_python(), POLYGRAPHY, *paths, inputs)
    measured = f"{theirs / ours:.1f}× faster than Polygraphy ({ours:.2f} s against {theirs:.1f} s)"
    return Row("MiniLM pair, one 1×128 input, files to `culprits`", measured, "12×", theirs / ours >= 12)


def under_budget(folder):
    paths = folder / "a.onnx", folder / "b.onnx"
    for path, faulty_step in zip(paths, (None, DEPTH // 2), strict=True):
        onnx.save(deep_model(faulty_step), path)
    whole = run_script(sys.executable, LAYERS, *paths, 64 * BUDGET)
    with peak_memory() as peak:
        batched = run_script(sys.executable, LAYERS, *paths, BUDGET)
    limit = sum(path.stat().st_size for path in paths) + 2 * BUDGET
    same = "the same table" if batched == whole else "ANOTHER table"
    return Row(
        "activations of 8× a 256 MiB budget",
        f"{same}; peak {peak.bytes >> 20} MiB, caller and worker together",
        f"weights + 2× budget = {limit >> 20} MiB",
        batched == whole and peak.bytes <= limit,
    )


def deep_model(faulty_step):
    random, nodes, weights = np.random.default_rng(0), [], []
    for step in range(DEPTH):
        weight = random.uniform(0.5, 1.5, WIDTH) * (1.1 if step == faulty_step else 1)
        weights.append(numpy_helper.from_array(weight.astype(np.float32), f"w{step}"))
        nodes.append(helper.make_node("Mul", [f"x{step}", f"w{step}"], [f"m{step}"]))
        nodes.append(helper.make_node("Tanh", [f"m{step}"], [f"x{step + 1}"]))
    ends = (
        [helper.make_tensor_value_info(f"x{step}", TensorProto.FLOAT, [ROWS, WIDTH])] for step in (0, DEPTH)
    )
    graph = helper.make_graph(nodes, "deep", *ends, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

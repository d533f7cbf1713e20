"""Other engines: from a file to a minimal model against Polygraphy, and false alarms on real models."""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from harness import Row, in_turns, peer_python, run_script
from support import real_pairs
from support.engine_faults import FAULTS, hidden
from support.real_models import minilm

import onnxlab
from onnxlab.runners.engines.standalone import serve

OURS = """
import json, sys
import onnxlab
result = onnxlab.compare(sys.argv[1], sys.argv[1], runtime_b=sys.argv[2])
result.minimize(sys.argv[3])
print(json.dumps(result.culprits.op.tolist()))
"""

# Polygraphy has a runner for neither engine, so its check is the least script that compares the two.
CHECK = """
import importlib, sys
import numpy as np, onnxruntime
sys.path.insert(0, sys.argv[1])
session, random = onnxruntime.InferenceSession("polygraphy_debug.onnx"), np.random.default_rng(0)
feed = {each.name: random.standard_normal(each.shape, np.float32) for each in session.get_inputs()}
engine = importlib.import_module("on_" + sys.argv[2])
other = engine.load("polygraphy_debug.onnx", {"config": {}, "threads": None})
pairs = zip(session.run(None, feed), other(feed))
sys.exit(not all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-3) for a, b in pairs))
"""


def run():
    for fault in ("antialias", "gru"):
        with tempfile.TemporaryDirectory() as name:
            yield against_polygraphy(fault, Path(name))
    for name, path in (
        ("MiniLM", minilm()),
        ("ResNet-50", real_pairs.resnet()),
        ("decoder", real_pairs.decoder()),
    ):
        result = onnxlab.compare(path, path, runtime_b="openvino")
        measured = f"{result.verdict}, {len(result.culprits)} culprits in {len(result.layers)} layers"
        yield Row(f"{name} on OpenVINO", measured, "a match", bool(result) and result.culprits.empty)


def against_polygraphy(fault, folder):
    """Polygraphy is a command. onnxlab is timed as a script too, and as a cell of a running notebook."""
    engine, op, build = FAULTS[fault]
    onnx.save(hidden(build), model := folder / "model.onnx")
    (folder / "check.py").write_text(CHECK)
    polygraphy = Path(peer_python("polygraphy", "onnx_graphsurgeon")).with_name("polygraphy")

    def ours():
        assert run_script(sys.executable, OURS, model, engine, folder / "report") == [op]

    def in_a_notebook():
        onnxlab.compare(model, model, runtime_b=engine).minimize(folder / "report")

    def theirs():
        check = [sys.executable, "check.py", Path(serve.__file__).parent, engine]
        command = [
            polygraphy,
            "debug",
            "reduce",
            model,
            "-o",
            "reduced.onnx",
            "--mode=bisect",
            "--check",
            *check,
        ]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    cold, warm, peer = in_turns(3, ours, in_a_notebook, theirs)
    left = [len(onnx.load(folder / file).graph.node) for file in ("report/b.onnx", "reduced.onnx")]
    measured = (
        f"{peer / warm:.1f}× with a warm worker, {peer / cold:.1f}× as a script "
        f"({warm:.1f} s and {cold:.1f} s against {peer:.1f} s); nodes left: {left[0]} against {left[1]}"
    )
    return Row(
        f"{op} on {engine}, from the file to a minimal model", measured, "10× Polygraphy", peer / cold >= 10
    )

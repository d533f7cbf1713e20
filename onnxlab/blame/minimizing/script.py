"""Run a.onnx and b.onnx on inputs.npz, and compare the outputs.

The exit code is 1 while the fault shows, 0 once it is mended, and 2 if nothing could be compared.
"""

from __future__ import annotations

import importlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

SIDES: dict[str, dict[str, Any]] = {}
RTOL, ATOL = 0.0, 0.0

HERE = Path(__file__).resolve().parent
UNAVAILABLE = 2


def run(side: str, target: str) -> None:
    """Write one side's outputs to the file `target`."""
    engine, settings = SIDES[side]["engine"], SIDES[side]["settings"]
    model = str(HERE / f"{side}.onnx")
    with np.load(HERE / "inputs.npz") as stored:
        feed = {
            name: each.astype(object) if each.dtype.kind == "U" else each for name, each in stored.items()
        }
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if engine.endswith(".pickle"):
        outputs = pickle.loads((HERE / engine).read_bytes())(model)(feed)
    else:
        outputs = importlib.import_module(engine).load(model, settings)(feed)
    np.savez(target, *(each.astype(str) if each.dtype == object else each for each in arrays(outputs)))


def arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, (list, tuple)):
        return [array for each in value for array in arrays(each)]
    return [np.asarray(value)]


def outputs_of(side: str) -> list[np.ndarray] | None:
    """Each side has a process of its own, since an engine may abort."""
    with tempfile.TemporaryDirectory() as folder:
        target = str(Path(folder, "outputs.npz"))
        python = SIDES[side].get("python", sys.executable)
        code = subprocess.call([python, "-B", __file__, side, target])
        if code == UNAVAILABLE:
            sys.exit(UNAVAILABLE)
        if code:
            print(f"{side.upper()}, {SIDES[side]['name']}: fails with exit code {code}")
            return None
        with np.load(target) as stored:
            outputs = list(stored.values())
    print(f"{side.upper()}, {SIDES[side]['name']}:", *outputs, sep="\n")
    return outputs


def agree(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype.kind != b.dtype.kind:
        return False
    return np.allclose(b, a, RTOL, ATOL, equal_nan=True) if a.dtype.kind in "fc" else np.array_equal(a, b)


def main() -> int:
    a, b = outputs_of("a"), outputs_of("b")
    if a is None or b is None:
        return UNAVAILABLE if a is b else 1
    is_same = len(a) == len(b) and all(map(agree, a, b))
    print("The outputs agree." if is_same else "The outputs differ.")
    return 0 if is_same else 1


if __name__ == "__main__":
    try:
        sys.exit(run(*sys.argv[1:]) if sys.argv[1:] else main())  # type: ignore[func-returns-value]
    except (ImportError, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        sys.exit(UNAVAILABLE)

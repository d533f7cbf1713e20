"""The cost of `import onnxlab`."""

import sys

from harness import Row, run_script

IMPORT = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def run():
    ours, theirs = (
        min(run_script(sys.executable, IMPORT.format(name)) for _ in range(5)) for name in ("onnxlab", "onnx")
    )
    measured = f"{ours / theirs:.1%} of `import onnx` ({ours * 1000:.1f} ms against {theirs * 1000:.0f} ms)"
    yield Row("`import onnxlab`", measured, "under 10%", ours < theirs / 10)

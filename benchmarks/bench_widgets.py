"""What a notebook's user waits for: the import, and the kernel's work after a key, a click or a move."""

import statistics
import sys
import time

import onnxruntime
from harness import Row, run_script
from support.real_models import minilm, piper
from widgets.handling import boxes, control, picture, send, the_map

import onnxlab

TARGET = 0.1  # seconds
SEED_TARGET = 1.5  # times the bare runs
TYPED = "t = Tanh(a)\ns = Sigmoid(b)\ny = Mul(t, s)"
COMMON = ["y = Conv(...)", "y = Unsqueeze(...)", "s = Shape(x)\ny = Gather(s, ?)", "y = ?(...)"]


def timed(widget, values):
    """Seconds for each new value. The views are synchronous, so the work is done when the value is set."""
    for value in values:
        start = time.perf_counter()
        widget.value = value
        yield time.perf_counter() - start


def row(work, times):
    measured = (
        f"median {statistics.median(times) * 1e3:.0f} ms, slowest of {len(times)} {max(times) * 1e3:.0f} ms"
    )
    return Row(work, measured, f"{TARGET * 1e3:.0f} ms", max(times) <= TARGET)


def clicks(drawing, depth):
    """Seconds to open each block on this level and below it, and to come back."""
    here = len(drawing.crumbs)
    for key in [key for key, label in boxes(drawing).items() if " nodes" in label]:
        for message in ({"key": key, "side": "both"}, {"crumb": here}):
            start = time.perf_counter()
            send(drawing, **message)
            yield time.perf_counter() - start
            if "key" in message and depth > 1:
                yield from clicks(drawing, depth - 1)


def seed_moves(view):
    """Each move is followed by the bare runs: the same samples through two loaded, optimized sessions."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(minilm(form), options) for form in ("float", "quantized")]
    moves, runs = [], []
    for move in timed(control(view, "seed"), range(1, 22)):
        comparison = view.comparison
        feeds = [comparison.feed(sample) for sample in comparison.samples["sample"].unique()]
        start = time.perf_counter()
        for feed in feeds:
            for session in sessions:
                session.run(None, feed)
        moves.append(move)
        runs.append(time.perf_counter() - start)
    move, bare = statistics.median(moves), statistics.median(runs)
    measured = f"{move / bare:.2f}× ({move * 1e3:.0f} ms against {bare * 1e3:.0f} ms)"
    return Row(
        "MiniLM: a seed move, against the bare runs", measured, f"{SEED_TARGET}×", move <= SEED_TARGET * bare
    )


def run():
    lab = onnxlab.PatternLab(piper(), synchronous=True)
    keystrokes = [TYPED[:end] for end in range(1, len(TYPED) + 1)]
    times = list(timed(control(lab, "pattern"), keystrokes))
    assert lab.matches and "Tanh" in picture(lab).value
    yield row("Piper: each keystroke of a three-line pattern, to new matches and picture", times)
    yield row(
        "Piper: a pattern with hundreds or thousands of matches", list(timed(control(lab, "pattern"), COMMON))
    )
    lab.close()

    view = onnxlab.explore(piper(), piper("john"), run=False, synchronous=True)
    yield row("Piper: a click on the map, over its first three levels", list(clicks(the_map(view), 3)))
    view.close()

    view = onnxlab.explore(minilm("float"), minilm("quantized"), synchronous=True)
    yield seed_moves(view)
    times = list(timed(control(view, "atol"), [10 ** (notch / 4) for notch in range(-24, -3)]))
    assert view.comparison.verdict == "mismatch"
    yield row("MiniLM: a tolerance move, to a new verdict", times)
    view.close()
    yield from importing()


IMPORT = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def importing():
    ours, theirs = (
        min(run_script(sys.executable, IMPORT.format(name)) for _ in range(5)) for name in ("onnxlab", "onnx")
    )
    measured = f"{ours / theirs:.1%} of `import onnx` ({ours * 1000:.1f} ms against {theirs * 1000:.0f} ms)"
    yield Row("`import onnxlab`", measured, "under 10%", ours < theirs / 10)

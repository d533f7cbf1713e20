"""From a control's change to the new view, in the kernel and after the debounce."""

import statistics
import time

from harness import Row
from support.real_models import minilm, piper
from widgets.handling import control, picture

import onnxlab

TARGET = 0.1  # seconds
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

    view = onnxlab.explore(minilm("float"), minilm("quantized"), synchronous=True)
    times = list(timed(control(view, "atol"), [10 ** (notch / 4) for notch in range(-16, 5)]))
    assert view.comparison
    yield row("MiniLM: a tolerance move, to a new verdict", times)
    view.close()

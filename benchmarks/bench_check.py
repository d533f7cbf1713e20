"""A whole check of MiniLM, beside one default comparison of it with its slimmed form; and sound models."""

from harness import Row, in_turns
from support import real_pairs
from support.real_models import minilm

import onnxlab


def run():
    model, slim = minilm(), minilm("slim")

    def checking():
        assert onnxlab.check(model)

    def comparing():
        assert onnxlab.compare(model, slim)

    own, peer = in_turns(2, checking, comparing)
    measured = f"{own / peer:.1f}× one default comparison ({own:.1f} s)"
    yield Row("all properties of MiniLM", measured, "10×", own < 10 * peer)

    sound = real_pairs.distilbert(), real_pairs.resnet("export"), real_pairs.smollm2()
    alarms = [path.stem for path in sound if not onnxlab.check(path)]
    work = "false alarms on DistilBERT, ResNet-50 and SmolLM2"
    yield Row(work, ", ".join(alarms) or "none", "none", not alarms)

"""Rules from a diff: how much they cover, and what the time grows with."""

import tempfile
from pathlib import Path

import onnx
import onnxslim
from harness import Row, best_of
from support import real_pairs
from support.edits import blocks
from support.real_models import minilm, piper

import onnxlab
from onnxlab.examples import scrambled
from onnxlab.wording import count

_CHANGES = [
    "y = Sub(a, b)\n=>\nn = Neg(b)\ny = Add(a, n)",
    "y = Relu(x)\n=>\ny = Max(x, 0)",
]


def run():
    _seconds(blocks(1), _CHANGES)  # This starts the worker and builds the parser.
    few, many = (_seconds(blocks(size), _CHANGES) for size in (60, 600))
    yield Row("6,000 nodes with 1,200 regions of 2 kinds", f"{many:.2f} s", "at most 3 s", many <= 3)
    yield Row(
        "Ten times the regions and nodes", f"{many / few:.1f}× the time", "well under 10×", many < 5 * few
    )
    models = {"MiniLM": minilm().resolve(), "DistilBERT": real_pairs.distilbert()}
    models["ResNet-50"] = real_pairs.resnet("export")
    for name, path in models.items():
        yield _optimized(name, path)
        yield _coverage(f"{name} against onnxslim's", path, onnxslim.slim(onnx.load(path)), 0.9)
    yield _optimized("Piper", piper().resolve(), most_seconds=3)


def _optimized(name, path, most_seconds=None):
    with tempfile.TemporaryDirectory() as folder:
        basic, extended = (real_pairs.optimized(path, x, Path(folder)) for x in ("basic", "extended"))
        return _coverage(f"{name}, basic to extended", basic, scrambled(onnx.load(extended)), 1, most_seconds)


def _seconds(a, changes):
    """The best of three, each on a new diff whose regions are known."""
    b = onnxlab.rewrite(a, "\n---\n".join(changes)).graph.to_onnx()
    times = []
    for _ in range(3):
        result = onnxlab.diff(a, b)
        assert len(result.regions)
        times.append(best_of(1, result.to_rules))
        assert (result.rules.status == "holds").all()
    return min(times)


def _coverage(work, a, b, least, most_seconds=None):
    result = onnxlab.diff(a, b)
    total, seconds = len(result.regions), best_of(1, result.to_rules)
    holding = result.rules.query("status == 'holds'")["count"]
    measured = f"{holding.sum()} of {total} regions by {count(len(holding), 'rule')}, in {seconds:.1f} s"
    target = f"{least:.0%}" + (f", in at most {most_seconds} s" if most_seconds else "")
    return Row(
        work, measured, target, holding.sum() >= least * total and seconds <= (most_seconds or seconds)
    )

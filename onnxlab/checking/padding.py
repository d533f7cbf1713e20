"""`padding`: masked positions, and what they hold, change no other position."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxlab.checking import cache
from onnxlab.checking.examinee import Examinee, Values, row_of
from onnxlab.checking.finding import Finding, Skipped
from onnxlab.checking.refeeding import ALL, Call, Places, Way, examine
from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.metrics import measure
from onnxlab.runners import ModelRunner
from onnxlab.wording import quoted

# A mask that every layer ignores is known only by its name.
_MASK = re.compile(r"(attention|attn|padding|pad|input)_mask|^mask$")


@dataclass
class OtherPadding(Way):
    """Padding at the end is cut off, if the length is dynamic. Any other is filled with other values."""

    mask: str
    axes: Mapping[str, int]  # of the inputs that have the mask's length
    is_dynamic: bool
    state: Collection[str]
    real: int = 1  # what the mask holds for a token
    name = "other padding"

    def padded(self, feed: Values, masked: slice) -> Values:
        mask = np.full_like(feed[self.mask], self.real)
        mask[:, masked] = 1 - self.real
        return feed | {self.mask: mask}

    def calls(self, feed: Values, runner: ModelRunner) -> Iterator[Call]:
        is_real = feed[self.mask][0] == self.real
        length, real = len(is_real), np.flatnonzero(is_real)
        is_cut = self.is_dynamic and not is_real[-1]
        taken = real if is_cut else np.where(is_real, np.arange(length), np.arange(length) - 1)
        other = {name: feed[name].take(taken, axis) for name, axis in self.axes.items()}
        if is_cut:
            yield Call(feed | other, partial(_when_cut, real, length))
        else:
            yield Call(feed | other | {self.mask: feed[self.mask]}, partial(_when_refilled, real, length))

    def judges(self, name: str, plain: np.ndarray, other: np.ndarray) -> bool:
        return name not in self.state


def _when_cut(real: np.ndarray, length: int, size: int, cut: int) -> list[tuple[Places, Places]]:
    return [(ALL, ALL)] if size == cut else [(real, ALL)] if (size, cut) == (length, len(real)) else []


def _when_refilled(real: np.ndarray, length: int, size: int, other: int) -> list[tuple[Places, Places]]:
    return [] if size != other else [(real, real)] if size == length else [(ALL, ALL)]


def check(examinee: Examinee) -> Finding:
    masks = [
        port.name
        for port, shape in examinee.dimensions.shapes.items()
        if len(shape) == 2
        and (
            (spec := examinee.specs[port]).role == "mask"
            or (spec.kind != "float" and _MASK.search(port.name))
        )
    ]
    if not masks:
        raise Skipped("No input is a padding mask.")
    rows = [row_of(feed, examinee.row_axes, 0) for feed in examinee.samples]
    if (interface := examinee.pair.interfaces.a).links and interface.decoder:
        rows = [cache.as_prompt(examinee, feed) for feed in rows]
    holds = f"What is masked by {quoted(masks)} changes no other position."
    findings = [_of_mask(examinee, mask, rows, holds) for mask in masks]
    return min(findings, key=lambda each: ("fails", "skipped", "holds").index(each.status))


def _of_mask(examinee: Examinee, mask: str, rows: list[Values], holds: str) -> Finding:
    row = max(rows, key=lambda feed: feed[mask].shape[1])
    if (length := row[mask].shape[1]) < 3:
        raise Skipped(f"{mask!r} has too few positions to mask some.")
    is_dynamic = isinstance(examinee.shapes[mask][1], str)
    way = OtherPadding(mask, _axes(examinee, mask, row), is_dynamic, examinee.pair.interfaces.a.wiring)
    if len(way.axes) == 1 and not is_dynamic:
        raise Skipped(f"No input has the length of {mask!r}.")
    stretches = [slice(length * 2 // 3, None), slice(max(length // 3, 2), None)]
    if length > 3 and not _reads_lengths(examinee.model, mask):
        # A causal model never sees what comes last. The first and the last token stay, as pooling reads them.
        stretches.append(slice(1, 2))

    def tried(way: OtherPadding) -> Finding:
        samples = [way.padded(row, each) for each in stretches]
        # A token that sets a maximum shows nothing while it is real, so the real ones change places.
        rolled = {name: np.roll(row[name], -(length // 3), axis) for name, axis in way.axes.items()}
        samples.append(way.padded(row | rolled, stretches[1]))
        return examine(examinee, way, samples, holds, f"With other padding under {mask!r}")

    # torch's own masks are true for the padding.
    ways = [way] if "attention_mask" in mask else [way, replace(way, real=0)]
    first, *others = [each for each in ways if len(ways) == 1 or _reads_tokens(examinee, each, row)] or [way]
    if (finding := tried(first)).status == "holds":
        return finding
    return next((each for each in map(tried, others) if each.status == "holds"), finding)


def _reads_tokens(examinee: Examinee, way: OtherPadding, row: Values) -> bool:
    """Taken the wrong way round, a mask may blank all that is compared, and then any model would pass."""
    feed = way.padded(row, slice(0))
    firsts = {name: feed[name].take([0] * feed[name].shape[axis], axis) for name, axis in way.axes.items()}
    with examinee.session.running() as runner:
        try:
            before, after = runner.run(feed), runner.run(feed | firsts)
        except RunError:
            return False
    return not all(measure(before[name], after[name]).equal for name in before)


def _axes(examinee: Examinee, mask: str, feed: Values) -> dict[str, int]:
    """The inputs that share the name of the mask's length; or else, those that share its size."""
    size, length = examinee.shapes[mask][1], feed[mask].shape[1]
    fed = {name: np.shape(feed[name]) for name in examinee.shapes}
    axes = [(name, axis) for name, shape in fed.items() for axis, each in enumerate(shape) if each == length]
    named = [(name, axis) for name, axis in axes if examinee.shapes[name][axis : axis + 1] == (size,)]
    return {name: axis for name, axis in reversed(named if len(named) > 1 else axes) if axis}


def _reads_lengths(model: Model, mask: str) -> bool:
    """Whether the model may take only a count from the mask, and so knows no padding but at the end."""
    if any(node.label in {*traits.PADDING_OPERANDS, *traits.RECURRENT_OPERANDS} for node in model.nodes):
        return True
    counts = flow.results(use.node for use in uses.of_input(model, mask) if use.is_(("ReduceSum", 0)))
    return any(traits.orders(use.node) for use in uses.of(model, counts))

"""The model that is checked, with the samples that it is known to run on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxlab.checking.finding import Experiment
from onnxlab.comparing.comparison import criteria_of, with_defaults
from onnxlab.graph import Model
from onnxlab.graph.editing import tapping
from onnxlab.graph.ops import types
from onnxlab.inputs.feeds import Feeds
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.pool import borrow
from onnxlab.verdict.options import Tolerances
from onnxlab.verdict.pipeline import gather
from onnxlab.verdict.referee.plan import without_calls
from onnxlab.verdict.steps.warming import WarmFeeds

Values = dict[str, Any]  # by input or output name

_BATCH = re.compile(r"batch|^(b|bs|n)$", re.IGNORECASE)
_NO_BATCH = re.compile(r"seq|time|len|frame|token|node|edge|point|box|channel|^[tls]$", re.IGNORECASE)
_KEPT = ("seed", "state", "timeout", *(field.name for field in fields(Tolerances)))


@dataclass(frozen=True)
class Session:
    """A model on a runtime."""

    model: Model
    runtime: Runtime
    timeout: float | None

    @contextmanager
    def running(self) -> Iterator[ModelRunner]:
        with borrow(self.timeout) as worker:
            yield ModelRunner(worker, self.model, self.runtime, reusable=True)

    @cached_property
    def flat(self) -> Model:
        """The model with its functions inlined, so that their tensors can be tapped."""
        return without_calls(self.model)

    @contextmanager
    def tapped(
        self, names: Sequence[str], probe: tapping.Probe | None = None, optimization: str = "none"
    ) -> Iterator[ModelRunner]:
        """A runner whose outputs are these tensors, or figures about them, in this order."""
        runtime = replace(self.runtime, optimization=optimization)
        with borrow(self.timeout) as worker:
            yield ModelRunner(worker, tapping.tap(self.flat, names, probe=probe), runtime, lean=True)


class Examinee:
    """The samples are those of a comparison of the model with itself, which finds inputs that it accepts."""

    def __init__(self, model: Model, runtime: Runtime, options: Mapping[str, Any]) -> None:
        self.model, self.runtime, self.options = model, runtime, options
        given = with_defaults({**options, "runtime_a": runtime, "runtime_b": runtime, "search": False})
        evidence = gather(criteria_of(model, model, given), given["inputs"], keeps_all=True)
        self.pair, self._choice = evidence.pair, evidence.choice._replace(decoding=True)
        self.session = Session(model, runtime, given["timeout"])
        trials = [trial for _, trial in sorted(evidence.trials.items())]
        ran = [trial for trial in trials if not trial.sample.errors]
        self.samples: list[Values] = [trial.feed.a for trial in ran]
        self.refusals = [trial for trial in trials if trial.sample.errors]
        self.first = (ran or trials)[0].feed
        with borrow(given["timeout"]) as worker:
            feeds = WarmFeeds(self.pair, worker)  # Without state, these are plain feeds.
        self.dimensions, self.specs = feeds.dimensions, feeds.specs
        self.shapes = {port.name: shape for port, shape in self.dimensions.shapes.items()}

    def experiment(self, b: Any, samples: Sequence[Values], **options: Any) -> Experiment:
        """The model against `b` on these samples, within the user's tolerances."""
        kept = {name: self.options[name] for name in _KEPT if name in self.options}
        runtimes = {"runtime_a": self.runtime, "runtime_b": self.runtime}
        return Experiment(self.model, b, kept | runtimes | {"inputs": list(samples)} | options)

    def resized(self, sizes: Mapping[str, int], keeps_data: bool = True) -> Values:
        """The first sample at other sizes. With `keeps_data`, the user's values are repeated or cut."""
        following = self.dimensions.following()
        wished = {name: size for name, size in self.first.sizes.items() if name not in following} | {**sizes}
        settled = self.dimensions.sizes(self._choice, 0, {}, wished)
        with borrow(self.session.timeout) as worker:
            feeds = WarmFeeds(self.pair, worker)
            return feeds.make(0, self._choice, dict(self._given(feeds, settled, keeps_data)), settled).a

    def _given(self, feeds: Feeds, sizes: Mapping[str, int], may_repeat: bool) -> Iterator[tuple[str, Any]]:
        for port, value in self.first.values().items():
            if self.first.why[port] != "given":
                continue
            shape = feeds.shape(port, sizes) if port in feeds.inputs else None
            if not isinstance(value, np.ndarray) or shape in (None, value.shape):
                yield port.name, value
            elif may_repeat and shape and value.size and len(shape) == value.ndim:
                places = (np.arange(new) % old for new, old in zip(shape, value.shape, strict=True))
                yield port.name, value[np.ix_(*places)]

    @cached_property
    def batch(self) -> str | None:
        """The dimension that counts the rows: one that is named so, or else a first axis."""
        dimensions = self.dimensions
        in_tables = {size for shape in self.shapes.values() if len(shape) > 1 for size in shape}
        named = (
            name
            for name in dimensions.names
            if _BATCH.search(name) and not name.endswith("]") and (len(name) > 2 or name in in_tables)
        )
        leading = (
            name
            for name in dimensions.names
            if dimensions.roles[name].kind in ("batch", "rows")
            and (name.endswith("]") or not _NO_BATCH.search(name))
            and any(len(shape) > 1 and shape[0] == name for shape in self.shapes.values())
        )
        return next(named, None) or next(leading, None)

    @cached_property
    def row_axes(self) -> dict[str, int]:
        """For each input that has rows, their axis. Exporters may give one batch several names."""
        sizes, found = self.first.sizes, {}
        for name, shape in self.shapes.items() if self.batch else ():
            alike = [
                axis
                for axis, size in enumerate(shape)
                if isinstance(size, str)
                and sizes[size] == sizes[self.batch or ""]
                and (size.endswith("]") or self.dimensions.roles[size].kind == "batch")
            ]
            if self.batch in shape or alike:
                found[name] = shape.index(self.batch) if self.batch in shape else alike[0]
        return found

    def with_rows(self, rows: int) -> dict[str, int]:
        """The sizes for a batch of that many."""
        return {str(self.shapes[name][axis]): rows for name, axis in self.row_axes.items()}

    def element_types(self, names: Sequence[str]) -> dict[str, int]:
        """onnx's inference stops at a runtime's own operators, so the engine is asked for the rest."""
        found = {name: types.element_type(self.session.flat.type_of(name)) for name in names}
        if unknown := [name for name, type_ in found.items() if not type_]:
            with self.session.tapped(unknown) as runner:
                found |= {name: types.element_type(each) for name, each in runner.output_types().items()}
        return found


def row_of(feed: Values, axes: Mapping[str, int], row: int) -> Values:
    return feed | {name: feed[name].take([row], axis) for name, axis in axes.items()}

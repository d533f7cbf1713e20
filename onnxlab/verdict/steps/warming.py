"""Without `steps`, a model with state is still fed state that it made itself, since noise is never seen."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.inputs.decoder import Role, Text
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds
from onnxlab.runners import ModelRunner, Timeout
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.pair import Pair

_EARLIER = 1 << 30  # numbers the draws of earlier calls, apart from those of any sample
_FOLLOWING: tuple[Role, ...] = ("slots", "length", "switch", "kept_logits")  # from the cache's length alone


class WarmFeeds(Feeds):
    """A runs on earlier inputs: as many tokens as the cache should hold, or else one to three calls."""

    def __init__(self, pair: Pair, worker: Worker) -> None:
        options, models = pair.options, (pair.a.model, pair.b.model)
        super().__init__(models, pair.inputs, options.seed, options.dims, options.ranges, options.fill)
        self._is_unpadded = pair.interfaces.takes_no_padding
        if self._is_unpadded:
            self.dimensions.need_one_row()
        self._worker, self._side = worker, pair.a if pair.a.is_onnx else pair.b
        self._runner: ModelRunner | None = None
        self._interface = pair.interfaces.a if pair.interfaces.a.links else pair.interfaces.b
        self._links = {self.port(link.input, "state"): link for link in self._interface.links}
        self._is_shared = all(port.a and port.b for port in self._links)
        self.state = {port for port in self._links if port not in self.ranges and options.fill == "random"}

    def make(
        self,
        sample: int,
        choice: Choice,
        supplied: Mapping[str, Any],
        wished: Mapping[str, int] | None = None,
    ) -> Feed:
        if not self._is_shared:  # The side without state knows of nothing before this call.
            wished = {
                **(wished or {}),
                **dict.fromkeys(filter(self.dimensions.is_cache, self.dimensions.names), 0),
            }
        feed = super().make(sample, choice, supplied, wished)
        values, why = feed.values(), dict(feed.why)
        if self._is_unpadded:
            masks = (port for port in values if self.specs[port].role == "mask" and why[port] != "given")
            values |= {port: np.ones_like(values[port]) for port in masks}
        if not (drawn := [port for port in self._links if port in self.state and why[port] != "given"]):
            return self.assemble(values, why, feed.sizes)
        made = self._warmed(feed, sample, choice) if self._is_shared else None
        for port in drawn:
            values[port] = (
                self.specs[port].rounded(made[self._links[port].input])
                if made
                else np.zeros_like(values[port])
            )
            why[port] = "state: what A made of earlier inputs" if made else "state: empty, or at zero"
        for port, value in self._following(values, self.dimensions.cached(feed.sizes)):
            if why[port] != "given":
                values[port], why[port] = value, "follows from the cache's length"
        return self.assemble(values, why, feed.sizes)

    def _warmed(self, feed: Feed, sample: int, choice: Choice) -> dict[str, Any] | None:
        """None if there is no earlier call, or A refuses it."""
        steps = (
            self.dimensions.earlier(feed.sizes)
            if self.dimensions.has_cache
            else [feed.sizes] * (1 + sample % 3)
        )
        state = None
        try:
            for number, sizes in enumerate(steps):
                values = dict(self._inputs(feed, sizes, _EARLIER + 4096 * sample + number, choice))
                values |= self._following(values, self.dimensions.cached(sizes))
                earlier = {port.a: value for port, value in values.items() if port.a} | (state or {})
                self._runner = self._runner or ModelRunner(
                    self._worker, self._side.model, self._side.runtime, reusable=True
                )
                state = self._interface.carry.after(earlier, self._runner.run(earlier))
        except Timeout:
            raise
        except RunError:
            return None
        return state

    def _inputs(
        self, feed: Feed, sizes: Mapping[str, int], number: int, choice: Choice
    ) -> Iterator[tuple[Port, Any]]:
        """Those of an earlier call. What the user gave stays if it fits, as a sample rate does."""
        for place, port in enumerate(self.inputs):
            spec, shape = self.specs[port], self.shape(port, sizes)
            if port in self._links:
                yield port, np.zeros(shape, spec.dtypes[0])
            elif shape == self.shape(port, feed.sizes) and (feed.why[port] == "given" or not shape):
                yield port, feed.value(port)
            elif spec.first_role == "mask":
                yield port, np.ones(shape, spec.dtypes[0])
            else:
                draw = self._draw(port, place, number, choice, self.named_sizes(sizes))
                yield port, draw.value(spec.types[0])[0]

    def _following(self, values: Mapping[Port, Any], cached: int) -> Iterator[tuple[Port, Any]]:
        """A decoder's inputs that must agree with its cache, apart from the mask and the positions."""
        if decoder := self._interface.decoder:
            ids = values[self.port(decoder.tokens, "inputs")]
            if np.ndim(ids) == 2 and ids.size:
                text = Text(ids, np.ones((len(ids), cached + ids.shape[1]), bool))
                made, _ = decoder.feed(text, 0, ids.shape[1])
                names = (decoder.inputs[role].name for role in _FOLLOWING if role in decoder.inputs)
                yield from ((self.port(name, "inputs"), made[name]) for name in names)

"""Feeds for models with state, which is never drawn at random."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TypeProto

from onnxlab.inputs import user
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds
from onnxlab.verdict.pair import Pair


class StepFeeds(Feeds):
    """The feed that a sequence starts from. It holds state, a mask or positions only if they were given."""

    def __init__(self, pair: Pair) -> None:
        options, models = pair.options, (pair.a.model, pair.b.model)
        drawn = [port for port in pair.inputs if not pair.interfaces.is_driven(port)]
        super().__init__(models, drawn, options.seed, options.dims, options.ranges, options.fill, pair.inputs)
        decoders = [each.decoder for each in pair.interfaces if each.decoder]
        self._of_any_length = {name for each in decoders for name in each.names}

    def make(
        self,
        sample: int,
        choice: Choice,
        supplied: Mapping[str, Any],
        wished: Mapping[str, int] | None = None,
    ) -> Feed:
        """A prompt may have any length, even for a model that reads one token a call."""
        stand_ins, prompts = {}, {}
        for name in self._of_any_length.intersection(supplied):
            spec = self.specs[self.port(name, "inputs")]
            if spec.shape and isinstance(length := spec.shape[-1], int):
                prompts[spec.port] = value = user.conform(name, supplied[name], _of_any_length(spec.types[0]))
                stand_ins[name] = np.zeros((*value.shape[:-1], length), value.dtype)
        feed = super().make(sample, choice, {**supplied, **stand_ins}, wished)
        return self.assemble(feed.values() | prompts, feed.why, feed.sizes) if prompts else feed


def _of_any_length(declared: TypeProto) -> TypeProto:
    type_ = TypeProto()
    type_.CopyFrom(declared)
    type_.tensor_type.shape.dim[-1].Clear()
    return type_

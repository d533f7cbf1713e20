"""A model's state, which stays in the worker from one call to the next. These functions run there."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxlab.metrics.gap import Gap, measure_quickly
from onnxlab.runners.process import sessions, tensor_store
from onnxlab.runners.process.tensor_store import Held

_RESULTS = "the last call's outputs"


class Carry(NamedTuple):
    """What goes from one call to the next."""

    wiring: Mapping[str, str]  # the input that each output feeds
    # Once a merged decoder has an encoder's cache, it returns an empty tensor in its place.
    keeps_if_empty: bool = False

    def after(self, feed: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The state for the next call, in the types that the inputs had."""
        state = {}
        for output, name in self.wiring.items():
            new, old = outputs[output], feed[name]
            state[name] = old if self.keeps_if_empty and not new.size else new.astype(old.dtype, copy=False)
        return state


def at_last_token(value: Any, last: np.ndarray | None) -> Any:
    """Of an output with a vector for each token, those at each row's `last`, which counts from the end."""
    if last is None or not isinstance(value, np.ndarray) or value.ndim != 3 or len(value) != len(last):
        return value
    return value[np.arange(len(last)), np.maximum(last, -value.shape[1]), None] if value.shape[1] else value


def step(
    key: Hashable,
    feed: Mapping[str, Any],
    outputs: Sequence[str],
    group: str,
    carry: Carry,
    wanted: Sequence[str],
    last: np.ndarray | None,
) -> list[Any]:
    """Run with the state in `group`, unless `feed` brings its own, and leave the next state there."""
    feed = {**feed, **held(group, [name for name in carry.wiring.values() if name not in feed])}
    sessions.capture(key, feed, {}, _RESULTS, outputs)
    made = held(_RESULTS, outputs)
    tensor_store.drop(_RESULTS)
    tensor_store.put(group, carry.after(feed, made))
    return tensor_store.sendable([at_last_token(made[name], last) for name in wanted])


def held(group: str, names: Sequence[str]) -> dict[str, Any]:
    return {name: tensor_store.get(Held(group, name)) for name in names}


def hand_over(source: str, target: str, inputs: Mapping[str, tuple[str, np.dtype]]) -> None:
    """Give one model another's state. `inputs` has the taker's name and type for each of the giver's."""
    state = held(source, list(inputs))
    tensor_store.put(
        target, {name: state[own].astype(dtype, copy=False) for own, (name, dtype) in inputs.items()}
    )


def gaps(a: str, b: str, names: Mapping[str, str], eps: float) -> list[Gap]:
    """How far two models' states are apart. `names` has B's name for each of A's inputs."""
    in_a, in_b = held(a, list(names)), held(b, list(names.values()))
    return [measure_quickly(in_a[name_a], in_b[name_b], eps) for name_a, name_b in names.items()]

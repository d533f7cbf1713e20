"""The sessions that are open in the worker. These functions run there, and `ModelRunner` calls them."""

import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto

from onnxlab.runners.engines.engine import Engine, Session
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held
from onnxlab.runners.serializing import SerializedModel


class TensorInfo(NamedTuple):
    """What a captured tensor turned out to be."""

    dtype: np.dtype
    shape: tuple[int, ...]


class _Open(NamedTuple):
    session: Session
    size: int  # the bytes of a model that is worth keeping; otherwise 0


_open: dict[Hashable, _Open] = {}  # in the order of their last use


def find(key: Hashable) -> bool:
    """Whether a session with this key was kept. It then counts as the last one used."""
    if key in _open:
        _open[key] = _open.pop(key)
    return key in _open


def load(key: Hashable, engine: Engine, model: SerializedModel, lean: bool, size: int) -> None:
    _open[key] = _Open(engine.load(model, lean), size)


def close(key: Hashable) -> None:
    if key in _open:
        _open.pop(key).session.close()


def clear(keep_bytes: int) -> None:
    """Drop all tensors, and all sessions but the most recent ones that fit in `keep_bytes`."""
    tensor_store.clear()
    for key in reversed(list(_open)):
        if 0 < _open[key].size <= keep_bytes:
            keep_bytes -= _open[key].size
        else:
            close(key)


def output_types(key: Hashable) -> Mapping[str, TypeProto]:
    return _open[key].session.output_types()


def run_each(key: Hashable, feeds: Sequence[Mapping[str, Any]]) -> list[Sequence[Any]]:
    return timed_each(key, feeds)[0]


def timed_each(key: Hashable, feeds: Sequence[Mapping[str, Any]]) -> tuple[list[Sequence[Any]], list[float]]:
    """As `run_each`, with the seconds that each run took."""
    results: list[Sequence[Any]] = []
    times = []
    for feed in feeds:
        start = time.perf_counter()
        results.append(_open[key].session.run(feed))
        times.append(time.perf_counter() - start)
        # This is checked after each run, so that large results stop the rest before they fill the memory.
        tensor_store.sendable([result for outputs in results for result in outputs])
    return results, times


def capture(
    key: Hashable, feed: Mapping[str, Any], overrides: Mapping[str, Held], group: str, names: Sequence[str]
) -> dict[str, TensorInfo]:
    """Run with some inputs from the tensor store, and store the outputs in `group` under `names`.

    An input may come from that same group, which is how a model is fed its own last outputs.
    """
    feed = {**feed, **{name: tensor_store.get(held) for name, held in overrides.items()}}
    tensor_store.drop(group)
    contents = dict(zip(names, _open[key].session.run(feed), strict=True))
    tensor_store.put(group, contents)
    return {
        name: TensorInfo(value.dtype, value.shape)
        for name, value in contents.items()
        if isinstance(value, np.ndarray)
    }


def seconds(turns: Sequence[tuple[Hashable, Mapping[str, Any]]]) -> list[float]:
    """How long each of these sessions takes for one run, one after the other. No transfer is counted."""
    found = []
    for key, feed in turns:
        start = time.perf_counter()
        _open[key].session.run(feed)
        found.append(time.perf_counter() - start)
    return found

"""The sessions that are open in the worker. These functions run there, and `OrtRunner` calls them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, helper

from onnxlab.runners.ort import foreign_types, loading
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held
from onnxlab.runners.settings import Runtime


class TensorInfo(NamedTuple):
    """What a captured tensor turned out to be."""

    dtype: np.dtype
    shape: tuple[int, ...]


class Open:
    """One `InferenceSession`, behind an interface that also takes and gives the types that NumPy lacks."""

    def __init__(
        self, source: loading.SerializedModel, runtime: Runtime, options: Any, size: int = 0
    ) -> None:
        self.size = size  # of a model that is worth keeping; otherwise 0
        self.session = loading.load(source.model, options, runtime)
        takes = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        self.dtypes = [foreign_types.dtype(arg.type) for arg in self.session.get_outputs()]
        if any(
            map(foreign_types.is_foreign, [*(foreign_types.dtype(arg.type) for arg in takes), *self.dtypes])
        ):
            del self.session
            self.session = loading.load(foreign_types.with_casts(source.model, self.dtypes), options, runtime)
        self._names = [arg.name for arg in self.session.get_outputs()]

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        feed = {name: foreign_types.to_runtime(value) for name, value in feed.items()}
        # For an output that is also an input, older runtimes return a view that dangles after the call.
        made = zip(self._names, self.session.run(self._names, feed), strict=True)
        results = [feed.get(name, result) for name, result in made]
        return [
            result.astype(dtype) if foreign_types.is_foreign(dtype) else result
            for result, dtype in zip(results, self.dtypes, strict=True)
        ]


_sessions: dict[Hashable, Open] = {}  # in the order of their last use


def find_session(key: Hashable) -> bool:
    """Whether a session with this key was kept. It then counts as the last one used."""
    if key in _sessions:
        _sessions[key] = _sessions.pop(key)
    return key in _sessions


def open_session(
    key: Hashable, source: loading.SerializedModel, runtime: Runtime, lean: bool, size: int
) -> None:
    """Load a model of `size` bytes."""
    options = loading.options(source, runtime)
    if lean:
        # It runs once, so memory goes back at once and weights are not copied into a faster form.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        # In this order each Shape runs as soon as it can, which frees its input.
        options.execution_order = loading.onnxruntime().ExecutionOrder.PRIORITY_BASED
    _sessions[key] = Open(source, runtime, options, size)


def close_session(key: Hashable) -> None:
    _sessions.pop(key, None)


def clear(keep_bytes: int) -> None:
    """Drop all tensors, and all sessions but the most recent ones that fit in `keep_bytes`."""
    tensor_store.clear()
    for key in reversed(list(_sessions)):
        if 0 < _sessions[key].size <= keep_bytes:
            keep_bytes -= _sessions[key].size
        else:
            del _sessions[key]


def output_types(key: Hashable) -> list[TypeProto | None]:
    """Each output's type as the runtime infers it; None for what is no tensor."""
    opened = _sessions[key]
    return [
        None
        if dtype is None
        else helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), arg.shape)
        for dtype, arg in zip(opened.dtypes, opened.session.get_outputs(), strict=True)
    ]


def run_each(key: Hashable, feeds: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    results: list[list[Any]] = []
    for feed in feeds:
        results.append(_sessions[key].run(feed))
        # This is checked after each run, so that large results stop the rest before they fill the memory.
        tensor_store.sendable([result for outputs in results for result in outputs])
    return results


def run_for_nothing(key: Hashable, feed: Mapping[str, Any]) -> None:
    _sessions[key].run(feed)


def capture(
    key: Hashable, feed: Mapping[str, Any], overrides: Mapping[str, Held], shelf: str, names: Sequence[str]
) -> dict[str, TensorInfo]:
    """Run with some inputs from the shelves, and put the outputs on `shelf` under `names`."""
    tensor_store.drop(shelf)
    results = _sessions[key].run(
        {**feed, **{name: tensor_store.get(held) for name, held in overrides.items()}}
    )
    contents = dict(zip(names, results, strict=True))
    tensor_store.put(shelf, contents)
    return {
        name: TensorInfo(value.dtype, value.shape)
        for name, value in contents.items()
        if isinstance(value, np.ndarray)
    }

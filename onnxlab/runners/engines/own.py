"""A user's own engine: a function from a model's path to a function from a feed to its outputs."""

import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import cloudpickle
import numpy as np

from onnxlab.errors import OptionError
from onnxlab.metrics import elements
from onnxlab.runners.engines.engine import Description
from onnxlab.runners.engines.file_engine import FileEngine, Loaded
from onnxlab.runners.runner import Unavailable
from onnxlab.runners.settings import Runtime


@dataclass(frozen=True)
class OwnEngine(FileEngine):
    """The function travels as bytes, so that one which the worker cannot read costs only an error."""

    label: str
    function: bytes
    search_path: tuple[str, ...]

    @classmethod
    def of(cls, runtime: Runtime) -> "OwnEngine":
        assert callable(runtime.engine)
        label = getattr(runtime.engine, "__name__", type(runtime.engine).__name__)
        paths = tuple(map(os.path.abspath, sys.path))
        return cls(replace(runtime, engine="onnxruntime"), label, pickled(runtime.engine), paths)

    def describe(self) -> Description:
        return Description(f"the engine {self.label!r}", "a function of yours")

    def open(self, path: str) -> Loaded:
        sys.path += [each for each in self.search_path if each not in sys.path]
        run = _unpickled(self.function)(path)
        if not callable(run):
            raise Unavailable(
                f"it returned a {type(run).__name__}. Return a function from a feed to the outputs"
            )
        # Copies, since an engine may write into its inputs, or its next result into the same memory.
        return lambda feed: _copied(run(_copied(feed)))


def pickled(function: Callable[..., Any]) -> bytes:
    """The user's own code goes by value, since the worker outlives edits to it and knows no notebook."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    libraries = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
    with ExitStack() as stack:
        is_own = module and not (getattr(module, "__file__", None) or "").startswith(libraries)
        if module and is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(function)
        except Exception as error:  # Each object refuses in its own way.
            raise OptionError(
                f"The engine cannot be sent to the worker process: {error}. "
                "Create its sessions, devices and locks inside the function."
            ) from error


@lru_cache(maxsize=2)
def _unpickled(function: bytes) -> Callable[[str], Any]:
    return pickle.loads(function)


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copied(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(each) for each in value]
    return np.array(elements.as_array(value)) if hasattr(value, "shape") else value

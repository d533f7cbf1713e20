"""Record the tensors that pass between a torch module's submodules, and which of them each was made from."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxlab.errors import RunError
from onnxlab.metrics import elements


@dataclass(frozen=True)
class Event:
    """A tensor that a submodule's own code made: its result, or what it passed to one of its children."""

    path: str  # as in `named_modules`; empty for the whole module
    kind: str  # the submodule's class
    has_weights: bool
    shape: tuple[int, ...]
    dtype: np.dtype
    sources: frozenset[int]  # the numbers of the nearest earlier events that it depends on


@dataclass
class Trace:
    """The events of one run in order, the values of those that were asked for, and which are returned."""

    events: list[Event] = field(default_factory=list)
    values: dict[int, np.ndarray] = field(default_factory=dict)
    returned: dict[int, np.ndarray] = field(default_factory=dict)


def trace(module: Any, run: Callable[[], object], keep: Collection[int] = ()) -> Trace:
    """Call `run` with hooks on every submodule, which are gone again afterwards."""
    torch = sys.modules["torch"]
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise RunError(
            "A scripted module takes no hooks, so it has no layers. Compare the module that it came from."
        )
    recorder = _Recorder(torch, keep)

    class Following(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        """Sees every torch call, and so what each tensor was computed from."""

        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            # An assignment to a slice returns nothing, and changes its first argument.
            recorder.follow((args, kwargs), args[:1] if function is torch.Tensor.__setitem__ else result)
            return result

    with ExitStack() as stack:
        for path, each in module.named_modules():
            stack.enter_context(each.register_forward_pre_hook(recorder.entering(path), with_kwargs=True))
            stack.enter_context(each.register_forward_hook(recorder.leaving))
        stack.enter_context(Following())
        run()
    return recorder.trace


class _Recorder:
    """The hooks of one run.

    Tensors are known by identity, and forgotten when a call changes them in place.
    """

    def __init__(self, torch: Any, keep: Collection[int]) -> None:
        self._torch, self._keep = torch, keep
        self.trace = Trace()
        self._open: list[tuple[str, Any]] = []  # the submodules whose calls have not returned yet
        self._sources = torch.utils.weak.WeakIdKeyDictionary()
        self._recorded = torch.utils.weak.WeakIdKeyDictionary()  # each tensor's event, and its version then
        self._is_busy = False

    def entering(self, path: str) -> Callable[..., None]:
        def hook(module: Any, args: Any, kwargs: Any) -> None:
            if self._open:
                self._record((args, kwargs))
            else:
                self._sources.update(dict.fromkeys(self._tensors((args, kwargs)), frozenset()))
            self._open.append((path, module))

        return hook

    def leaving(self, _module: Any, _args: Any, result: Any) -> None:
        self._record(result, is_returned=len(self._open) == 1)
        self._open.pop()

    def follow(self, arguments: Any, result: Any) -> None:
        if self._is_busy:
            return
        known = [self._sources[each] for each in self._tensors(arguments) if each in self._sources]
        for tensor in self._tensors(result) if known else ():
            if self._event_of(tensor) is None:
                self._sources[tensor] = frozenset().union(*known)

    def _record(self, value: Any, is_returned: bool = False) -> None:
        self._is_busy = True
        try:
            for tensor in self._tensors(value):
                if tensor in self._sources and (is_returned or tensor.is_floating_point()):
                    number = self._add(tensor) if (known := self._event_of(tensor)) is None else known
                    if is_returned:
                        self.trace.returned[number] = _copy(tensor)
        finally:
            self._is_busy = False

    def _add(self, tensor: Any) -> int:
        path, module = self._open[-1]
        number, dtype = len(self.trace.events), _copy(tensor.new_empty(0)).dtype
        has_weights = any(each.ndim > 1 for each in module.parameters(recurse=False))
        event = Event(
            path, type(module).__name__, has_weights, tuple(tensor.shape), dtype, self._sources[tensor]
        )
        self.trace.events.append(event)
        if number in self._keep:  # It is copied now, because the next operator may overwrite it.
            self.trace.values[number] = _copy(tensor)
        self._sources[tensor], self._recorded[tensor] = frozenset([number]), (number, _version(tensor))
        return number

    def _event_of(self, tensor: Any) -> int | None:
        number, version = self._recorded.get(tensor, (None, None))
        return number if number is not None and version == _version(tensor) else None

    def _tensors(self, value: Any) -> Iterator[Any]:
        if isinstance(value, self._torch.Tensor):
            yield value
        elif isinstance(value, Mapping | tuple | list):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from self._tensors(item)


def _version(tensor: Any) -> int:
    """How often a tensor has been changed in place. torch has no public way to ask."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def _copy(tensor: Any) -> np.ndarray:
    return np.array(elements.as_array(tensor), order="C")

"""Run a user's torch module as an exporter sees it, and leave it as it was."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

_REGISTERS = ("_parameters", "_buffers")


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever holds a module has imported it.
    return torch is not None and isinstance(value, torch.nn.Module)


def is_training(module: Any) -> bool:
    return any(getattr(each, "training", False) for each in module.modules())  # A frozen one has no mode.


@contextmanager
def for_inference(module: Any) -> Iterator[None]:
    """Evaluation mode without gradients. Whatever the block does to the module is undone afterwards.

    Evaluation mode does not stop a module from writing to itself: observers move, and `max_norm` rescales.
    """
    torch = sys.modules["torch"]
    with ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        for tensor in chain(module.parameters(), module.buffers(), _loose_tensors(module)):
            if not torch.nn.parameter.is_lazy(tensor):
                undo.enter_context(_values_kept(tensor))
        for each in module.modules():
            undo.enter_context(_members_kept(each))
        if is_training(module):
            undo.callback(_set_mode, module, module.training)
            _set_mode(module, False)
        # Without gradients, attention layers take a fast path that no exporter takes. It zeroes the padding.
        if attention := getattr(torch.backends, "mha", None):  # An old torch has no such switch.
            undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
        yield


def _set_mode(module: Any, training: bool) -> None:
    """Through `train`, which a module may override to do more than set its flag."""
    try:
        module.train(training)
    except NotImplementedError:  # What torch.export made refuses, and may be only a part of the module.
        for each in module.modules():
            each.training = training


@contextmanager
def _members_kept(module: Any) -> Iterator[None]:
    """Attributes go back with the buffers, since one often describes the other, as a cache's length does."""
    attributes = dict(vars(module))
    # Among these are the dicts and sets in which torch registers the module's members.
    containers = [
        (each, _contents(each)) for each in attributes.values() if isinstance(each, dict | set | list)
    ]
    tensors = dict(chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
    training = getattr(module, "training", None)
    try:
        yield
    finally:
        vars(module).clear()
        vars(module).update(attributes)
        for container, contents in containers:
            _refill(container, contents)
        # A scripted module keeps its members outside Python.
        for name, value in (*tensors.items(), ("training", training)):
            if getattr(module, name, None) is not value:
                setattr(module, name, value)


def _loose_tensors(module: Any) -> list[Any]:
    """Those that are plain attributes, alone or in a container."""
    attributes = (
        value for each in module.modules() for name, value in vars(each).items() if name not in _REGISTERS
    )
    items = chain.from_iterable(
        _contents(each) if isinstance(each, dict | list | tuple) else [each] for each in attributes
    )
    return [each for each in items if isinstance(each, sys.modules["torch"].Tensor)]


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values take turns."""
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, contents: list[Any]) -> None:
    """One that did not change is not written, as it may be frozen."""
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    else:
        (container.extend if isinstance(container, list) else container.update)(contents)


@contextmanager
def _values_kept(tensor: Any) -> Iterator[None]:
    """The copy is in main memory, since a device may have no room for a second model."""
    data, requires_grad = tensor.data, tensor.requires_grad
    saved = data.to("cpu", copy=True)
    try:
        yield
    finally:
        if not _holds(data, saved):  # Memory that did not change is not written, as it may be read-only.
            data.copy_(saved)
        if data.layout != sys.modules["torch"].strided or not tensor.is_set_to(data):
            tensor.data = data  # It was resized, or given other memory.
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)


def _holds(tensor: Any, saved: Any) -> bool:
    try:
        return bool(tensor.cpu().equal(saved))
    except NotImplementedError:  # Sparse tensors cannot be compared.
        return False

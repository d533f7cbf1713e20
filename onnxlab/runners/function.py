"""A Python function or a torch module as a runner. It runs in the caller's own process."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.metrics import elements
from onnxlab.runners.modules import for_inference, is_module
from onnxlab.runners.runner import Signature
from onnxlab.wording import quoted

_Kind = inspect.Parameter


class FunctionRunner:
    """A `Runner` that takes and returns what the ONNX `model` does.

    `own_names` holds the function's name for each input or output that the model calls something else. An
    exception in the function is passed on as it is.
    """

    def __init__(self, function: Callable[..., Any], model: Model, own_names: Mapping[str, str]) -> None:
        self.function, self._own_names = function, own_names
        declared = model.main.declared
        self.signature = Signature({name: declared[name] for name in model.fed_inputs}, model.main.outputs)
        self._nested = {
            n for n in model.main.outputs if n in declared and declared[n].HasField("sequence_type")
        }
        self.surplus = 0  # how many more results the function returned than the model has outputs
        self._is_held = False

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The model's outputs by name, as far as the function returns them."""
        arguments = {self._own_names.get(name, name): feed[name] for name in self.signature.inputs}
        arguments |= {name: value for name, value in feed.items() if name not in self.signature.inputs}
        if not is_module(self.function):
            copies = {name: _mapped(value, np.copy) for name, value in arguments.items()}
            return self._outputs(_call(self.function, self.function, copies))
        module: Any = self.function
        with nullcontext() if self._is_held else for_inference(module):
            tensors = {name: _mapped(value, _to_tensor(module)) for name, value in arguments.items()}
            return self._outputs(_call(module, module.forward, tensors))

    def close(self) -> None:
        """A function holds nothing of ours."""

    @contextmanager
    def held(self) -> Iterator["FunctionRunner"]:
        """A runner for several calls that belong together. A module is put back as it was only after all."""
        runner = copy.copy(self)
        runner._is_held = True  # noqa: SLF001
        with for_inference(self.function) if is_module(self.function) else nullcontext():
            yield runner

    def takes(self, names: Collection[str]) -> bool:
        """Whether the function has room for these inputs. A module's `**kwargs` are for its own options."""
        named, required, rest = self._parameters()
        if any(self._own_names.get(name, name) in named for name in names):
            return True
        takes_any = rest - {_Kind.VAR_KEYWORD} if is_module(self.function) else rest
        return bool(takes_any) or len(required) >= len(self.signature.inputs)

    def without(self, inputs: Collection[str], outputs: Collection[str]) -> "FunctionRunner":
        """The same function without these, and without any other input that it has no parameter for."""
        named, required, rest = self._parameters()
        kept = {name: self._own_names.get(name, name) for name in self.signature.inputs if name not in inputs}
        strangers = [name for name, own in kept.items() if own not in named]
        surplus = [] if rest else strangers[len(set(required) - set(kept.values())) :]
        runner = copy.copy(self)
        runner.signature = Signature(
            {name: self.signature.inputs[name] for name in kept if name not in surplus},
            [name for name in self.signature.outputs if name not in outputs],
        )
        return runner

    def _parameters(self) -> tuple[list[str], list[str], set[Any]]:
        """Its named parameters, those without a default, and which of `*args` and `**kwargs` it has."""
        function: Any = self.function
        try:
            found = inspect.signature(
                function.forward if is_module(function) else function
            ).parameters.values()
        except (TypeError, ValueError):  # Compiled functions may not describe themselves.
            return [], [], {_Kind.VAR_POSITIONAL}
        rest = {each.kind for each in found} & {_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD}
        named = [each for each in found if each.kind not in rest]
        return (
            [each.name for each in named],
            [each.name for each in named if each.default is _Kind.empty],
            rest,
        )

    def _outputs(self, result: Any) -> dict[str, Any]:
        """Results pair with outputs by name where they have one, and the rest by position."""
        names = list(self.signature.outputs)
        if len(names) == 1 and self._nested:
            result = (result,)
        named = dict(result.items()) if isinstance(result, Mapping) else {None: result}
        keys = {name: self._own_names.get(name, name) for name in names}
        strings = {key for key in named if isinstance(key, str)}
        found = {name: named.pop(key) for name, key in keys.items() if key in strings}
        if self._nested and None in named:
            rest = list(result) if isinstance(result, tuple | list) else [result]
        else:
            rest = list(named.values() if self._nested else _leaves(named))
        unnamed = [name for name in names if name not in found]
        self.surplus = max(self.surplus, len(rest) - len(unnamed))
        found |= zip(unnamed, rest, strict=False)
        return {name: _copied(value, name in self._nested) for name, value in found.items()}


def _call(function: Callable[..., Any], described_by: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call by name. Inputs whose names the function does not know fill its other parameters in order."""
    try:
        signature = inspect.signature(described_by)
    except (TypeError, ValueError):  # Compiled functions may not describe themselves.
        return function(*arguments.values())
    parameters = signature.parameters.values()
    known = [
        each.name for each in parameters if each.kind in (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)
    ]
    strangers = [name for name in arguments if name not in known]
    takes_any_name = any(each.kind == _Kind.VAR_KEYWORD for each in parameters)
    free = [name for name in known if name not in arguments]
    if takes_any_name and len(strangers) < len(arguments):
        free = [name for name in free if signature.parameters[name].default is _Kind.empty]
    renamed = dict(zip(strangers, free, strict=False))
    by_name = {renamed.get(name, name): value for name, value in arguments.items()}
    for positional, keywords in (((), by_name), (tuple(arguments.values()), {})):
        try:
            signature.bind(*positional, **keywords)
        except TypeError:
            continue
        return function(*positional, **keywords)
    raise OptionError(
        f"The function takes {quoted(list(signature.parameters))}, but the model's inputs are "
        f"{quoted(list(arguments))}. Wrap it in a function that takes those."
    )


def _to_tensor(module: Any) -> Callable[[np.ndarray], Any]:
    torch = sys.modules["torch"]
    weights = list(chain(module.parameters(), module.buffers()))
    device = weights[0].device if weights else None
    floats = {each.dtype for each in weights if each.is_floating_point()}

    def convert(array: np.ndarray) -> Any:
        if elements.kind(array.dtype) == "string":
            return array.tolist()
        if elements.kind(array.dtype) != "float" or array.dtype.kind == "c":
            return torch.tensor(array, device=device)
        # The export may have another float type than the module, which would refuse it.
        dtype = next(iter(floats)) if len(floats) == 1 else getattr(torch, array.dtype.name)
        return torch.tensor(array.astype(np.float64), dtype=dtype, device=device)

    return convert


def _mapped(value: Any, convert: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(value, list):
        return [_mapped(item, convert) for item in value]
    return convert(value) if isinstance(value, np.ndarray) else value


def _leaves(value: Any) -> Iterator[Any]:
    """The tensors in nested results, in the order in which exporters make outputs of them."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if hasattr(value, "shape") or isinstance(value, Number | str) or _is_plain_list(value):
        yield value
    elif isinstance(value, Iterable):
        yield from chain.from_iterable(map(_leaves, value))


def _is_plain_list(value: Any) -> bool:
    """Whether it is an array written as nested lists of numbers or strings."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], Number | str) or _is_plain_list(value[0])


def _copied(value: Any, is_sequence: bool) -> Any:
    """A copy, since an engine may write its next result into the same memory."""
    if value is None or isinstance(value, dict):
        return value and dict(value)
    if is_sequence:
        return [_copied(item, False) for item in value]
    array = elements.as_array(value)
    return np.array(array, object if elements.kind(array.dtype) == "string" else None)

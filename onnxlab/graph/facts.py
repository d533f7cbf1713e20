"""Work a thing out once for each model. A `Model` never changes, and a view asks about the same one often."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from onnxlab.graph.model import Model

_Fact = TypeVar("_Fact")


def once_per_model(find: Callable[[Model], _Fact]) -> Callable[[Model], _Fact]:
    """Keep a function's result with the model, as `cached_property` does. Callers must not change it."""
    key = f"{find.__module__}.{find.__qualname__}"

    @wraps(find)
    def known(model: Model) -> _Fact:
        if key not in vars(model):
            vars(model)[key] = find(model)
        return vars(model)[key]

    return known

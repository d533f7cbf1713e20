"""Work a thing out once for each model. A `Model` never changes, and a view asks about the same one often."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from onnxlab.graph.model import Model

_Fact = TypeVar("_Fact")
_About = ParamSpec("_About")


def once_per_model(
    find: Callable[Concatenate[Model, _About], _Fact],
) -> Callable[Concatenate[Model, _About], _Fact]:
    """Keep a function's results with the model, as `cached_property` does. Callers must not change them."""
    name = f"{find.__module__}.{find.__qualname__}"

    @wraps(find)
    def known(model: Model, /, *about: _About.args, **options: _About.kwargs) -> _Fact:
        facts, key = vars(model).setdefault(name, {}), (*about, *options.items())
        if key not in facts:
            facts[key] = find(model, *about, **options)
        return facts[key]

    return known

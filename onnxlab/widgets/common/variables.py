"""The names under which the user holds models and inputs, for the code that reproduces a view."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython


class Variable(NamedTuple):
    """An argument together with the code for it, such as `lab.graph`, as a magic passes them on."""

    code: str
    value: Any


def unpack(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments' plain values; and the code for each one that has a name in the notebook."""
    values, names = {}, {}
    for role, argument in arguments.items():
        code, values[role] = argument if isinstance(argument, Variable) else (_name_of(argument), argument)
        if code:
            names[role] = code
    return values, names


def held_as(name: str) -> Variable | None:
    """The notebook's variable of that name, which may have a magic's `$` before it."""
    shell, name = get_ipython(), name.removeprefix("$")
    return Variable(name, shell.user_ns[name]) if shell and name in shell.user_ns else None


def _name_of(value: Any) -> str | None:
    """Text needs no variable, since it can be written out. Nor does a path."""
    shell = get_ipython()
    if shell is None or isinstance(value, str) or hasattr(value, "__fspath__"):
        return None
    held = list(shell.user_ns.items())
    return next((name for name, each in held if each is value and not name.startswith("_")), None)

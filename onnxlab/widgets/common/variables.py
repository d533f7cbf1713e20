"""The names under which the user holds models and inputs, for the code that reproduces a view."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

# In code that is being put together, these stand around the user's variables. `repr` never writes them.
_OPEN, _CLOSE = "\ue000", "\ue001"
_ASSIGNED = re.compile(r"^([\w, =]+) = ", re.MULTILINE)
_THEIRS = re.compile(rf"{_OPEN}(\w+)")
# A text, a comment or one of the user's variables; or else a name that is no attribute and no keyword.
_WORD = re.compile(rf"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|#.*|{_OPEN}.*?{_CLOSE}|(?<![\w.])(\w+)\b(?!=)""")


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
            names[role] = theirs(code)
    return values, names


def theirs(code: str) -> str:
    """Mark an expression as the user's, for `sparing`."""
    return code if code.startswith(_OPEN) else f"{_OPEN}{code}{_CLOSE}"


def sparing(code: str) -> str:
    """The code without its marks, and with other names for whatever would overwrite a variable it reads."""
    held = set(_THEIRS.findall(code))
    assigned = set(re.findall(r"\w+", " ".join(_ASSIGNED.findall(code))))
    renamed = {name: name for name in assigned}
    for name in assigned:
        while renamed[name] in held:
            renamed[name] += "_"
    code = _WORD.sub(lambda word: renamed.get(word[1], word[0]), code)
    return code.replace(_OPEN, "").replace(_CLOSE, "")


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

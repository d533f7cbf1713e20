"""How one side of a comparison runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxlab.errors import OptionError

LEVELS = ("none", "basic", "extended", "all")


@dataclass(frozen=True)
class Runtime:
    """ONNX Runtime's settings for one model.

    `optimization` is none, basic, extended or all. A provider is a name, or a name with its options.
    `config` holds session configuration entries.
    """

    optimization: str = "none"
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] = ("CPUExecutionProvider",)
    disabled_optimizers: Sequence[str] = ()
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    config: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.optimization not in LEVELS:
            raise OptionError(f"optimization={self.optimization!r} is no level. Use {', '.join(LEVELS)}.")
        # Absolute paths, because the worker does not follow the caller's working directory.
        libraries = tuple(str(Path(path).expanduser().absolute()) for path in _many(self.custom_op_libraries))
        object.__setattr__(self, "custom_op_libraries", libraries)
        object.__setattr__(self, "providers", _many(self.providers) or ("CPUExecutionProvider",))
        object.__setattr__(self, "disabled_optimizers", _many(self.disabled_optimizers))
        object.__setattr__(self, "config", {key: _text(value) for key, value in (self.config or {}).items()})

    def __repr__(self) -> str:
        default = vars(Runtime())
        changed = (f"{name}={value!r}" for name, value in vars(self).items() if value != default[name])
        return f"Runtime({', '.join(changed)})"


def _many(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | os.PathLike) else tuple(value or ())


def _text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)

"""How one side of a comparison runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from onnxlab.errors import OptionError

LEVELS = ("none", "basic", "extended", "all")
CUDA_PROVIDERS = frozenset({"CUDAExecutionProvider", "TensorrtExecutionProvider"})

_DEFAULT_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}


@dataclass(frozen=True)
class Runtime:
    """ONNX Runtime's settings for one model.

    Args:
        optimization: "none", "basic", "extended" or "all".
        providers: The execution providers, in order. Each is a name, or a pair of a name and its options.
        disabled_optimizers: The names of optimizers to switch off, as `bisect_optimizers` gives them.
        custom_op_libraries: The paths of shared libraries with custom operators.
        config: Session configuration entries.
        threads: How many threads an operator may use. By default, one for each core.

    Raises:
        OptionError: The level is unknown, a provider is malformed, or `threads` is no count.

    Example:
        >>> compare(model, model, runtime_b=Runtime(optimization="all"))
    """

    optimization: str = "none"
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] = ("CPUExecutionProvider",)
    disabled_optimizers: Sequence[str] = ()
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    config: Mapping[str, str] = field(default_factory=dict, hash=False)
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.optimization not in LEVELS:
            raise OptionError(f"optimization={self.optimization!r} is no level. Use {', '.join(LEVELS)}.")
        if self.threads is not None and not (isinstance(self.threads, Integral) and self.threads > 0):
            raise OptionError(f"threads is {self.threads!r}. Give a whole number from 1.")
        # Absolute paths, because the worker does not follow the caller's working directory.
        libraries = tuple(
            os.path.abspath(os.path.expanduser(path)) for path in _many(self.custom_op_libraries)
        )
        object.__setattr__(self, "custom_op_libraries", libraries)
        object.__setattr__(self, "providers", _providers(self.providers))
        object.__setattr__(self, "disabled_optimizers", _many(self.disabled_optimizers))
        object.__setattr__(self, "config", {key: _text(value) for key, value in (self.config or {}).items()})

    @property
    def provider_options(self) -> dict[str, dict[str, Any]]:
        """Each provider's options, by its name.

        CUDA multiplies float32 matrices in TF32 by default, which keeps only ten bits of each value and so
        fails every float32 tolerance. That is off here unless the user's options ask for it.
        """
        pairs = ((each, {}) if isinstance(each, str) else each for each in self.providers)
        return {name: {**_DEFAULT_OPTIONS.get(name, {}), **options} for name, options in pairs}

    @property
    def caveats(self) -> list[str]:
        """What a verdict must say about these settings."""
        if (cuda := self.provider_options.get("CUDAExecutionProvider")) is None:
            return []
        if _text(cuda["use_tf32"]) == "0":
            return ["CUDA ran with TF32 off, though it is on by default where you deploy"]
        return ["CUDA ran with TF32 on, which keeps ten bits of each float32 in matrix products"]

    def __repr__(self) -> str:
        default = vars(Runtime())
        changed = (f"{name}={value!r}" for name, value in vars(self).items() if value != default[name])
        return f"Runtime({', '.join(changed)})"


def _providers(given: Any) -> tuple[Any, ...]:
    providers = (given,) if _has_options(given) else _many(given)
    for provider in providers:
        if not (isinstance(provider, str) or _has_options(provider)):
            raise OptionError(f"providers holds {provider!r}. Give a name, or a pair (name, options dict).")
    return providers or ("CPUExecutionProvider",)


def _has_options(provider: Any) -> bool:
    match provider:
        case (str(), Mapping()):
            return True
    return False


def _many(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | os.PathLike) else tuple(value or ())


def _text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)

"""How one side of a comparison runs."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from onnxlab.errors import OptionError
from onnxlab.wording import quoted, suggest

LEVELS = ("none", "basic", "extended", "all")
# Each engine's name, and the package that holds it.
ENGINES = {"onnxruntime": "onnxruntime", "openvino": "openvino", "tract": "tract", "reference": "onnx"}
FIXED_SIZES = "fixed_sizes"  # in `config`, has another engine load the model anew for each feed's sizes
CUDA_PROVIDERS = frozenset({"CUDAExecutionProvider", "TensorrtExecutionProvider"})

_DEFAULT_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}


@dataclass(frozen=True)
class Runtime:
    """The engine that runs one model, and its settings. An engine's name is short for `Runtime(engine=name)`.

    Args:
        optimization: "none", "basic", "extended" or "all". Other engines always optimize as they see fit.
        providers: ONNX Runtime's providers, in order. Each is a name, or a pair of a name and its options.
        disabled_optimizers: The names of optimizers to switch off, as `bisect_optimizers` gives them.
        custom_op_libraries: The paths of shared libraries with custom operators.
        config: ONNX Runtime's session entries, OpenVINO's properties, or the `device` of OpenVINO and tract.
        threads: How many threads an operator may use. By default, one for each core.
        engine: "onnxruntime", "openvino", "tract", "reference" (onnx's evaluator), or a function from a
            model's path to a function from a feed to its outputs.
        python: The interpreter of another environment, which needs only NumPy and the engine.

    Raises:
        OptionError: The level or the engine is unknown, or a setting is malformed or not for this engine.

    Example:
        >>> compare(model, model, runtime_b=Runtime(optimization="all"))
        >>> compare(model, model, runtime_b=Runtime(engine="openvino", config={"device": "GPU"}))
    """

    optimization: str = "none"
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] = ("CPUExecutionProvider",)
    disabled_optimizers: Sequence[str] = ()
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    config: Mapping[str, str] = field(default_factory=dict, hash=False)
    threads: int | None = None
    engine: str | Callable[[str], Callable[[dict[str, Any]], Any]] = "onnxruntime"
    python: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.optimization not in LEVELS:
            hint = (
                f"engine={self.optimization!r}" if self.optimization in list(ENGINES) else ", ".join(LEVELS)
            )
            raise OptionError(f"optimization={self.optimization!r} is no level. Use {hint}.")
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
        object.__setattr__(self, "python", None if self.python is None else _interpreter(self.python))
        self._check_engine()
        if self.engine != "onnxruntime":
            object.__setattr__(self, "optimization", "none")

    def _check_engine(self) -> None:
        if self.engine in LEVELS:
            raise OptionError(
                f"{self.engine!r} is a level, and no engine. Give onnxlab.Runtime({self.engine!r})."
            )
        if not (callable(self.engine) or self.engine in list(ENGINES)):
            raise OptionError(
                f"engine is {repr(self.engine)[:100]}.{suggest(str(self.engine), ENGINES)} "
                f"Give one of {quoted(list(ENGINES))}, or a function that loads a model's path."
            )
        if self.engine == "onnxruntime":
            return
        unused = ["providers", "disabled_optimizers", "custom_op_libraries"]
        unused += ["config", "python"] if callable(self.engine) else []
        if given := [name for name in unused if getattr(self, name) != getattr(Runtime(), name)]:
            remedy = "Set that in your function" if callable(self.engine) else "Give its options in config"
            raise OptionError(f"{given[0]} is no setting of this engine. {remedy}.")

    @property
    def is_built_in(self) -> bool:
        """Whether it is this environment's ONNX Runtime, which alone shows its graph and node times."""
        return self.engine == "onnxruntime" and self.python is None

    @property
    def is_usual(self) -> bool:
        """Whether it is that, on the CPU. A verdict states any other engine."""
        return self.is_built_in and list(self.provider_options) == ["CPUExecutionProvider"]

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that an engine reads, as plain values."""
        config = {key: value for key, value in self.config.items() if key != FIXED_SIZES}
        common = {"config": config, "threads": self.threads and int(self.threads)}
        if self.engine != "onnxruntime":
            return common
        return common | {
            "optimization": self.optimization,
            "providers": self.provider_options,
            "disabled_optimizers": list(self.disabled_optimizers),
            "custom_op_libraries": list(self.custom_op_libraries),
        }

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


RuntimeLike = Runtime | str | Callable[[str], Callable[[dict[str, Any]], Any]]


def as_runtime(given: Any) -> Any:
    """An engine's name or function as a `Runtime`. Anything else is returned as it is."""
    return Runtime(engine=given) if isinstance(given, str) or callable(given) else given


def _interpreter(given: Any) -> str:
    """A link is not followed, since a virtual environment is known only by the path of its interpreter."""
    is_path = isinstance(given, str | os.PathLike)
    if not (found := is_path and shutil.which(os.path.expanduser(given))):
        raise OptionError(f"python is {given!r}, which is no program. Give one, such as 'old/bin/python'.")
    return os.path.abspath(found)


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

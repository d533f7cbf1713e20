"""Run a model on ONNX Runtime."""

from __future__ import annotations

import importlib
import os
import pkgutil
from functools import cache
from typing import Any

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
FATAL = 4  # a log severity


@cache
def onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.set_default_logger_severity(FATAL)
    return onnxruntime


@cache
def built_in_providers() -> list[str]:
    return onnxruntime().get_available_providers()


@cache
def plug_in_devices(provider: str) -> list[Any]:
    """Register a plug-in provider. Its package is named `onnxruntime_ep_*`, and says where its library is."""
    for module in pkgutil.iter_modules():
        if module.name.startswith("onnxruntime_ep_"):
            package = importlib.import_module(module.name)
            if provider in package.get_ep_names():
                onnxruntime().register_execution_provider_library(provider, package.get_library_path())
                return [device for device in onnxruntime().get_ep_devices() if device.ep_name == provider]
    raise LookupError(
        f"the provider {provider} is not available; install its build or its plug-in package, "
        f"or use {', '.join(built_in_providers())}"
    )


def session_options(settings: dict[str, Any]) -> Any:
    ort = onnxruntime()
    options = ort.SessionOptions()
    level = LEVELS[settings["optimization"]]
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    options.log_severity_level = FATAL
    options.intra_op_num_threads = settings["threads"] or 0
    for key, value in settings["config"].items():
        options.add_session_config_entry(key, value)
    for library in settings["custom_op_libraries"]:
        options.register_custom_ops_library(library)
    return options


def open_session(model: Any, options: Any, settings: dict[str, Any]) -> Any:
    """ONNX Runtime falls back to the CPU with a mere warning, and the CPU would be compared with itself."""
    providers = settings["providers"]
    plug_ins = {name: plug_in_devices(name) for name in providers if name not in built_in_providers()}
    if plug_ins and not options.has_providers():
        for name, chosen in providers.items():
            if plug_ins.get(name):
                options.add_provider_for_devices(plug_ins[name][:1], {k: str(v) for k, v in chosen.items()})
    session = onnxruntime().InferenceSession(
        model,
        options,
        providers=None if plug_ins else list(providers.items()),
        disabled_optimizers=set(settings["disabled_optimizers"]),
        enable_fallback=False,
    )
    for name in providers:
        if name not in (started := session.get_providers()):
            raise LookupError(
                f"the provider {name} could not start; install its build and its drivers, "
                f"or use {', '.join(started)}"
            )
    return session


def describe(settings: dict[str, Any]) -> tuple[str, str]:
    devices = " and ".join(name.replace("ExecutionProvider", "") for name in settings["providers"])
    how = f"{devices}, the model's own precision, optimization {settings['optimization']}"
    return f"ONNX Runtime {onnxruntime().__version__}", how


def load(path: str, settings: dict[str, Any]) -> Any:
    session = open_session(path, session_options(settings), settings)
    return lambda feed: session.run(None, feed)

"""Run a model on tract."""

from __future__ import annotations

from typing import Any


def describe(settings: dict[str, Any]) -> tuple[str, str]:
    import tract

    if unknown := sorted(set(settings["config"]) - {"device"}):
        raise ValueError(f"config holds {unknown[0]!r}, but tract takes only 'device'")
    device = settings["config"].get("device", "CPU")
    runtime(settings)
    return f"tract {tract.version()}", f"{device}, the model's own precision"


def runtime(settings: dict[str, Any]) -> Any:
    import tract

    device = settings["config"].get("device", "cpu").lower()
    return tract.runtime_for_name("default" if device == "cpu" else device)


def load(path: str, settings: dict[str, Any]) -> Any:
    import tract

    model = tract.onnx().load(path)
    names = [model.input_name(index) for index in range(model.input_count())]
    for index in range(model.output_count()):
        model.set_output_fact(index, None)  # It would insist on the names that exporters give to sizes.
    runnable = runtime(settings).prepare(model.into_model())
    # tract has a type of its own for integers that may be sizes.
    are_sizes = [str(fact).endswith("tdim") for fact in runnable.output_facts()]

    def run(feed: dict[str, Any]) -> list[Any]:
        results = runnable.run([feed[name] for name in names])
        return [
            (each.convert_to(tract.DatumType.I64) if are_sizes[index] else each).to_numpy()
            for index, each in enumerate(results)
        ]

    return run

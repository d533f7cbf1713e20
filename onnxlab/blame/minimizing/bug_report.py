"""The files that make a minimal specimen a bug report: a README, and a script that needs no onnxlab."""

import io
import pprint
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import printer

from onnxlab.blame.engines.specification import follows_spec
from onnxlab.blame.engines.specimen import Fault, Result, Specimen, atol, result_of
from onnxlab.blame.minimizing import script
from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.runners.engines import named, own
from onnxlab.runners.model_runner import described
from onnxlab.runners.pool import borrow
from onnxlab.wording import plain, shorten

_LONGEST_BLOCK = 4000  # characters
_SPEC = {
    "a": "onnx's reference evaluator agrees with A, and not with B.",
    "b": "onnx's reference evaluator agrees with B, and not with A.",
    "both": "onnx's reference evaluator agrees with each side's result.",
    "neither": "onnx's reference evaluator agrees with neither side.",
}


def files_of(
    specimen: Specimen, timeout: float | None, environment: str, is_made_up: bool
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Each file's content by its name, but for the models and their test data; and A's outputs."""
    runs = {"a": specimen.a, "b": specimen.b}
    engines = {side: described(run.runtime) for side, run in runs.items()}
    with borrow(timeout) as worker:
        results = {side: result_of(worker, run) for side, run in runs.items()}
    if (fault := specimen.fault(results["a"], results["b"])) is None:
        raise RunError("The fault does not show in every run, so it cannot be minimized.")
    files, sides = {}, {}
    for side, run in runs.items():
        if callable(run.runtime.engine):
            files[engine := f"engine_{side}.pickle"] = own.pickled(run.runtime.engine)
        else:
            source = named.standalone_file(run.runtime)
            files[source.name], engine = source.read_bytes(), source.stem
        sides[side] = {"name": engines[side].name, "engine": engine, "settings": run.runtime.settings}
        if run.runtime.python:
            sides[side]["python"] = str(run.runtime.python)
    feed = {
        name: each.astype(str) if each.dtype == object else each for name, each in specimen.a.feed.items()
    }
    np.savez(inputs := io.BytesIO(), **feed)
    rtol = specimen.rtol(fault.output)
    least = (
        atol(results["a"][fault.output], rtol) if isinstance(results["a"], dict) and fault.output else rtol
    )
    text = Path(script.__file__).read_text("utf-8")
    text = text.replace("= {}\n", f"= {pprint.pformat(sides, width=100, sort_dicts=False)}\n", 1)
    text = text.replace("= 0.0, 0.0\n", f"= {rtol!r}, {least!r}\n", 1)
    sections = [
        f"# {_title(specimen, fault, *(each.name for each in engines.values()))}",
        f"- A: {engines['a']}\n- B: {engines['b']}\n- Found with {environment}",
        *_readme(specimen, results, is_made_up),
    ]
    readme = "\n\n".join(sections) + "\n"
    files |= {
        "inputs.npz": inputs.getvalue(),
        "repro.py": re.sub(r"  # type: ignore\S*", "", text).encode(),
        "README.md": readme.encode(),
    }
    return files, {} if isinstance(results["a"], RunError) else results["a"]


def _title(specimen: Specimen, fault: Fault, engine_a: str, engine_b: str) -> str:
    ops_a, ops_b = (_operators(run.model) for run in (specimen.a, specimen.b))
    if engine_a == engine_b and specimen.a.runtime.optimization != specimen.b.runtime.optimization:
        engine_a, engine_b = (
            f"{engine_a} at optimization {run.runtime.optimization}" for run in (specimen.a, specimen.b)
        )
    if fault.kind.endswith("fails"):
        return f"{ops_a} fails on {engine_a}" if fault.kind == "a fails" else f"{ops_b} fails on {engine_b}"
    what = {"values": "other values", "shape": "another shape", "type": "another type"}[fault.kind]
    if specimen.is_one_model:
        return f"{ops_a} gives {what} on {engine_b} than on {engine_a}"
    return f"B's {ops_b} gives {what} than A's {ops_a}"


def _operators(model: Model) -> str:
    """An operator's name is the model's own text, so only what is safe in Markdown is kept."""
    ops = list(dict.fromkeys(re.sub(r"[^\w.]", "", node.op) for node in model.main.nodes))
    return " + ".join(ops[:6]) + " + …" * (len(ops) > 6)


def _readme(specimen: Specimen, results: dict[str, Result], is_made_up: bool) -> Iterator[str]:
    models = (
        {"Model": specimen.a} if specimen.is_one_model else {"Model A": specimen.a, "Model B": specimen.b}
    )
    for title, run in models.items():
        yield from (f"## {title}", _block(printer.to_text(run.model.to_proto())))
    if specimen.a.feed:
        yield from ("## Inputs", _block(_listed(specimen.a.feed)))
    for side, result in results.items():
        yield f"## Result of {side.upper()}"
        yield _block(str(result) if isinstance(result, RunError) else _listed(result))
    with suppress(RunError):  # The evaluator takes too long, or lacks this opset.
        if word := follows_spec(specimen):
            yield _SPEC[word]
    yield "## To reproduce"
    yield _block("python repro.py", "sh")
    needs = ["The script needs only NumPy and the engines, and exits with 1 while the fault shows."]
    if any(callable(run.runtime.engine) for run in (specimen.a, specimen.b)):
        needs.append(
            "An engine that is a function comes as a pickle, which needs cloudpickle and this Python."
        )
    if is_made_up:
        needs.append("The weights and the inputs are made up.")
    yield " ".join(needs)


def _listed(values: dict[str, Any]) -> str:
    with np.printoptions(threshold=200, linewidth=100):
        return "\n".join(
            f"{name}: {value.dtype}{list(value.shape)} = {value.reshape(-1)}"
            if isinstance(value, np.ndarray)
            else f"{name}: {value}"
            for name, value in values.items()
        )


def _block(text: str, language: str = "text") -> str:
    """The fence is longer than any in the text."""
    text = "\n".join(map(plain, shorten(text.strip(), _LONGEST_BLOCK).split("\n")))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

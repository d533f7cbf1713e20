"""The interface of the onnxdiffer package: change `from onnxdiff import differ` to import from here."""

import math

import pandas as pd

from onnxlab.comparing import compare
from onnxlab.diffing import diff
from onnxlab.graph import Graph, ModelLike
from onnxlab.runners import Runtime
from onnxlab.views.report import (
    Table,
    as_text,
)
from onnxlab.wording import plain

__all__ = ["differ"]


def differ(
    onnx_a: ModelLike,
    onnx_b: ModelLike,
    struct: int = 1,
    ort: int = 1,
    detial: int = 1,
    random_seed: int = 0,
    *,
    detail: int | None = None,
    input_mode: str = "random",
    max_diff: float = 1e-6,
) -> bool:
    """Print how two models differ, and return whether every output's cosine is at least `1 - max_diff`.

    Cosine is blind to scale, so prefer `onnxlab.compare`. With `ort=0` the answer is `diff(...).same_graph`.

    Args:
        onnx_a: The first model, as a path or in any other form.
        onnx_b: The second model.
        struct: Whether to print the structural diff.
        ort: Whether to run the models.
        detial: Whether to print each output's shape and largest error. This is the original's spelling.
        random_seed: For the inputs.
        detail: The same as `detial`, which it overrides.
        input_mode: How inputs are filled, as `fill` in `compare`.
        max_diff: How far below 1 a cosine may be. onnxdiffer 0.1.2 passes at 0.99, which is `max_diff=0.01`.

    Raises:
        ModelError: A model cannot be read.
        RunError: ONNX Runtime cannot run a model.

    Example:
        >>> assert differ("a.onnx", "b.onnx", max_diff=0.01)
    """
    a, b = Graph(onnx_a), Graph(onnx_b)
    if struct:
        print(diff(a, b))
    if not ort:
        return diff(a, b).same_graph
    least = max(1 - max_diff, -1)
    comparison = compare(
        a, b, seed=random_seed, fill=input_mode, max_rel_l2=math.inf, min_cosine=least, runtime_b=Runtime()
    )
    samples = comparison.samples
    # Here cosine decides for integers too, which `compare` wants exact.
    passes = (samples.status == "match") | ((samples.status == "mismatch") & (samples.cosine >= least))
    outputs = comparison.outputs
    if (outputs.shape_a != outputs.shape_b).any() or outputs.shape_a.isna().any():
        print(f"\nThe outputs do not correspond. {plain(comparison.reason)}")
        print(as_text([Table(outputs[["name_a", "shape_a", "name_b", "shape_b"]], len(outputs))]))
    else:
        worst = samples.assign(passes=passes).sort_values(["passes", "cosine"]).drop_duplicates("name_a")
        table = pd.DataFrame({"output": worst.name_a, "cosine": worst.cosine, "passes": worst.passes})
        if detial if detail is None else detail:
            table = table.assign(shape=worst.shape_a, max_abs=worst.max_abs)
        print(f"\n{as_text([Table(table, len(table))])}")
    return bool(len(passes) and passes.all())

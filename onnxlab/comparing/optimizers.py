"""Find the ONNX Runtime optimizers that change a model's result."""

from dataclasses import replace
from typing import Any

import pandas as pd

from onnxlab import progress
from onnxlab.blame.optimizers.bisection import guilty_optimizers
from onnxlab.comparing.comparison import Comparison, compare
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import ModelLike, as_model
from onnxlab.inputs.sources.data import repeatable
from onnxlab.runners import Runtime
from onnxlab.runners.settings import LEVELS, as_runtime
from onnxlab.verdict.options import DEFAULT_TIMEOUT
from onnxlab.views.tables import frame

COLUMNS = {
    **dict.fromkeys(("level", "optimizer"), "string"),
    **dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64"),
    "detail": "string",
}

# A comparison with these optimizers off; or the error, if the model does not even load that way.
_Attempt = Comparison | RunError


def bisect_optimizers(model: ModelLike, **options: Any) -> pd.DataFrame:
    """The lowest level that changes a model's result, and the fewest optimizers whose removal restores it.

    There is a row per optimizer, with the error that it causes while the others are off. The table is empty
    when all levels agree.

    Args:
        model: The model to run at each level.
        **options: Those of `compare`. `runtime_b` gives providers and settings to both sides.

    Raises:
        RunError: The model does not agree with itself even without optimizers.

    Example:
        >>> bisect_optimizers("model.onnx", dims={"batch": 1})[["level", "optimizer", "max_abs"]]
    """
    loaded = as_model(model)
    base = replace(as_runtime(options.pop("runtime_b", None)) or Runtime(), optimization="none")
    if not base.is_built_in:
        raise OptionError("Only this environment's ONNX Runtime names its optimizers. Use culprits.")
    options.setdefault("runtime_a", base)
    options = repeatable(options)

    def attempt(runtime: Runtime) -> _Attempt:
        try:
            return compare(loaded, loaded, runtime_b=runtime, **options)
        except RunError as error:
            return error

    def agrees(runtime: Runtime) -> bool:
        return isinstance(outcome := attempt(runtime), Comparison) and bool(outcome)

    with progress.shown():
        if not (plain := compare(loaded, loaded, runtime_b=base, **options)):
            raise RunError(f"The model does not agree with itself even without optimizers: {plain.reason}")
        for level in LEVELS[1:]:
            if not agrees(runtime := replace(base, optimization=level)):
                guilty = guilty_optimizers(loaded, runtime, agrees, options.get("timeout", DEFAULT_TIMEOUT))
                rows = [_row(level, name, attempt(alone)) for name, alone in guilty.items()]
                return frame(rows or [_row(level, None, attempt(runtime))], COLUMNS)
    return frame([], COLUMNS)


def _row(level: str, optimizer: str | None, outcome: _Attempt) -> dict[str, Any]:
    detail = outcome.reason if isinstance(outcome, Comparison) else str(outcome)
    row = {"level": level, "optimizer": optimizer, "detail": detail}
    if optimizer is None:
        row["detail"] = f"No optimizer that can be switched off explains it. {detail}"
    if isinstance(outcome, Comparison):
        outputs = outcome.outputs
        row |= {
            "max_abs": outputs.max_abs.max(),
            "rel_l2": outputs.rel_l2.max(),
            "cosine": outputs.cosine.min(),
        }
    return row

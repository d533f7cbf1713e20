"""Find the ONNX Runtime optimizers that change a model's result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from onnxlab import progress
from onnxlab.comparing.comparison import Comparison, compare
from onnxlab.errors import RunError
from onnxlab.graph import ModelLike, as_model
from onnxlab.inputs.data import repeatable
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.pool import borrow
from onnxlab.runners.settings import LEVELS
from onnxlab.verdict.options import DEFAULT_TIMEOUT
from onnxlab.views.tables import frame

COLUMNS = {
    **dict.fromkeys(("level", "optimizer"), "string"),
    **dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64"),
    "detail": "string",
}

# The log shows these rules only as their group, but `disabled_optimizers` also takes each by its own name.
_RULES = """
    CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion
    DivMulFusion
    EliminateDropout EliminateIdentity EliminateSlice ExpandElimination FuseReluClip GemmSumFusion
    GemmTransposeFusion LabelEncoderFusion MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion
    Pad_Fusion PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination
"""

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
    base = replace(options.pop("runtime_b", None) or Runtime(), optimization="none")
    options.setdefault("runtime_a", base)
    options = repeatable(options)

    def settings(level: str, off: Sequence[str]) -> Runtime:
        return replace(base, optimization=level, disabled_optimizers=(*base.disabled_optimizers, *off))

    def attempt(level: str, off: Sequence[str] = ()) -> _Attempt:
        try:
            return compare(loaded, loaded, runtime_b=settings(level, off), **options)
        except RunError as error:
            return error

    def active(level: str, off: Sequence[str]) -> list[str]:
        with borrow(options.get("timeout", DEFAULT_TIMEOUT)) as worker:
            return ModelRunner(worker, loaded, settings(level, off)).active_optimizers()

    with progress.shown():
        if not (plain := compare(loaded, loaded, runtime_b=base, **options)):
            raise RunError(f"The model does not agree with itself even without optimizers: {plain.reason}")
        for level in LEVELS[1:]:
            if not _agrees(outcome := attempt(level)):
                guilty = _fewest(lambda off: _agrees(attempt(level, off)), lambda off: active(level, off))  # noqa: B023
                rows = [
                    _row(level, name, attempt(level, [n for n in guilty if n != name])) for name in guilty
                ]
                return frame(rows or [_row(level, None, outcome)], COLUMNS)
    return frame([], COLUMNS)


def _agrees(outcome: _Attempt) -> bool:
    return isinstance(outcome, Comparison) and bool(outcome)


def _fewest(
    restores: Callable[[Sequence[str]], bool], active: Callable[[Sequence[str]], list[str]]
) -> list[str]:
    """A set from which no optimizer can be spared; empty if switching optimizers off does not help."""
    off: list[str] = []
    while True:  # with some off, others may step in
        if not (more := [name for name in active(off) if name not in off]):
            return []
        if alone := next((name for name in more if restores([name])), None):
            return _by_rule(restores, [alone])
        off += more
        if restores(off):
            return _by_rule(restores, _without_needless(restores, off))


def _by_rule(restores: Callable[[Sequence[str]], bool], off: list[str]) -> list[str]:
    """The same set with each group of rules replaced by the guilty ones in it, where those are known."""
    others = [name for name in off if not name.endswith("RuleBasedTransformer")]
    if others == off or not restores(with_rules := [*others, *_RULES.split()]):
        return off
    return _without_needless(restores, with_rules)


def _without_needless(restores: Callable[[Sequence[str]], bool], off: list[str]) -> list[str]:
    for name in list(off):
        if restores(rest := [other for other in off if other != name]):
            off = rest
    return off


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

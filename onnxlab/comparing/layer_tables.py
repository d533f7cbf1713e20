"""The tables that blame fills."""

import math
from collections.abc import Iterable

import pandas as pd

from onnxlab.blame.layer import Layer
from onnxlab.metrics import Gap
from onnxlab.views.tables import frame

_NAMES = {"name_a": "string", "name_b": "string"}
_ERRORS = dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64")

LAYERS = {
    **_NAMES,
    "op": "string",
    "region": "Int64",
    **_ERRORS,
    "own_rel_l2": "float64",
    "status": "string",
    "own_steps": "float64",
    "detail": "string",
}


IMPACT = {**_NAMES, "op": "string", "own_rel_l2": "float64", "output": "string", **_ERRORS}


_UNKNOWN = Gap(None, None)


def layers(rows: Iterable[Layer]) -> pd.DataFrame:
    return frame((_layer(layer) | (layer.gap or _UNKNOWN)._asdict() for layer in rows), LAYERS)


def impact(rows: Iterable[tuple[Layer, str | None, Gap | None]]) -> pd.DataFrame:
    """Worst first. A layer that breaks the rest of the model, or an output's shape, has infinite impact."""
    broken = _UNKNOWN._replace(max_abs=math.inf, rel_l2=math.inf)
    records = (
        _layer(layer) | (gap if gap and not gap.problem else broken)._asdict() | {"output": output}
        for layer, output, gap in rows
    )
    return frame(records, IMPACT).sort_values("rel_l2", ascending=False, kind="stable", ignore_index=True)


def _layer(layer: Layer) -> dict[str, object]:
    return vars(layer) | {"own_rel_l2": (layer.own or _UNKNOWN).rel_l2, "own_steps": layer.steps}

"""The tables that blame fills."""

import math
from collections.abc import Iterable, Sequence

import pandas as pd

from onnxlab.blame.impact import Impact
from onnxlab.blame.layer import Layer
from onnxlab.metrics import Gap
from onnxlab.verdict.judging.goals import Goal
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
    **dict.fromkeys(("block", "node_a", "node_b", "op_b", "scope", "paired_by"), "string"),
    "span": "int64",
    "optimizer": "string",
    "step": "Int64",
    "follows_spec": "string",
}
IMPACT = {
    **_NAMES,
    "op": "string",
    "own_rel_l2": "float64",
    "output": "string",
    **_ERRORS,
    **dict.fromkeys(("detail", "block", "node_a", "scope"), "string"),
}

_UNKNOWN = Gap(None, None)


def layers(rows: Iterable[Layer], step: int | None) -> pd.DataFrame:
    return frame(
        (_layer(each) | _errors(each.measurement.accumulated) | {"step": step} for each in rows), LAYERS
    )


def impact(rows: Iterable[Impact], output: str, goals: Sequence[Goal] = ()) -> pd.DataFrame:
    """Worst first. A layer that breaks the rest of the model, or the output's shape, has infinite impact."""
    broken = _UNKNOWN._replace(max_abs=math.inf, rel_l2=math.inf)
    records = (
        _layer(row.layer)
        | _errors(row.gap if row.gap and not row.gap.problem else broken)
        | {"output": output, "detail": row.detail}
        | dict(row.figures)
        for row in rows
    )
    table = frame(records, IMPACT | {goal.metric: "float64" for goal in goals})
    table = table.sort_values("rel_l2", ascending=False, kind="stable")
    for goal in reversed(goals):  # A layer after which a metric cannot even be measured is the worst.
        table = table.sort_values(goal.metric, ascending=goal.wants_high, kind="stable", na_position="first")
    return table.reset_index(drop=True)


def _errors(gap: Gap | None) -> dict[str, object]:
    return {column: getattr(gap or _UNKNOWN, column) for column in _ERRORS}


def _layer(layer: Layer) -> dict[str, object]:
    measurement = layer.measurement
    return {
        "name_a": layer.a.place.name,
        "name_b": layer.b.place.name,
        "op": layer.a.op or layer.b.op,
        "region": layer.region,
        "own_rel_l2": (measurement.own or _UNKNOWN).rel_l2,
        "status": layer.status.word,
        "own_steps": measurement.breakdown.steps if measurement.breakdown else math.nan,
        "detail": layer.status.detail,
        "block": layer.block,
        "node_a": layer.a.node,
        "node_b": layer.b.node,
        "op_b": layer.b.op,
        "scope": layer.a.place.scope or layer.b.place.scope,
        "paired_by": layer.piece.pair.found_by,
        "span": len((layer.fusion.layer if layer.fusion else layer).piece.a.own_nodes),
        "optimizer": layer.status.optimizer,
        "follows_spec": layer.follows_spec,
    }

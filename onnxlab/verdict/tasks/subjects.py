"""Which outputs a metric is about, and where their classes lie.

A requirement replaces an output's own test, so a wrong guess here would pass a broken model. Whatever is not
clearly a subject keeps that test.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.graph.analysis import class_axis, traits, uses
from onnxlab.graph.ops import types
from onnxlab.graph.ops.operators import family
from onnxlab.graph.ports import Port
from onnxlab.metrics import detection, elements
from onnxlab.verdict.options import look_up
from onnxlab.verdict.pair import Pair

# Logits and box coordinates come out of the same kind of layer, so often only their names tell them apart.
_ANSWERS = re.compile(r"logit|prob|score|class|label|prediction|speech|token_ids?$")
_OTHERS = re.compile(r"box|hidden|embed|state|present|past|cache|feature|pool|attention|attn|length")
_CHOOSING = class_axis.NORMALIZING | {"ArgMax", "LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"}


class Subjects(NamedTuple):
    """The outputs to measure. If none is clearly the metric's subject, they are all that might be."""

    ports: Sequence[Port]
    are_clear: bool


def of_classes(pair: Pair, outputs: Mapping[Port, np.ndarray], detector: detection.Layout | None) -> Subjects:
    """`outputs` are A's, with their rows along the first axis."""
    possible = [port for port, value in outputs.items() if not _is_float(value) or value.size > len(value)]
    if detector:
        scores = detector.names[2:] if detector.form == "listed" else detector.names[1:]
        if ports := [port for port in possible if port.name in scores]:
            return Subjects(ports, True)
    axes = pair.options.class_axis
    told = [port for port in possible if isinstance(axes, Mapping) and look_up(axes, port) is not None]
    return _clearest(pair, outputs, possible, _CHOOSING, told)


def of_a_score(pair: Pair, outputs: Mapping[Port, np.ndarray]) -> Subjects:
    floats = [port for port, value in outputs.items() if _is_float(value)]
    single = [port for port in floats if outputs[port].ndim == 1 or outputs[port].shape[-1] == 1]
    return _clearest(pair, outputs, single or floats, {"Sigmoid"}, [])


def of_values(ports: Sequence[Port]) -> Subjects:
    """Boxes that are a hundred times too large have a cosine of 1, so beside other outputs they stay out."""
    return Subjects([port for port in ports if "box" not in port.name.lower()] or ports, True)


def axis_of(pair: Pair, port: Port, value: np.ndarray, detector: detection.Layout | None) -> int | None:
    """Where an output's classes lie. None if that is ambiguous."""
    if not _is_float(value) or value.ndim == 1:
        return -1
    if (given := look_up(pair.options.class_axis, port)) is not None:
        if not -value.ndim <= given < value.ndim:
            shape = types.shape_text(value.shape)
            raise OptionError(f"class_axis is {given}, but {port.name!r} is {shape}. Give one of its axes.")
        return int(given)
    if value.ndim == 2 or (detector and port.name in detector.names[1:]):
        return -1
    for side, name in zip(pair.sides, (port.a, port.b), strict=True):
        model = side.model
        is_made = (
            side.is_onnx and name in model.main.outputs and _is_as_made(pair, model.shape_of(name), value)
        )
        if is_made and (axis := class_axis.class_axis(model, name or "", value.shape)) is not None:
            return axis
    return next((axis for axis in range(1, value.ndim) if value.shape[axis] == value[0].size), None)


def _is_as_made(pair: Pair, declared: types.Shape | None, value: np.ndarray) -> bool:
    """`postprocess` may have put something else under an output's name."""
    if pair.options.postprocess is None:
        return True
    return declared is not None and not types.shapes_clash(declared, value.shape)


def _clearest(
    pair: Pair,
    outputs: Mapping[Port, np.ndarray],
    possible: Sequence[Port],
    makers: frozenset[str] | set[str],
    told: Sequence[Port],
) -> Subjects:
    if len(outputs) == 1:
        return Subjects(possible, True)
    likely = [port for port in possible if not _OTHERS.search(port.name.lower())]
    shown = [port for port in likely if _ANSWERS.search(port.name.lower()) or _ends_in(pair, port, makers)]
    floats = [port for port in likely if _is_float(outputs[port])]
    alone = next((ports for ports in (likely, floats) if len(ports) == 1), [])
    clear = list(dict.fromkeys([*told, *shown])) or alone
    return Subjects(clear or likely or possible, bool(clear))


def _ends_in(pair: Pair, port: Port, makers: frozenset[str] | set[str]) -> bool:
    """Whether such an operator makes the output, or reads it. Attention's softmax goes on into a product."""
    model = pair.a.model
    if pair.options.postprocess is not None or not (node := model.main.producers.get(port.name)):
        return False
    readers = {family(use.node.op) for use in uses.of(model, [(model.main, port.name)])}
    maker = uses.origin(node, 0) if traits.passes(node, 0) else node
    return "MatMul" not in readers and not makers.isdisjoint({*readers, maker and family(maker.op)})


def _is_float(value: np.ndarray) -> bool:
    return elements.kind(value.dtype) == "float"

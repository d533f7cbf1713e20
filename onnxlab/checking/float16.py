"""`float16`: no tensor would overflow or vanish in float16."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnxlab.checking.examinee import Examinee
from onnxlab.checking.finding import Finding, Skipped, name_of
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.names import FreshNames
from onnxlab.graph.storage import weights
from onnxlab.wording import count

_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_subnormal)
# A tensor that goes this low holds a mask. The converter clamps its constant, and it blocks all the same.
_MASKED: dict[int, float] = {TensorProto.FLOAT: -9e8, TensorProto.FLOAT16: -65_000}
_MOST_LISTED = 12
_LONGEST_CONSTANT = 1 << 16  # elements. Factors and statistics leave float16's range, and matrices do not.
_FELT = 1e-3  # the relative error of float16 itself
_CONVERTER = "OnnxModel.convert_float_to_float16"  # The bare function casts between two kept nodes.


def check(examinee: Examinee) -> Finding:
    model = examinee.session.flat
    if any(traits.has(node.op, Trait.QUANTIZES) and traits.decides(node) for node in model.nodes):
        raise Skipped("The model's activations are quantized.")
    from_values = flow.from_inputs(model)
    made = (name for node in model.main.order for name in node.outputs)
    found = examinee.element_types([n for n in (*model.fed_inputs, *made) if (model.main, n) in from_values])
    # In a model that has been converted, what is still float32 was kept so on purpose.
    type_ = TensorProto.FLOAT16 if TensorProto.FLOAT16 in found.values() else TensorProto.FLOAT
    names = [name for name in found if found[name] == type_]
    if not names:
        raise Skipped("No tensor is float32 or float16.")
    peaks = dict(zip(names, _peaks(examinee, names, type_), strict=True))
    lost = [name for name, peak in peaks.items() if peak > _LARGEST or 0 < peak < _SMALLEST]
    narrow = _rounded(model, set(names)) if type_ == TensorProto.FLOAT else model
    if type_ == TensorProto.FLOAT and (constants := _harmed_constants(examinee, set(names))):
        narrow, lost, peaks = _clamped(narrow, constants), [*lost, *constants], peaks | constants
    experiment = examinee.experiment(narrow, examinee.samples)
    if not lost:
        detail = f"The largest value in {count(len(names), 'tensor')} is {max(peaks.values()):.3g}."
        if any(traits.has(node.op, Trait.WEIGHTED) for node in model.nodes if node.scope.owner):
            raise Skipped(f"Layers inside an If or a loop cannot be measured. {detail}")
        return Finding("holds", detail, "", experiment)
    first, peak = lost[0], peaks[lost[0]]
    touching = set(lost)
    nodes = [
        node
        for node in model.main.order
        if not touching.isdisjoint((*node.outputs, *node.reads)) and not traits.has(node.op, Trait.MEASURES)
    ]
    fate = (
        f"reaches {peak:.3g}, and overflows" if peak > _LARGEST else f"stays below {peak:.3g}, and vanishes"
    )
    detail = f"{first!r} {fate} in float16. {_remedy(nodes)}"
    readers = (node for node in nodes if first in node.reads)
    node = (model.main.producers.get(first) if first in names else None) or next(readers, None)
    return Finding("risk", detail, name_of(node), experiment, [each.name for each in nodes if each.name])


def _peaks(examinee: Examinee, names: Sequence[str], type_: int) -> list[float]:
    """Each tensor's largest magnitude over all samples."""
    with examinee.session.tapped(names, _extremes) as runner:
        ends = np.array([[each.ravel() for each in runner.run(feed).values()] for feed in examinee.samples])
    has_elements = ends[..., :1] <= ends[..., 1:]
    counts = has_elements & (ends > _MASKED[type_]) & (np.isfinite(ends) | (type_ == TensorProto.FLOAT16))
    return np.where(counts, np.abs(ends), 0).max(axis=(0, 2)).tolist()


def _harmed_constants(examinee: Examinee, varying: set[str]) -> dict[str, float]:
    """The peaks of the constants that the converter would clamp, if the outputs feel that.

    They do not for a mask, a far limit or an epsilon.
    """
    model, peaks = examinee.session.flat, {}
    for node in (node for node in model.main.order if not varying.isdisjoint(node.outputs)):
        for name in node.inputs:
            weight = model.constant(name)
            if weight is None or math.prod(weight.dims) > _LONGEST_CONSTANT:
                continue
            if weights.element_type(weight) == TensorProto.FLOAT:
                sizes = np.abs(weights.to_array(weight))
                peak = float(sizes.max(initial=0, where=sizes < -_MASKED[TensorProto.FLOAT]))
                if peak > _LARGEST or (0 < peak < _SMALLEST and node.op in traits.SCALING):
                    peaks[name] = peak
    if not peaks:
        return {}
    experiment = examinee.experiment(_clamped(model, peaks), examinee.samples, max_rel_l2=_FELT, search=False)
    return peaks if experiment.comparison.verdict == "mismatch" else {}


def _clamped(model: Model, names: Collection[str]) -> Model:
    """The model with these constants moved into float16's range, as the converter moves them."""
    proto = model.copy_proto()
    graph = proto.graph
    proto_steps.assign(graph.node, (node for node in graph.node if set(names).isdisjoint(node.output)))
    proto_steps.assign(graph.initializer, (each for each in graph.initializer if each.name not in names))
    for name in names:
        value = weights.to_array(model.main.weights[name])
        clamped = np.sign(value) * np.abs(value).clip(_SMALLEST, _LARGEST)
        graph.initializer.append(numpy_helper.from_array(np.asarray(clamped, value.dtype), name))
    proto_steps.raise_ir_version(proto, 4)  # Before that, every weight had to be an input too.
    return model.derive(proto)


def _extremes(tensor: str, figure: str) -> Iterator[NodeProto]:
    wide, flat, low, high = (f"{figure}_{part}" for part in ("wide", "flat", "low", "high"))
    yield helper.make_node("Cast", [tensor], [wide], to=TensorProto.FLOAT)
    yield helper.make_node("Flatten", [wide], [flat], axis=0)
    yield helper.make_node("ReduceMin", [flat], [low])
    yield helper.make_node("ReduceMax", [flat], [high])
    yield helper.make_node("Concat", [low, high], [figure], axis=1)


def _remedy(nodes: Sequence[Node]) -> str:
    """The converter can block a node without a name only by its type."""
    names = [node.name for node in nodes if node.name]
    arguments = [f"node_block_list={names if len(names) <= _MOST_LISTED else 'check.keep_float32'}"] * bool(
        names
    )
    if nameless := sorted({node.op for node in nodes if not node.name}):
        arguments.append(f"op_block_list={nameless}")
    return f"Keep {count(len(nodes), 'node')} in float32: give {_CONVERTER} {', '.join(arguments)}."


def _rounded(model: Model, names: Collection[str]) -> Model:
    """The model with these results rounded to float16, and otherwise as it is."""
    proto, fresh = model.copy_proto(), FreshNames()
    del proto.graph.node[:]
    for node in model.main.order:
        proto.graph.node.append(node.proto)
        copy = proto.graph.node[-1]
        for slot, name in enumerate(node.outputs):
            if name in names:
                wide, narrow = fresh(model, f"{name}_exact"), fresh(model, f"{name}_float16")
                copy.output[slot] = wide
                proto.graph.node.append(helper.make_node("Cast", [wide], [narrow], to=TensorProto.FLOAT16))
                proto.graph.node.append(helper.make_node("Cast", [narrow], [name], to=TensorProto.FLOAT))
    return model.derive(proto)

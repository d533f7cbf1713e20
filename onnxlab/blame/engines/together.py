"""Name the nodes that an engine gets wrong only together.

Layers expose every tensor, which switches off the engine's fusions, and with them a fault that lies in one.
Where the layers show much less error than the verdict saw, the graph is cut instead.
"""

import math
from dataclasses import replace

import numpy as np

from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame import pieces, ranking
from onnxlab.blame.case import Case
from onnxlab.blame.engines.isolating import Excerpt, Isolator, on_two_runtimes
from onnxlab.blame.engines.specification import follows_spec
from onnxlab.blame.engines.specimen import result_of
from onnxlab.blame.investigation import Blame
from onnxlab.blame.layer import BREAKING, Fusion, Layer, Status
from onnxlab.blame.measuring.capture import Capture
from onnxlab.blame.measuring.measure import Measurement
from onnxlab.blame.pieces import Piece
from onnxlab.blame.quantization import saturation
from onnxlab.errors import RunError
from onnxlab.graph.ops.quantization import quantization
from onnxlab.graph.ports import Port
from onnxlab.metrics import measure
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.worker import Worker
from onnxlab.wording import quote

_MOST_NODES = 16  # More than that are no fusion, but rounding that they amplify.
_MOST_ROWS = 64  # of a product, on which saturation is computed
_SATURATION = (
    "uint8 × int8 saturation makes {:.0%} of the error, as pairs of products overflow 16 bits on x86 without "
    "VNNI. Quantize with reduce_range=True"
)


def with_hidden_fault(blame: Blame, judged: Case) -> Blame:
    """`blame`, with one more culprit if exposing the tensors hid it. `judged` has the runs of the verdict."""
    if not (outputs := _unexplained(blame, judged)):
        return blame
    case = replace(
        blame.case,
        a=blame.case.a._replace(runtime=judged.a.runtime),
        b=blame.case.b._replace(runtime=judged.b.runtime),
    )
    letter, whole = on_two_runtimes(case.a, case.b)
    with borrow(case.timeout) as worker:
        found = Isolator(worker, whole).isolate([getattr(port, letter) for port in outputs])
        if found is None:
            return blame
        if len(found.nodes) > _MOST_NODES:
            note = f"The engines part by degrees: it takes {len(found.nodes):,} nodes to make the error."
            return replace(blame, notes=[*blame.notes, note])
        if (holder := _holder(blame, letter, found)) is None:
            return blame
        fusion = Fusion(letter, _as_layer(worker, holder, replace(case, a=whole.a, b=whole.b), letter, found))
    # As for an optimizer, the row is that of the last node, and names the node that does the work.
    principal = max(reversed(found.nodes), key=pieces.weight_class)
    named = next(
        (each for each in blame.measured if getattr(each.piece, letter).principal is principal), holder
    )
    guilty = replace(
        holder,
        status=fusion.layer.status,
        measurement=fusion.layer.measurement,
        a=named.a._replace(place=holder.a.place),
        b=named.b._replace(place=holder.b.place),
        fusion=fusion,
        follows_spec=follows_spec(found.specimen),
    )
    layers = list(dict.fromkeys(guilty if each.a.place == holder.a.place else each for each in blame.layers))
    others = [each for each in ranking.culprits(layers) if each is not guilty]
    return replace(blame, layers=layers, culprits=[guilty, *others])


def _unexplained(blame: Blame, judged: Case) -> list[Port]:
    """The outputs that differ at least twice as much as they do with all tensors exposed."""
    if any(layer.status.word in BREAKING for layer in blame.culprits):
        return []
    exposed = {layer.piece.pair.name_b: layer.measurement.accumulated for layer in blame.measured}
    found = []
    for port in (port for port in judged.outputs if port.a and port.b):
        has_run = judged.a.outputs and judged.b.outputs
        gap = measure(judged.a.outputs[port.name], judged.b.outputs[port.b or ""]) if has_run else None
        error = math.inf if gap is None else 0 if gap.rounding else gap.badness
        seen = exposed.get(port.b or "")
        if error and (not blame.culprits or (seen and error > 2 * seen.badness)):
            found.append(port)
    return found


def _holder(blame: Blame, letter: str, found: Excerpt) -> Layer | None:
    """The layer of the last of these nodes."""
    holders = (each for each in blame.measured if found.nodes[-1] in getattr(each.piece, letter).nodes)
    return next(holders, None) if found.nodes else None


def _as_layer(worker: Worker, holder: Layer, case: Case, letter: str, found: Excerpt) -> Layer:
    """The nodes as one layer of one model, in which B has the suspect engine and A the other."""
    a, b = (result_of(worker, run) for run in (found.specimen.a, found.specimen.b))
    if letter == "a":
        a, b, case = b, a, replace(case, a=case.b, b=case.a)
    model, name = case.a.model, found.fault.output or found.outputs[-1]
    fed = {each: value.dtype for each, value in found.specimen.a.feed.items() if each in found.stops}
    side = pieces.side(model, name, fed)
    piece = Piece(
        TensorPair(name, name),
        side,
        side,
        tuple(TensorPair(each, each) for each in side.needs if each in fed),
    )
    listed = ", ".join(f"{node.op} {quote(node.name or node.id)}" for node in found.nodes)
    detail = f"these nodes fail only together: {listed}"
    if len(found.nodes) == 1:
        detail = f"{listed} goes wrong only as the model really runs, with open sizes and nothing exposed"
    if isinstance(a, RunError) or isinstance(b, RunError):
        status, own = Status("failed", f"{detail}: {a if isinstance(a, RunError) else b}"), None
    else:
        status = Status("culprit" if found.fault.kind == "values" else found.fault.kind, detail)
        own = measure(a[name], b[name])
        if not own.problem and (share := _saturated_share(worker, found, a[name], b[name])) > 0.5:
            status = status._replace(detail=f"{detail}. {_SATURATION.format(share)}")
    made = next(each[name] for each in (a, b) if not isinstance(each, RunError))
    return replace(
        holder,
        piece=piece,
        status=status,
        measurement=Measurement(holder.measurement.accumulated, own),
        case=replace(case, inputs=[Port(each, each) for each in model.fed_inputs], names={}),
        dtypes_b=fed | {name: getattr(made, "dtype", np.dtype(np.float32))},
    )


def _saturated_share(worker: Worker, found: Excerpt, meant: np.ndarray, made: np.ndarray) -> float:
    """The share of the squared error that saturation accounts for, if the nodes end in a product of Q/DQs."""
    run, node = found.specimen.a, found.nodes[-1]
    producers = [run.model.main.producers.get(name) for name in node.inputs[:2]]
    integers = [each.inputs[0] for each in producers if each and each.op == "DequantizeLinear"]
    if node.op not in ("MatMul", "Gemm") or len(integers) < 2:
        return 0
    weight, (of_data, of_weight) = (
        run.model.constant(integers[1]),
        (quantization(run.model, each) for each in integers),
    )
    if weight is None or len(weight.dims) != 2 or not (of_data and of_weight and of_data.scale.size == 1):
        return 0
    product = saturation.Product(
        node.op, node.attributes, integers[0], of_data.scale.item(), 0, weight, of_weight.scale.reshape(-1)
    )
    values = Capture(worker, run.unoptimized(), "integers").values([product.data])
    error = (made.astype(np.float64) - meant).reshape(-1, product.channels)
    rows = np.argsort(-np.square(error).sum(1))[:_MOST_ROWS]
    if (
        not values
        or of_weight.block_size
        or (added := saturation.real_error(product, values, rows, len(error))) is None
    ):
        return 0
    return 1 - float(np.square(error[rows] - added).sum() / np.square(error[rows]).sum())

"""`saturation`: no int8 kernel saturates on x86 without VNNI. It is computed, so any processor can tell."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnxlab.blame.quantization import saturation
from onnxlab.blame.quantization.saturation import Product
from onnxlab.checking.examinee import Examinee, Values
from onnxlab.checking.finding import Finding, Skipped, name_of
from onnxlab.graph import Model, Node
from onnxlab.graph.ops.quantization import quantization
from onnxlab.graph.storage import weights
from onnxlab.runners import Runtime
from onnxlab.wording import count

_MOST_ROWS = 128  # of one product in one sample
_EXACT = {"session.x64quantprecision": "1"}  # It takes effect from the extended level on.


def check(examinee: Examinee) -> Finding:
    model = examinee.session.flat
    found = {
        node: saturation.product_of(model, node) or _between_qdq(model, node) for node in model.main.order
    }
    products = {node: product for node, product in found.items() if product}
    if not products:
        raise Skipped("No layer of the main graph multiplies quantized activations by int8 weights.")
    # No layer may saturate while the operands are read, or they would depend on this processor.
    exact = Runtime("all", custom_op_libraries=examinee.runtime.custom_op_libraries, config=_EXACT)
    names = list(dict.fromkeys(name for node, each in products.items() for name in (*each.taps, node.id)))
    errors: dict[Node, np.ndarray] = {}
    with replace(examinee.session, runtime=exact).tapped(names, optimization="extended") as runner:
        for feed in examinee.samples:
            errors |= _errors(
                {node: each for node, each in products.items() if node not in errors}, runner.run(feed)
            )
    experiment = examinee.experiment(
        examinee.model, examinee.samples, runtime_a=exact, runtime_b=replace(exact, config={})
    )
    layers = count(len(products), "int8 layer")
    if not errors:
        return Finding("holds", f"None of {layers} saturates on these samples.", "", experiment)
    first = min(errors, key=model.main.rank.__getitem__)
    share, largest = np.count_nonzero(errors[first]) / errors[first].size, np.abs(errors[first]).max()
    detail = (
        f"Pairs of products overflow 16 bits in {len(errors)} of {layers}. In the first, that changes "
        f"{100 * share:.2g}% of the results, by up to {largest:.3g}. {saturation.REMEDY}."
    )
    return Finding("risk", detail, name_of(first), experiment)


def _errors(products: dict[Node, Product], values: Values) -> Iterator[tuple[Node, np.ndarray]]:
    for node, product in products.items():
        operands = values
        if values[product.data].dtype == np.int8 and node.op in ("MatMul", "Gemm", "Conv"):
            # On x86, ONNX Runtime shifts the int8 activations of a Q/DQ model into uint8.
            operands = values | {product.data: (values[product.data].astype(np.int16) + 128).astype(np.uint8)}
            product = product._replace(data_zero=product.data_zero + 128)
        among = values[node.id].size // product.channels
        rows = np.linspace(0, among - 1, min(among, _MOST_ROWS)).astype(int)
        error = saturation.real_error(product, operands, rows, among) if among else None
        if error is not None and error.any():
            yield node, error


def _between_qdq(model: Model, node: Node) -> Product | None:
    """The integer product that the optimizers make of a float layer behind two DequantizeLinear nodes."""
    producers = (model.main.producers.get(name) for name in node.inputs[:2])
    integers = [each.inputs[0] for each in producers if each and each.op == "DequantizeLinear"]
    if node.op not in ("MatMul", "Gemm", "Conv") or len(integers) < 2:
        return None
    weight, of_data, of_weight = model.constant(integers[1]), *(quantization(model, n) for n in integers)
    if weight is None or weights.element_type(weight) != TensorProto.INT8 or not (of_data and of_weight):
        return None
    if of_data.scale.size > 1 or of_weight.block_size or (node.op != "Conv" and len(weight.dims) != 2):
        return None
    op, zero = "QLinearConv" if node.op == "Conv" else node.op, int(of_data.zero_point.item())
    return Product(
        op, node.attributes, integers[0], of_data.scale.item(), zero, weight, of_weight.scale.ravel()
    )

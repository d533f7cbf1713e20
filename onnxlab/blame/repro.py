"""One layer as two small models and their real inputs, in ONNX's test-data layout."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from onnxlab.blame.investigation import Blame
from onnxlab.blame.layer import Layer, cuts
from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.editing import cutting
from onnxlab.graph.names import rename
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.graph.storage.save import save


def save_repro(blame: Blame, layer: Layer, inputs: Sequence[Port], folder: str | os.PathLike[str]) -> Path:
    """Write `a.onnx`, `b.onnx` and `test_data_set_0/`. Both models take the same inputs, under A's names."""
    a, b = blame.a.model, blame.b.model
    feed, sources = _shared_inputs(blame, layer, inputs)
    if not all(isinstance(value, np.ndarray) for value in feed.values()):
        raise OptionError(
            f"The layer {layer.name_a!r} reads a sequence or map. Choose one that reads tensors."
        )
    output = cutting.fresh(layer.name_a, set(feed)) if layer.name_a in feed else layer.name_a
    types_b = {name: dtype for name, (_, dtype) in cuts([layer]).items()}
    fed_a = {name: (name, _element_type(value)) for name, value in feed.items() if name in a.main.defined}
    fed_b = {n: (outer, types_b.get(n) or types.element_type(b.type_of(n))) for n, outer in sources.items()}
    piece_a = _piece(a, layer.name_a, fed_a, feed, output)
    piece_b = _piece(b, layer.name_b, fed_b, feed, output)
    expected = {}
    if gap := layer.own or layer.gap:
        _declare_output(piece_a, gap.dtype_a, gap.shape_a)
        _declare_output(piece_b, gap.dtype_b, gap.shape_b)
        expected[output] = blame.fetch("a", [layer.name_a])[0]
    return _write(Path(folder).expanduser(), {"a": a.derive(piece_a), "b": b.derive(piece_b)}, feed, expected)


def _shared_inputs(
    blame: Blame, layer: Layer, inputs: Sequence[Port]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that the two pieces start from, and for each tensor that B's reads, its name among them."""
    a, b = blame.a, blame.b
    in_a = {name_b: name_a for name_b, (name_a, _) in cuts([layer]).items()}
    in_a |= {port.b: port.a for port in inputs if port.b and port.a}
    needs_b = cutting.upstream(b.model, [layer.name_b], in_a)[1]
    sources = {name: in_a[name] for name in needs_b if name in in_a}
    stops = set(sources.values())
    inserted = layer.name_a in stops  # B's piece stands for nothing in A
    needs_a = [] if inserted else cutting.upstream(a.model, [layer.name_a], stops)[1]
    names = sorted(stops | (a.feed.keys() & needs_a))
    feed = dict(zip(names, blame.fetch("a", names), strict=True)) if names else {}
    taken = set(a.model.main.defined)
    for name in needs_b:
        if name in b.feed and name not in sources:  # an input that only B has
            sources[name] = cutting.fresh(name, taken) if name in taken else name
            feed[sources[name]] = b.feed[name]
    return feed, sources


def _piece(
    model: Model, name: str, fed: Mapping[str, tuple[str, int]], feed: Mapping[str, Any], output: str
) -> ModelProto:
    """The nodes from `fed` (its name in `feed`, and its type here) to `name`, behind the shared interface."""
    proto = cutting.cut(model, [] if name in fed else [name], {n: dtype for n, (_, dtype) in fed.items()})
    graph = proto.graph
    taken = {*model.main.defined, *feed, output}
    inner = {made for node in graph.node for made in node.output} | {
        tensor.name for tensor in graph.initializer
    }
    names = {clash: cutting.fresh(clash, taken) for clash in sorted(inner & {*feed, output})}
    adapters = []
    for here, (outer, dtype) in fed.items():
        names[here] = outer if dtype == _element_type(feed[outer]) else cutting.fresh(outer, taken)
        if names[here] != outer:
            adapters.append(helper.make_node("Cast", [outer], [names[here]], to=dtype))
    if name in fed:
        adapters.append(helper.make_node("Identity", [names[name]], [output]))
    rename(graph, names | {name: output})
    for adapter in adapters:
        graph.node.insert(0, adapter)
    del graph.input[:], graph.output[:]
    graph.input.extend(helper.make_tensor_value_info(n, _element_type(v), v.shape) for n, v in feed.items())
    graph.output.append(ValueInfoProto(name=output, type=model.type_of(name)))
    proto.ir_version = max(proto.ir_version, 4)  # before that, initializers had to be inputs
    return model.derive(proto).sorted_proto()


def _element_type(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _declare_output(piece: ModelProto, dtype: str, shape: tuple[int, ...] | None) -> None:
    """Give a tensor output the type and shape that it had in the run, which inference may not know."""
    declared = piece.graph.output[0].type
    if declared.WhichOneof("value") in (None, "tensor_type"):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        declared.CopyFrom(helper.make_tensor_type_proto(element_type, shape))


def _write(
    folder: Path, pieces: Mapping[str, Model], feed: Mapping[str, Any], expected: Mapping[str, Any]
) -> Path:
    data = folder / "test_data_set_0"
    try:
        present = [name for name in ("a.onnx", "b.onnx", data.name) if (folder / name).exists()]
        if 0 < len(present) < 3:  # an earlier repro may be replaced, but nothing else
            raise OptionError(f"{folder} already holds {present[0]}, and is no repro. Choose another folder.")
        data.mkdir(parents=True, exist_ok=True)
        for stale in (*data.glob("input_*.pb"), *data.glob("output_*.pb")):
            stale.unlink()
        for side, piece in pieces.items():
            save(piece, folder / f"{side}.onnx")
        for role, arrays in (("input", feed), ("output", expected)):
            for index, (name, array) in enumerate(arrays.items()):
                if isinstance(array, np.ndarray):
                    (data / f"{role}_{index}.pb").write_bytes(
                        numpy_helper.from_array(array, name).SerializeToString()
                    )
    except OSError as error:
        raise OptionError(
            f"Cannot write the repro to {folder}: {error.strerror}. Choose another folder."
        ) from error
    return folder

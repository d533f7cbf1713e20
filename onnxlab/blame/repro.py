"""One layer for the user to hold: its two tensors, or two small models with their real inputs."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from onnxlab import files
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame.converters import Converter
from onnxlab.blame.layer import Layer
from onnxlab.blame.measuring import capture
from onnxlab.blame.measuring.capture import Capture
from onnxlab.errors import ModelError, OptionError, RunError
from onnxlab.graph import Model, as_model
from onnxlab.graph.editing import cutting, proto_steps
from onnxlab.graph.editing.tapping import tap
from onnxlab.graph.names import FreshNames, rename
from onnxlab.graph.storage.save import save
from onnxlab.runners import Run
from onnxlab.runners.pool import borrow
from onnxlab.runners.settings import ENGINES
from onnxlab.wording import quote, quoted

# These producer names tell a repro from the user's own models in a folder of the same layout.
_LAYER, _REPORT = "onnxlab.save_repro", "onnxlab.minimize"
_REPORT_FILES = ["README.md", "repro.py", "inputs.npz", "engine_a.pickle", "engine_b.pickle"]
_REPORT_FILES += [f"on_{engine}.py" for engine in ENGINES]


class _Joint(NamedTuple):
    """Where a piece meets the repro's interface: the shared name, and the type and form within the piece."""

    shared: str
    dtype: np.dtype
    pair: TensorPair


def tensors(layer: Layer) -> tuple[Any, Any]:
    """A layer's value in A and in B, both as real numbers in A's layout."""
    pair = layer.piece.pair
    return pair.comparable(tensor_of(layer, "a", pair.name_a), tensor_of(layer, "b", pair.name_b))


def tensor_of(layer: Layer, side: Literal["a", "b"], name: str) -> Any:
    """One side's tensor of a layer. If an optimizer is at fault there, it is the optimized graph's."""
    run, timeout, label = getattr(layer.case, side), layer.case.timeout, side.upper()
    if layer.fusion and layer.fusion.side == side:
        fused = layer.fusion.layer
        pair = fused.piece.pair
        (plain,), (made,) = (
            fetch(run, [pair.name_a], timeout, label),
            fetch(fused.case.b, [pair.name_b], timeout, label),
        )
        made = pair.for_a(made, plain.dtype) if isinstance(plain, np.ndarray) else made
        if name == pair.name_a:
            return made
        # The layer goes on after the fusion, so its other nodes get the fusion's result.
        rest = tap(run.model, [name], {pair.name_a: capture.tensor_type(plain.dtype)})
        run = run._replace(model=run.model.derive(rest), feed=run.feed | {pair.name_a: made})
    return fetch(run, [name], timeout, label)[0]


def fetch(run: Run, names: list[str], timeout: float | None, side: str) -> list[Any]:
    with borrow(timeout) as worker:
        captured = Capture(worker, run, "fetched")
        values = captured.values(names)
    if len(values) < len(names):
        cause = next(iter(captured.failed.values()))
        raise RunError(f"{side} cannot compute {quoted(names)}: {cause}. Look at an earlier layer.")
    return [values[name] for name in names]


def save_repro(layer: Layer, folder: str | os.PathLike[str], sources: Collection[str]) -> Path:
    """Write `a.onnx`, `b.onnx` and `test_data_set_0/`. Both models take the same inputs, under A's names.

    `sources` are the files that the comparison was made from. Where an optimizer is at fault, `a.onnx` has
    the nodes that it fused, and `b.onnx` what it made of them.
    """
    layer = layer.fusion.layer if layer.fusion else layer
    a, b = cut_out(layer)
    has_run = layer.measurement.own or layer.measurement.accumulated
    expected = fetch(a, a.model.main.outputs, layer.case.timeout, "A") if has_run else []
    return write(
        folder, a._replace(outputs=dict(zip(a.model.main.outputs, expected, strict=False))), b, sources
    )


def cut_out(layer: Layer) -> tuple[Run, Run]:
    """A layer's two pieces as models with one interface, and the real values that they start from."""
    case, pair, fresh = layer.case, layer.piece.pair, FreshNames()
    a, b = case.a.model, case.b.model
    feed, sources_b = _shared_inputs(layer, fresh)
    output = fresh(a, pair.name_a) if pair.name_a in feed else pair.name_a
    sources_a = {
        name: _Joint(name, value.dtype, TensorPair(name, name))
        for name, value in feed.items()
        if name in a.main.defined
    }
    in_a = TensorPair(pair.name_a, pair.name_a, quantization_b=pair.quantization_a)
    dtype_a = (
        fetch(case.a, [pair.name_a], case.timeout, "A")[0].dtype
        if pair.quantization_a
        else np.dtype(np.float32)
    )
    piece_a = _behind_interface(a, pair.name_a, sources_a, feed, _Joint(output, dtype_a, in_a))
    piece_b = _behind_interface(
        b,
        pair.name_b,
        sources_b,
        feed,
        _Joint(output, layer.dtypes_b[pair.name_b], replace(pair, quantization_a=None)),
    )
    if gap := layer.measurement.own or layer.measurement.accumulated:
        _declare_output(piece_a, gap.dtype_a, gap.shape_a)
        _declare_output(piece_b, gap.dtype_b, gap.shape_b)
    return Run(a.derive(piece_a), case.a.runtime, feed, {}), Run(b.derive(piece_b), case.b.runtime, feed, {})


def _shared_inputs(layer: Layer, fresh: FreshNames) -> tuple[dict[str, Any], dict[str, _Joint]]:
    """The values that the two pieces start from, and where each tensor that B's piece reads comes from."""
    case, piece = layer.case, layer.piece
    pairs = {port.b: TensorPair(port.a, port.b) for port in case.inputs if port.a and port.b}
    pairs |= {source.name_b: source for source in piece.sources}
    read = [pairs[name] for name in piece.b.needs if name in pairs]
    stops = {pair.name_a for pair in read}
    needs_a = (
        [] if piece.pair.name_a in stops else cutting.upstream(case.a.model, [piece.pair.name_a], stops).needs
    )
    names = sorted(stops | (case.a.feed.keys() & needs_a))
    feed = dict(zip(names, fetch(case.a, names, case.timeout, "A"), strict=True)) if names else {}
    only_b = {name: case.b.feed[name] for name in piece.b.needs if name in case.b.feed and name not in pairs}
    if not all(isinstance(value, np.ndarray) for value in (*feed.values(), *only_b.values())):
        raise OptionError(
            f"The layer {layer.a.place.name!r} reads a sequence or map. Choose one that reads tensors."
        )
    sources = {}
    for pair in read:
        dtype = (
            layer.dtypes_b[pair.name_b] if pair.name_b in layer.dtypes_b else case.b.feed[pair.name_b].dtype
        )
        sources[pair.name_b] = _Joint(pair.name_a, dtype, pair)
        if pair.quantization_b:  # Own error is measured on values that B's integers can hold.
            feed[pair.name_a] = pair.for_a(pair.for_b(feed[pair.name_a], dtype), feed[pair.name_a].dtype)
    for name, value in only_b.items():
        sources[name] = _Joint(fresh(case.a.model, name), value.dtype, TensorPair(name, name))
        feed[sources[name].shared] = value
    return feed, sources


def _behind_interface(
    model: Model, name: str, sources: Mapping[str, _Joint], feed: Mapping[str, Any], form: _Joint
) -> ModelProto:
    """The nodes from `sources` to `name`, with the repro's inputs and output."""
    output = form.shared
    fed = {here: capture.tensor_type(source.dtype) for here, source in sources.items()}
    proto = cutting.cut(model, [] if name in fed else [name], fed)
    graph, fresh = proto.graph, FreshNames()
    # The piece's own tensors give way to the shared names, and converters then connect the two.
    inner = {
        name,
        *fed,
        *(made for node in graph.node for made in node.output),
        *(t.name for t in graph.initializer),
    }
    names = {clash: fresh(model, clash) for clash in sorted(inner & {*feed, output})}
    before, after = Converter(model, fresh), Converter(model, fresh)
    for here, source in sources.items():
        given = feed[source.shared].dtype
        names[here] = before.to_b(source.pair, source.shared, given, source.dtype)
    result = names.get(name, name)
    # Both results are given as real numbers in A's layout. A float type stays as it is.
    result = after.to_a(
        form.pair, result, np.dtype(np.float32) if form.pair.quantization_b else form.dtype, form.dtype
    )
    if name in fed or after.nodes:
        after.nodes.append(helper.make_node("Identity", [result], [output]))
    else:
        names[name] = output
    rename(graph, names)
    nodes: list[NodeProto] = [*before.nodes, *graph.node, *after.nodes]
    proto_steps.assign(graph.node, nodes)
    proto_steps.import_opsets(proto, before.opsets | after.opsets)
    del graph.input[:], graph.output[:]
    for shared, value in feed.items():
        graph.input.append(
            helper.make_tensor_value_info(shared, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        )
    graph.output.append(ValueInfoProto(name=output, type=model.type_of(name)))
    proto.ir_version = max(proto.ir_version, 4)  # Before that, initializers had to be inputs.
    return model.derive(proto).sorted_proto()


def _declare_output(piece: ModelProto, dtype: str, shape: tuple[int, ...] | None) -> None:
    """Give a tensor output the type and shape that it had in the run, which inference may not know."""
    declared = piece.graph.output[0].type
    if declared.WhichOneof("value") in (None, "tensor_type"):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        declared.CopyFrom(helper.make_tensor_type_proto(element_type, shape))


def write(
    path: str | os.PathLike[str],
    a: Run,
    b: Run,
    sources: Collection[str],
    report: Mapping[str, bytes] | None = None,
) -> Path:
    """Write a repro folder, with A's feed and outputs as test data. `report` has further files by name."""
    folder, arrays = Path(os.path.expanduser(path)), {"input": a.feed, "output": a.outputs}
    try:
        with files.replacing_in(folder, _earlier_repro(folder, report or ()), sources) as draft:
            for side, run in (("a", a), ("b", b)):
                proto = run.model.copy_proto()
                proto.producer_name = _REPORT if report else _LAYER
                save(run.model.derive(proto), draft / f"{side}.onnx")
            for name, content in (report or {}).items():
                with files.replacing(draft / name) as file:
                    file.write(content)
            (data := draft / "test_data_set_0").mkdir()
            for end, values in arrays.items():
                for index, (name, array) in enumerate(values.items()):
                    if isinstance(array, np.ndarray):
                        with files.replacing(data / f"{end}_{index}.pb") as file:
                            file.write(numpy_helper.from_array(array, name).SerializeToString())
    except (OSError, ModelError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise OptionError(
            f"Cannot write the repro to {quote(folder)}: {cause.strerror}. Choose another folder."
        ) from error
    return folder


def _earlier_repro(folder: Path, wanted: Collection[str]) -> list[Path]:
    """The files of the repro in `folder`. Models or data there that are no repro's are refused."""
    models = [file for file in (folder / "a.onnx", folder / "b.onnx") if os.path.lexists(file)]
    data = [file for end in ("input", "output") for file in folder.glob(f"test_data_set_*/{end}_*.pb")]
    strangers = [file for file in models if _producer(file) not in (_LAYER, _REPORT)]
    is_report = any(_producer(file) == _REPORT for file in models)
    report = [folder / name for name in _REPORT_FILES if is_report]
    strangers += [folder / name for name in wanted if not is_report and os.path.lexists(folder / name)]
    strangers += [file for file in data if not models or file.parent.name != "test_data_set_0"]
    if strangers:
        raise OptionError(
            f"{quote(folder)} already holds {quote(strangers[0].relative_to(folder))}, and is no repro. "
            "Choose another folder."
        )
    return [*models, *data, *report]


def _producer(file: Path) -> str:
    try:
        return as_model(file).proto.producer_name
    except ModelError:
        return ""

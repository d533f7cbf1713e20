"""Turn any model argument into a `Model`."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import FunctionProto, GraphProto, ModelProto, helper

from onnxlab.errors import ModelError
from onnxlab.graph import walk
from onnxlab.graph.model import Model, ModelFile, Origin
from onnxlab.graph.ops import schemas
from onnxlab.graph.storage import diagnose, encoding, external, scratch, weights
from onnxlab.graph.storage.skim import skim

_MAX_TEXT_NESTING = 200  # brackets; onnx's text parser recurses, and overflows the stack far beyond this


def load(source: Any) -> Model:
    """Raises `ModelError`, with the likely cause, for what is no model."""
    scratch.remove_abandoned()
    if isinstance(source, str | os.PathLike):
        return _from_file(_path(os.fsdecode(source)))
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_memory(_parse(bytes(source)))
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ModelError("This ModelProto holds no graph. Pass a model that was exported or loaded.")
        return _from_memory(deepcopy(source))
    if isinstance(source, GraphProto):
        return _from_memory(_wrap_graph(source), GraphProto())
    if isinstance(source, FunctionProto):
        return _from_memory(_wrap_function(source), deepcopy(source))
    ir = sys.modules.get("onnx_ir")  # whoever holds such a model has imported it
    if ir and isinstance(source, ir.Model):
        folder = next((t.base_dir for t in _ir_tensors(source, ir) if isinstance(t, ir.ExternalTensor)), None)
        path = None if folder is None else Path(folder, "the model").absolute()
        return _from_memory(ir.to_proto(source), path=path)
    if isinstance(proto := getattr(source, "model_proto", None), ModelProto):
        return load(proto)
    raise ModelError(
        f"This {type(source).__name__} is not a model. Pass a path, bytes, a ModelProto, a Graph, "
        "an onnx_ir.Model, or what torch.onnx.export returns."
    )


def _path(text: str) -> Path:
    """A leading `~` is a home folder only if there is such a user, and no such file."""
    return Path(text if os.path.lexists(text) else os.path.expanduser(text)).absolute()


def _ir_tensors(model: Any, ir: Any) -> Iterator[Any]:
    """The tensors of an `onnx_ir.Model`: initializers and attributes, in all graphs and functions."""
    yield from (value.const_value for value in model.graph.initializers.values())
    for top in (model.graph, *model.functions.values()):
        for node in ir.traversal.RecursiveGraphIterator(top):
            for attribute in node.attributes.values():
                if isinstance(attribute.value, ir.Graph):
                    yield from (value.const_value for value in attribute.value.initializers.values())
                else:
                    yield attribute.value


def _from_file(path: Path) -> Model:
    try:
        if not path.is_file():
            raise ModelError(f"Cannot load {_not_a_file(path)}")
        with open(path, "rb") as file:
            stamp, head = weights.stamp(os.fstat(file.fileno())), file.read(diagnose.HEAD)
            form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
            if head and form not in (None, "protobuf"):
                proto = _parse_text(path, form)
            else:
                proto = _checked(lambda: skim(file, str(path.resolve())), head, str(path))
    except OSError as error:
        raise ModelError(
            f"Cannot load {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    originals = encoding.escape(proto)
    data = external.link(proto, path, stamp)
    name = os.fsencode(path.name).decode(errors="backslashreplace")
    origin = Origin(name, originals, file=os.path.realpath(path), data_files=frozenset(data))
    return Model(proto, origin, ModelFile(path, stamp, tuple(data.values())))


def _not_a_file(path: Path) -> str:
    if path.is_dir():
        inside = min(path.glob("*.onnx"), default=path / "model.onnx")
        return f"{path}: it is a folder. Pass the model in it, such as {inside}."
    if path.exists():
        return f"{path}: it is not a regular file. Save the model to a file first."
    broken = " (the link is broken)" if path.is_symlink() else ""
    return f"{path}: no such file{broken}. Check the path."


def _from_memory(
    proto: ModelProto, shell: GraphProto | FunctionProto | None = None, path: Path | None = None
) -> Model:
    data = external.link(proto, path)
    spill = external.spill(proto)
    try:
        # Reading it back frees the spilled weights, and refuses what nests too deeply for a file.
        proto = ModelProto.FromString(proto.SerializeToString())
    except (EncodeError, DecodeError) as error:
        raise ModelError(
            "This model cannot be serialised: its subgraphs nest deeper than protobuf allows, or it holds "
            "over 2 GB outside raw_data. Flatten it, or store its weights as raw_data."
        ) from error
    originals = encoding.escape(proto)
    name, spills = proto.graph.name or "model", (spill,) if spill else ()
    return Model(proto, Origin(name, originals, shell, spills, data_files=frozenset(data)))


def _parse(data: bytes) -> ModelProto:
    return _checked(lambda: ModelProto.FromString(data), data[: diagnose.HEAD], "the data in memory")


def _checked(read: Callable[[], ModelProto], head: bytes, what: str) -> ModelProto:
    error = None
    try:
        if (proto := read()).HasField("graph"):
            return proto
    except DecodeError as failure:
        error = failure
    raise ModelError(f"Cannot load {what} as an ONNX model: {diagnose.likely_cause(head, error)}") from error


def _parse_text(path: Path, form: Any) -> ModelProto:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(
            f"Cannot load {path} as {form}: it is not UTF-8 text (see byte {error.start}). "
            "Save it as UTF-8 or, if it is a binary model, name it .onnx."
        ) from error
    try:
        _check_nesting(text)
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own text format experimental
            proto = onnx.load_model_from_string(text, form)
        if not proto.HasField("graph"):
            raise ValueError("it holds no graph")
    except Exception as error:  # each format has its own error types
        raise ModelError(
            f"Cannot load {path} as {form}: {_said(error)}. Fix the text, or its suffix."
        ) from error
    return proto


def _said(error: Exception) -> str:
    """An error's message on one short line. onnx's text parser gives its message as bytes."""
    first = error.args[0] if error.args else None
    message = first.decode(errors="replace") if isinstance(first, bytes) else str(error)
    return " ".join(message.split())[:500]


def _check_nesting(text: str) -> None:
    depth = 0
    for token in re.findall(r'"(?:[^"\\\n]|\\.)*"|#.*|[(){}]', text):
        depth += {"(": 1, "{": 1, ")": -1, "}": -1}.get(token, 0)
        if depth > _MAX_TEXT_NESTING:
            raise ValueError(f"it nests deeper than {_MAX_TEXT_NESTING} brackets")


def _wrap_graph(graph: GraphProto) -> ModelProto:
    """A bare graph names no opsets, so it gets the default one, and version 1 of any other domain."""
    model = ModelProto(ir_version=schemas.DEFAULT_IR_VERSION, graph=graph)
    domains = {schemas.domain(node.domain) for body in walk.bodies(model) for node in body.node}
    for domain in sorted(domains | {""}):
        model.opset_import.add(domain=domain, version=1 if domain else schemas.DEFAULT_OPSET)
    return model


def _wrap_function(function: FunctionProto) -> ModelProto:
    inputs, outputs = (
        [onnx.ValueInfoProto(name=n) for n in names] for names in (function.input, function.output)
    )
    graph = helper.make_graph(function.node, function.name, inputs, outputs, value_info=function.value_info)
    return ModelProto(ir_version=schemas.DEFAULT_IR_VERSION, graph=graph, opset_import=function.opset_import)

"""Read a model file without its weights, by following protobuf's framing and stepping over large tensors."""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, TensorProto

from onnxlab.graph.storage import weights, wire

# The fields that lead to a dense tensor, by message and field number.
_LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
# Packed floats and doubles are the same bytes as raw data. Packed integers are not, and stay inline.
_TYPED_FIELDS = {
    4: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    10: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}
_RAW = TensorProto.RAW_DATA_FIELD_NUMBER
_DATA_FIELDS = {4, 5, 6, 7, _RAW, 10, 11, TensorProto.EXTERNAL_DATA_FIELD_NUMBER}
_MAX_DEPTH = 100  # protobuf's own limit
_WINDOW = 1 << 12  # bytes that are read at a time
_VARINT, _FIXED64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)  # the wire types


class TruncatedError(DecodeError):
    """A field claims more bytes than there are."""


class TooDeepError(DecodeError):
    """Messages nest deeper than protobuf reads."""


class _Field(NamedTuple):
    """One field of a message, by its positions in the file."""

    number: int
    start: int
    payload: int  # where a length-delimited field's content begins; `end` for other fields
    end: int

    @property
    def length(self) -> int:
        return self.end - self.payload


def skim(file: BinaryIO, path: str) -> ModelProto:
    """The model in `file`, with each large tensor left as external data that points into `path`."""
    status = os.fstat(file.fileno())
    skimmer = _Skimmer(file, path, weights.stamp(status))
    return ModelProto.FromString(skimmer.message("model", 0, status.st_size, depth=0))


class _Skimmer:
    """Copies a file's messages, and puts a reference in place of each large tensor's data."""

    def __init__(self, file: BinaryIO, path: str, stamp: str) -> None:
        self.file, self.path, self.stamp = file, path, stamp

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        """The message of that kind between two positions, without its large tensors' data."""
        if depth > _MAX_DEPTH:
            raise TooDeepError
        if kind == "tensor":
            return self._tensor(list(self._fields(start, end)), start, end)
        # Only a large field can hold a large tensor. Of an attribute's, the small ones matter too.
        fields = list(self._fields(start, end, least=0 if kind == "attribute" else weights.LARGE))
        # Protobuf merges the repeats of an attribute's one tensor, so those must stay whole.
        merged = (
            kind == "attribute" and sum(field.number == AttributeProto.T_FIELD_NUMBER for field in fields) > 1
        )
        parts, copied = [], start
        for field in fields:
            if field.length >= weights.LARGE and field.number in _LEADS_TO[kind] and not merged:
                inner = self.message(_LEADS_TO[kind][field.number], field.payload, field.end, depth + 1)
                parts += [self._read(copied, field.start), wire.field(field.number, inner)]
                copied = field.end
        return b"".join([*parts, self._read(copied, end)])

    def _tensor(self, fields: list[_Field], start: int, end: int) -> bytes:
        data = [field for field in fields if field.number in _DATA_FIELDS]
        if len(data) != 1 or data[0].length < weights.LARGE:
            return self._read(start, end)
        (field,) = data
        tensor = TensorProto.FromString(self._read(start, field.start) + self._read(field.end, end))
        typed = tensor.data_type in _TYPED_FIELDS.get(field.number, ())
        is_raw = field.number == _RAW or (typed and field.length == weights.byte_size(tensor))
        if not is_raw or weights.is_external(tensor):
            return self._read(start, end)
        explicit = int(tensor.HasField("data_location"))
        place = weights.Place(self.path, field.payload, field.length, self.stamp, field.number, explicit)
        weights.point_at(tensor, place)
        return tensor.SerializeToString()

    def _fields(self, position: int, end: int, least: int = 0) -> Iterator[_Field]:
        """The fields between two positions whose content has at least so many bytes."""
        window, base, groups = b"", position, 0
        while position < end:
            if position + 20 > base + len(window):  # a key and a length take 20 bytes at most
                window, base = self._read(position, min(position + _WINDOW, end)), position
            key, at = _varint(window, position - base)
            wire_type, length = key & 7, 0
            if key < 8 or wire_type > _FIXED32:
                raise DecodeError("not a protobuf field")
            if wire_type == _VARINT:
                at = _varint(window, at)[1]
            elif wire_type == _DELIMITED:
                length, at = _varint(window, at)
            else:
                at += {_FIXED64: 8, _FIXED32: 4}.get(wire_type, 0)
                groups += {_GROUP_START: 1, _GROUP_END: -1}.get(wire_type, 0)
            start, position = position, base + at + length
            if position > end:
                raise TruncatedError
            if length >= least and not groups:  # What a group holds belongs to no ONNX message.
                yield _Field(key >> 3, start, base + at, position)

    def _read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at a position, and the position after it."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            raise TruncatedError
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DecodeError("a number is too long")

"""Weights that stay on disk, and how to read any tensor in bounded memory.

A weight on disk is ordinary ONNX external data with an absolute `location`, whether that is a data file or
the model file itself. It carries its file's stamp, so it stays readable in whatever graph it is moved to.
"""

import math
import os
import re
import string
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

import numpy as np
import xxhash
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from onnxlab.errors import ModelError
from onnxlab.graph.storage import wire
from onnxlab.wording import plain

Weight = TensorProto | SparseTensorProto

LARGE = 4096  # bytes
_LONGEST_LIST = 1 << 24  # bytes, for a list of integers that stays inline
CHUNK = 1 << 20  # elements
_DENSE_LIMIT = 1 << 31  # elements that a sparse tensor may expand to
_WITHHELD = "its values are not compared"


class Place(NamedTuple):
    """Where a weight's bytes are. The names are its external-data keys."""

    location: str
    offset: int
    length: int
    stamp: str
    field: int = TensorProto.RAW_DATA_FIELD_NUMBER  # where the bytes go back to
    explicit: int = 0  # whether `data_location` was spelled out, which a round trip must keep

    @property
    def file_size(self) -> int:
        return int(self.stamp.partition(":")[0])


def stamp(status: os.stat_result) -> str:
    """What changes when a file is written again."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


def entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data[:]}


def belongs_on_disk(tensor: TensorProto) -> bool:
    """Shape inference reads only inline tensors, so small ones stay, as do lists such as Split's sizes."""
    size = byte_size(tensor) or 0
    is_list = len(tensor.dims) == 1 and tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
    return size >= (_LONGEST_LIST if is_list else LARGE)


def is_external(weight: Weight) -> bool:
    return isinstance(weight, TensorProto) and weight.data_location == TensorProto.EXTERNAL


def point_at(tensor: TensorProto, place: Place) -> None:
    """Make a tensor refer to bytes on disk."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    # A path need not be UTF-8, which protobuf's text must be.
    for key, value in place._replace(location=_escaped(place.location))._asdict().items():
        tensor.external_data.add(key=key, value=str(value))


@lru_cache(maxsize=64)
def _escaped(path: str) -> str:
    return quote(os.fsencode(path), safe=string.punctuation.replace("%", " "))


@lru_cache(maxsize=64)
def _unescaped(location: str) -> str:
    return os.fsdecode(unquote_to_bytes(location))


def mark_unread(tensor: TensorProto, why: str) -> None:
    tensor.external_data.add(key="unread", value=plain(why))


def withhold(tensor: TensorProto) -> None:
    """Leave a weight's values out of a diff on purpose. It is unread, but that is no fault of the model."""
    tensor.CopyFrom(
        TensorProto(
            name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, data_location=TensorProto.EXTERNAL
        )
    )
    mark_unread(tensor, _WITHHELD)


def is_withheld(weight: Weight) -> bool:
    return (
        isinstance(weight, TensorProto) and is_external(weight) and entries(weight).get("unread") == _WITHHELD
    )


def unread(weight: Weight) -> str | None:
    """Why a weight's values cannot be had, or None when they can. Only then may it be read."""
    if isinstance(weight, SparseTensorProto):
        return unread(weight.values) or unread(weight.indices) or _bad_indices(weight)
    if is_external(weight) and (why := entries(weight).get("unread")):
        return why
    if (needed := byte_size(weight)) is None:
        return "its type or shape is invalid"
    if is_external(weight) or weight.HasField("raw_data"):
        held = place_of(weight).length if is_external(weight) else len(weight.raw_data)
        return None if held == needed else f"it holds {held} bytes where its shape needs {needed}"
    try:
        _decode(weight)
    except (ValueError, TypeError, OverflowError):
        return "its values do not fill its shape"
    return None


def _bad_indices(weight: SparseTensorProto) -> str | None:
    try:
        _flat_indices(weight)
    except (ValueError, TypeError):
        return "its sparse indices do not fit its shape"
    return "it is too large to expand" if math.prod(weight.dims) > _DENSE_LIMIT else None


def place_of(tensor: TensorProto) -> Place:
    """Where an external tensor's bytes are. Raises `ModelError` if they could not be found."""
    found = entries(tensor)
    if "unread" in found or "stamp" not in found:
        why = found.get("unread", "its external data was not loaded; pass the model's path")
        raise ModelError(f"Cannot read the weight {tensor.name!r}: {why}.")
    offset, length, field, explicit = (int(found[key]) for key in ("offset", "length", "field", "explicit"))
    return Place(_unescaped(found["location"]), offset, length, found["stamp"], field, explicit)


def check_fresh(place: Place, status: os.stat_result | None = None) -> None:
    """Refuse a file that is no longer the one that was loaded: people re-export over the same path."""
    try:
        fresh = stamp(status or os.stat(place.location)) == place.stamp
    except OSError:
        fresh = False
    if not fresh:
        raise ModelError(
            f"{place.location} was changed or removed after it was loaded. "
            "Load it again: in a notebook, run the cell again."
        )


def element_type(weight: Weight) -> int:
    return (weight.values if isinstance(weight, SparseTensorProto) else weight).data_type


@cache
def _bits(data_type: int) -> int | None:
    try:
        dtype = helper.tensor_dtype_to_np_dtype(data_type)
    except KeyError:
        return None
    # NumPy gives a whole byte to the types that ONNX packs, such as int4 and float4_e2m1fn.
    packed = re.fullmatch(r"(?:u?int|float)([246])(?:_.*)?", dtype.name)
    return int(packed[1]) if packed else 8 * dtype.itemsize


def byte_size(weight: Weight) -> int | None:
    """The bytes that the dense values take, or None when the type or shape is invalid."""
    # A slice is read much faster than it is iterated.
    bits, dims = (
        _bits(element_type(weight)),
        weight.dims[:],
    )
    if bits is None or min(dims, default=0) < 0:
        return None
    return (math.prod(dims) * bits + 7) // 8


def stored_size(weight: Weight) -> int:
    """About the bytes that a weight takes in a file."""
    if isinstance(weight, SparseTensorProto):
        return stored_size(weight.values) + stored_size(weight.indices)
    return byte_size(weight) or 0


def read_bytes(tensor: TensorProto, step: int = 4 * CHUNK) -> Iterator[bytes]:
    """The bytes of a weight on disk, in pieces. Plain reads: a map of a truncated file kills the process."""
    place = place_of(tensor)
    check_fresh(place)
    with open(place.location, "rb") as file:
        file.seek(place.offset)
        for start in range(0, place.length, step):
            data = file.read(min(step, place.length - start))
            check_fresh(place, os.fstat(file.fileno()))
            yield data


def inline(tensor: TensorProto) -> None:
    """Bring a weight back into its proto, as `onnx.load` would have it. Unread ones keep their reference."""
    if not is_external(tensor):
        return
    if "unread" in entries(tensor):
        del tensor.external_data[-1]
        return
    place = place_of(tensor)
    data = b"".join(read_bytes(tensor, max(place.length, 1)))
    if place.field == TensorProto.RAW_DATA_FIELD_NUMBER:
        tensor.raw_data = data
    else:
        tensor.MergeFromString(wire.field(place.field, data))
    del tensor.external_data[:]
    tensor.data_location = TensorProto.DEFAULT
    if not place.explicit:
        tensor.ClearField("data_location")


def chunks(weight: Weight) -> Iterator[np.ndarray]:
    """The flattened values, CHUNK elements at a time, however they are stored."""
    if isinstance(weight, SparseTensorProto):
        yield from _sparse_chunks(weight)
        return
    if not is_external(weight):
        flat = to_array(weight).reshape(-1)
        yield from (flat[start : start + CHUNK] for start in range(0, flat.size, CHUNK))
        return
    _require_readable(weight)
    bits, left = _bits(weight.data_type) or 8, math.prod(weight.dims)
    for data in read_bytes(weight, CHUNK * bits // 8):
        if bits < 8:
            yield _decode(TensorProto(data_type=weight.data_type, dims=[min(left, CHUNK)], raw_data=data))
        else:
            yield np.frombuffer(data, helper.tensor_dtype_to_np_dtype(weight.data_type))
        left -= CHUNK


def _sparse_chunks(weight: SparseTensorProto) -> Iterator[np.ndarray]:
    _require_readable(weight)
    values, indices, size = to_array(weight.values), _flat_indices(weight), math.prod(weight.dims)
    order = np.argsort(indices, kind="stable")
    values, indices = values[order], indices[order]
    for start in range(0, size, CHUNK):
        dense = np.full(min(CHUNK, size - start), "" if values.dtype == object else 0, values.dtype)
        inside = slice(*np.searchsorted(indices, [start, start + CHUNK]))
        dense[indices[inside] - start] = values[inside]
        yield dense


def to_array(weight: Weight) -> np.ndarray:
    """All the values at once; a sparse tensor is made dense."""
    _require_readable(weight)
    if isinstance(weight, TensorProto) and not is_external(weight):
        return _decode(weight)
    empty = np.empty(0, helper.tensor_dtype_to_np_dtype(element_type(weight)))
    return np.concatenate([empty, *chunks(weight)]).reshape(tuple(weight.dims))


def digest(weight: Weight) -> int:
    """A 128-bit hash of type, shape and values, the same however they are stored."""
    hasher = xxhash.xxh3_128(repr((element_type(weight), list(weight.dims))).encode())
    is_plain = (_bits(element_type(weight)) or 0) >= 8 and element_type(weight) != TensorProto.STRING
    if is_plain and isinstance(weight, TensorProto) and (is_external(weight) or weight.HasField("raw_data")):
        _require_readable(weight)
        pieces = read_bytes(weight) if is_external(weight) else iter([weight.raw_data])
        for data in pieces:
            hasher.update(data)
        return hasher.intdigest()
    for chunk in chunks(weight):
        hasher.update(repr(chunk.tolist()).encode() if chunk.dtype == object else chunk.view(np.uint8).data)
    return hasher.intdigest()


def _require_readable(weight: Weight) -> None:
    if why := unread(weight):
        name = (weight.values if isinstance(weight, SparseTensorProto) else weight).name
        raise ModelError(f"Cannot read the weight {name!r}: {why}.")


def _decode(tensor: TensorProto) -> np.ndarray:
    if tensor.data_type == TensorProto.STRING:  # onnx's own reader fails on bytes that are not UTF-8
        texts = [data.decode(errors="surrogateescape") for data in tensor.string_data]
        return np.array(texts, object).reshape(tuple(tensor.dims))
    return numpy_helper.to_array(tensor)


def _flat_indices(weight: SparseTensorProto) -> np.ndarray:
    indices, shape = to_array(weight.indices), tuple(weight.dims)
    if list(weight.values.dims) != list(indices.shape[:1]):
        raise ValueError("one index is needed for each value")
    if indices.ndim == 1:
        indices, shape = indices[:, None], (math.prod(shape),)
    return np.asarray(np.ravel_multi_index(tuple(indices.T), shape))

"""Text that is not UTF-8. Protobuf hands it over as bytes, so it is escaped on load and restored on save."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto

from onnxlab.graph.storage import wire


def escape(model: ModelProto) -> dict[str, bytes]:
    """Make every string in `model` a `str`, in place. Returns the original bytes of those that changed."""
    data = model.SerializeToString()
    try:
        _strict_model().FromString(data)
    except DecodeError:
        pass
    else:
        return {}
    escaped: dict[bytes, str] = {}

    def readable(text: str | bytes) -> bytes:
        if isinstance(text, str):
            return text.encode()
        if text not in escaped:
            name = text.decode(errors="backslashreplace")
            while name.encode() in data or name in escaped.values():  # two names must never become one
                name += "'"
            escaped[text] = name
        return escaped[text].encode()

    _map_strings(model, readable)
    return {name: original for original, name in escaped.items()}


def restore(model: ModelProto, originals: Mapping[str, bytes]) -> None:
    """Undo `escape`, in place."""
    if originals:
        _map_strings(model, lambda text: originals.get(text) or text.encode())


def _map_strings(message: Message, change: Callable[[Any], bytes]) -> None:
    for field, value in message.ListFields():
        items: Any = [value] if isinstance(value, str | bytes | int | float | Message) else value
        if field.type == field.TYPE_MESSAGE:
            for item in items:
                _map_strings(item, change)
        elif field.type == field.TYPE_STRING:  # only the parser accepts bytes that are not UTF-8
            data = b"".join(wire.field(field.number, change(item)) for item in items)
            message.ClearField(field.name)
            message.MergeFromString(data)


@cache
def _strict_model() -> type[Message]:
    """ModelProto under proto3 rules, whose parser checks all text at native speed."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name))

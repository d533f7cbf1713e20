"""Make a model ready to be sent to the worker, with its weights left in their files."""

import os
from collections.abc import Hashable
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import xxhash
from onnx import ModelProto

from onnxlab.graph import Model, walk
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.storage import weights
from onnxlab.runners import foreign_types


class SerializedModel(NamedTuple):
    """A model as an engine gets it: its protobuf, and the folder that its weights' paths start from."""

    model: bytes
    folder: str


class Prepared(NamedTuple):
    """A model that is ready to be sent to the worker."""

    source: SerializedModel
    files: list[weights.Place]  # one place in each file that the weights are read from
    size: int  # bytes, weights included

    @property
    def fingerprint(self) -> Hashable:
        stamps = tuple((place.location, place.stamp) for place in self.files)
        return xxhash.xxh3_128_intdigest(self.source.model), stamps


def prepare(proto: ModelProto) -> Prepared:
    """Point the model's weights at their files by paths from one folder, as engines want them."""
    proto = deepcopy(proto)
    inputs = {value.name for value in proto.graph.input}
    for tensor in proto.graph.initializer:
        # The worker converts such a default to float32, so that NumPy arrays can override it.
        if tensor.name in inputs and tensor.data_type in foreign_types.ELEMENT_TYPES:
            weights.inline(tensor)
    stored = [
        (tensor, weights.place_of(tensor)) for tensor, _ in walk.tensors(proto) if weights.is_external(tensor)
    ]
    files = list({(place.location, place.stamp): place for _, place in stored}.values())
    for place in files:
        weights.check_fresh(place)
    reachable = [place.location for place in files if _is_reachable(place.location, files[0].location)]
    root = os.path.commonpath([os.path.dirname(location) for location in reachable]) if reachable else ""
    paths = {location: os.path.relpath(location, root) for location in reachable}
    for tensor, place in stored:
        if place.location not in paths:
            weights.inline(tensor)
            continue
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value=paths[place.location])
        tensor.external_data.add(key="offset", value=str(place.offset))
        tensor.external_data.add(key="length", value=str(place.length))
    model = proto.SerializeToString()
    return Prepared(
        SerializedModel(model, root), files, len(model) + sum(place.length for _, place in stored)
    )


@once_per_model
def prepared(model: Model) -> Prepared:
    return prepare(model.proto)


def _is_reachable(location: str, first: str) -> bool:
    """Whether the model can name this file. If not, the weights in it travel inside the model.

    No relative path leads to another drive, and protobuf takes no name that is not UTF-8.
    """
    is_text = not any("\ud800" <= character <= "\udfff" for character in location)
    return is_text and Path(location).drive == Path(first).drive

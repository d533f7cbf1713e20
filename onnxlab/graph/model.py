"""A loaded model: the protobuf without its large weights, and an index over it."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, TensorProto, TypeProto, helper

from onnxlab.errors import ModelError
from onnxlab.graph import walk
from onnxlab.graph.ops import checks, ranks, schemas, types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import encoding, external, scratch, weights

FunctionKey = tuple[str, str, str]  # domain, name, overload

_INFERENCE_ROUNDS = 4  # each may find ranks that let the next one go further


@dataclass(frozen=True)
class Origin:
    """What a model and all its edited versions share."""

    name: str = "model"
    originals: Mapping[str, bytes] = field(default_factory=dict)  # of escaped text that was not UTF-8
    shell: GraphProto | FunctionProto | None = None  # set when the caller gave one of these, not a model
    spills: tuple[scratch.File, ...] = ()  # kept alive for the weights that are in them
    file: str | None = None  # the real path that the model was loaded from
    data_files: frozenset[str] = frozenset()  # those that this file names
    other_files: frozenset[str] = frozenset()  # all else that went into it, such as the A of a repair

    @property
    def sources(self) -> frozenset[str]:
        """Every file that the model was made from."""
        return self.data_files.union(self.other_files, filter(None, [self.file]))


class ModelFile(NamedTuple):
    """The file that a model was loaded from, and its stamp at that time."""

    path: Path
    stamp: str
    data: tuple[weights.Place, ...]  # a place in each data file, even one whose weights were inlined


class Model:
    """A model's protobuf, without its large weights, and an index over it that is built on first use.

    It never changes: an edit works on `copy_proto()` and ends in `derive()`.
    So a failed edit leaves nothing behind, and a result's lazy tables describe the model as it was.
    """

    def __init__(self, proto: ModelProto, origin: Origin, file: ModelFile | None = None) -> None:
        self.proto, self.origin, self._file = proto, origin, file
        self.name = origin.name
        self.path = file.path if file else None  # only while the model is exactly that file

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the weights too, since their files may be gone by the time it is read."""
        contents = [b"".join(weights.read_bytes(tensor)) for tensor in _on_disk(self.proto)]
        return _unpickled, (self.proto, replace(self.origin, spills=()), contents)

    def copy_proto(self) -> ModelProto:
        return deepcopy(self.proto)

    def derive(self, proto: ModelProto) -> "Model":
        return Model(proto, self.origin)

    def also_made_from(self, files: Iterable[str]) -> "Model":
        """The same model, which is never saved over one of `files` either, unless that is its own."""
        origin = replace(self.origin, other_files=self.origin.other_files.union(files))
        return Model(self.proto, origin, self._file)

    @cached_property
    def opsets(self) -> dict[str, int]:
        return _opsets(self.proto)

    @cached_property
    def main(self) -> Scope:
        return Scope(self.proto.graph, "", self.opsets, model=self)

    @cached_property
    def functions(self) -> dict[FunctionKey, Scope]:
        """The body of each local function."""
        found = {}
        for function in self.proto.functions:
            key = schemas.domain(function.domain), function.name, function.overload
            path = ".".join(filter(None, key))
            found[key] = Scope(function, path, self.opsets | _opsets(function), model=self)
        return found

    @cached_property
    def scopes(self) -> list[Scope]:
        """The main graph, then its subgraphs, then the functions and theirs."""
        return [scope for top in (self.main, *self.functions.values()) for scope in top.walk()]

    @cached_property
    def nodes(self) -> list[Node]:
        """Those of all scopes."""
        return [node for scope in self.scopes for node in scope.nodes]

    @cached_property
    def names(self) -> set[str]:
        """Every tensor and node name, in any scope."""
        found: set[str] = set()
        for scope in self.scopes:
            found.update(scope.defined, scope.captures, scope.declared, (node.name for node in scope.nodes))
        return found

    @cached_property
    def fed_inputs(self) -> list[str]:
        """The inputs that a caller must feed: those without a default."""
        return [name for name in self.main.inputs if name not in self.main.initializers]

    def constant(self, name: str, scope: Scope | None = None) -> weights.Weight | None:
        """The stored value of a tensor, unless it has none or callers may override it."""
        home = (scope or self.main).home(name)
        if home is None or (weight := home.weights.get(name)) is None:
            return None
        # Before IR version 4 every initializer had to be listed as an input.
        return None if self.proto.ir_version >= 4 and name in home.inputs else weight

    def type_of(self, name: str, scope: Scope | None = None) -> TypeProto | None:
        """A tensor's declared or inferred type. The first call that needs inference runs it."""
        home = (scope or self.main).home(name)
        if home is None:
            return None
        if name not in home.producers and name in home.declared:
            return home.declared[name]
        if (weight := home.weights.get(name)) is not None:
            return helper.make_tensor_type_proto(weights.element_type(weight), weight.dims)
        return self._inferred.get(home.path, home.declared).get(name)

    def shape_of(self, name: str, scope: Scope | None = None) -> types.Shape | None:
        """A tensor's shape, without the names that inference makes up for unknown sizes."""
        shape = types.shape(self.type_of(name, scope))
        return shape if name in self.main.inputs else types.without_made_up_names(shape)

    @cached_property
    def _inferred(self) -> dict[str, dict[str, TypeProto]]:
        """The types of each scope's tensors, by the scope's path."""
        proto = self.sorted_proto()
        for _ in range(_INFERENCE_ROUNDS):
            inferred = self.derive(proto := checks.infer_types(proto))
            if not ranks.declare_missing(inferred.scopes):
                break
        return {scope.path: scope.declared for scope in inferred.scopes}

    def sorted_proto(self) -> ModelProto:
        """A copy with the nodes of every body in topological order."""
        if all(scope.is_sorted for scope in self.scopes):
            return self.copy_proto()
        copy = self.derive(self.copy_proto())
        for scope in reversed(copy.scopes):  # inner bodies first, since a node is copied with its bodies
            if scope.order != scope.nodes:
                nodes = [deepcopy(node.proto) for node in scope.order]
                del scope.proto.node[:]
                scope.proto.node.extend(nodes)
        return copy.proto

    @cached_property
    def problems(self) -> list[str]:
        """Why the model is not valid ONNX; empty when it is."""
        return checks.problems(self.proto, self.scopes)

    @cached_property
    def places(self) -> list[weights.Place]:
        """Where the weights on disk are."""
        return list(map(weights.place_of, _on_disk(self.proto)))

    @cached_property
    def size(self) -> int:
        """Bytes, weights included."""
        if self._file:
            return sum(place.file_size for place in self.files)
        return self.proto.ByteSize() + sum(place.length for place in self.places)

    @cached_property
    def sha256(self) -> str:
        """Of the file followed by its data files; for a model in memory, of its content."""
        hasher = hashlib.sha256()
        for data in self._content():
            hasher.update(data)
        return hasher.hexdigest()

    def is_stale(self) -> bool:
        """Whether a file that the model reads from was changed or removed."""
        try:
            for place in self.files:
                weights.check_fresh(place)
        except ModelError:
            return True
        return False

    def check_current(self) -> None:
        """Refuse to stand for a file that now holds something else, even if all of it is in memory."""
        if self._file is None:
            return
        # The path is followed anew, because a link may have been pointed at another export.
        for place in (weights.Place(str(self._file.path), 0, 0, self._file.stamp), *self._file.data):
            with suppress(OSError):  # A file that is gone contradicts nothing.
                weights.check_fresh(place, os.stat(place.location))

    @cached_property
    def files(self) -> list[weights.Place]:
        """One place in each file that the model reads from, with the stamp that the file had."""
        file = self._file
        own = [weights.Place(os.path.realpath(file.path), 0, 0, file.stamp), *file.data] if file else []
        return list({place.location: place for place in [*own, *self.places]}.values())

    def _content(self) -> Iterator[bytes]:
        if self._file:
            for place in self.files:
                weights.check_fresh(place)
                with open(place.location, "rb") as file:
                    yield from iter(lambda: file.read(weights.CHUNK), b"")
            return
        proto = self.copy_proto()
        for tensor, _ in walk.tensors(proto):
            if weights.is_external(tensor) and not weights.unread(tensor):
                yield from weights.read_bytes(tensor)
                del tensor.external_data[:]
        yield proto.SerializeToString()

    def to_proto(self) -> ModelProto:
        """A whole, independent `ModelProto`, with the weights in it."""
        proto = self.copy_proto()
        for tensor, _ in walk.tensors(proto):
            weights.inline(tensor)
        encoding.restore(proto, self.origin.originals)
        return proto


def _on_disk(proto: ModelProto) -> list[TensorProto]:
    stored = (tensor for tensor, _ in walk.tensors(proto) if weights.is_external(tensor))
    return [tensor for tensor in stored if "unread" not in weights.entries(tensor)]


def _unpickled(proto: ModelProto, origin: Origin, contents: list[bytes]) -> Model:
    """The model gets a temporary file of its own. The one that it came from may go at any time."""
    if not contents:
        return Model(proto, origin)
    spill, places = external.write_temporary(contents)
    for tensor, place in zip(_on_disk(proto), places, strict=True):
        old = weights.place_of(tensor)
        weights.point_at(tensor, place._replace(field=old.field, explicit=old.explicit))
    return Model(proto, replace(origin, spills=(spill,)))


def _opsets(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {schemas.domain(entry.domain): entry.version for entry in proto.opset_import}

"""The state behind a `Graph`: the latest model, and the edits that wait to be applied to it."""

import operator
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from onnx import NodeProto, TensorProto, ValueInfoProto

from onnxlab.errors import ModelError, OptionError
from onnxlab.graph import collector, entries
from onnxlab.graph.editing import edits
from onnxlab.graph.editing.batch import Batch
from onnxlab.graph.entries import Entry
from onnxlab.graph.model import Model
from onnxlab.graph.names import FreshNames, NodeLike, detached, find_nodes, find_scope, find_tensor, listed
from onnxlab.graph.scope import Scope

Target = NodeLike | TensorProto | ValueInfoProto | Entry | int  # what `Graph.replace` can take out


class Editor:
    """`model` applies the waiting edits. The `knowing` methods do so only if those touch the question."""

    def __init__(self, model: Model) -> None:
        self._fresh = FreshNames()
        self._start(model)

    def _start(self, model: Model) -> None:
        self._batch = Batch(model)
        self._entries: list[Entry] | None = None

    @property
    def model(self) -> Model:
        if self._batch:
            with collector.paused():
                self._start(self._batch.apply())
        return self._batch.model

    @property
    def entries(self) -> list[Entry]:
        return self._entries_of(self.model)

    @property
    def places(self) -> list[Entry]:
        """The entries, of which those that a waiting edit has replaced are still the old ones."""
        return self._entries_of(self._batch.model if self._batch.same_places else self.model)

    def _entries_of(self, model: Model) -> list[Entry]:
        if self._entries is None:
            self._entries = entries.entries(model, model.main)
        return self._entries

    def knowing(self, *named: Any) -> Model:
        """A model that is up to date about these nodes and tensors, its interface and its opsets."""
        names = (
            each.output if isinstance(each, NodeProto) else [each] for item in named for each in listed(item)
        )
        outdated = any(
            isinstance(name, str) and name in self._batch.defined for some in names for name in some
        )
        return self.model if outdated else self._batch.model

    def knowing_type(self, name: str) -> Model:
        return self._batch.model if self._stays(name) and self._batch.same_shapes else self.model

    def knowing_constants(self, name: str) -> Model:
        return self._batch.model if self._stays(name) and self._batch.same_constants else self.model

    def _stays(self, name: str) -> bool:
        """Whether the model has this name both before and after the waiting edits."""
        return isinstance(name, str) and name in self._batch.model.names and name not in self._batch.gone

    def producer(self, name: str, path: str | None) -> NodeProto | None:
        if isinstance(name, str) and not path and (new := self._batch.new_producer(name)):
            return new
        node = find_tensor(self.knowing(name), name, path).producers.get(name)
        return detached(node) if node else None

    def consumers(self, name: str, path: str | None) -> list[NodeProto]:
        home = find_tensor(self._batch.model if self._stays(name) else self.model, name, path)
        return self._batch.consumers(home, name)

    def knowing_value(self, name: str) -> Model:
        """A computed value may depend on any edit, but a stored one does not."""
        model = self.knowing(name)
        return model if isinstance(name, str) and name in model.main.weights else self.model

    def fresh_name(self, hint: str) -> str:
        return self._fresh(self._batch.model, hint, also_taken=self._batch.defined)

    def edit(self, change: Callable[..., Model], *arguments: Any) -> None:
        """Swap in `change(model, *arguments)`."""
        try:
            with collector.paused():
                self._start(change(self.model, *arguments))
        except ModelError as error:
            raise ModelError(f"{str(error).rstrip('.')}. The graph was left as it was.") from error

    def set_value(self, name: str, value: Any, path: str | None) -> None:
        model = self._batch.model if self._batch.has_new_value(name) else self.knowing(name)
        home = find_tensor(model, name, path)
        if name in home.weights and self._batch.set_value(home, edits.as_tensor(model, name, home, value)):
            return
        self.edit(edits.set_value, name, find_tensor(self.model, name, path), value)

    def replace(self, old: list[Target], new: list[Any], opsets: Mapping[str, int], path: str | None) -> None:
        new = [each.proto if isinstance(each, Entry) else each for each in new]
        targets = [self._entry(each) if isinstance(each, Integral) else each for each in old]
        model = self.knowing(*(each.name if isinstance(each, Entry) else each for each in targets))
        nodes, sources = _split(model, targets, path)
        if not sources and all(model.opsets.get(domain) == version for domain, version in opsets.items()):
            with collector.paused():
                if self._batch.replace(find_nodes(model, nodes, path), new):
                    return
        model = self.model
        if sources and path is None:
            path = find_tensor(model, sources[0].name).path
        found = find_nodes(model, nodes, path)
        home = found[0].scope if found else find_scope(model, path or "")
        self.edit(edits.replace, home, found, new, opsets, sources)

    def _entry(self, index: Any) -> Entry:
        places = self.places
        if not -len(places) <= index < len(places):
            raise OptionError(f"There is no entry {index}: the graph has {len(places):,}, counted from 0.")
        is_replaced = places[operator.index(index)].name in self._batch.defined
        return (self.entries if is_replaced else places)[operator.index(index)]


def _split(model: Model, targets: list[Any], path: str | None) -> tuple[list[NodeLike], list[Entry]]:
    """The targets that are nodes, and the entries of those that are inputs or initializers."""
    nodes: list[NodeLike] = []
    sources: list[Entry] = []
    for target in targets:
        if isinstance(target, Entry) and target.kind == "output":
            raise OptionError(
                f"{target.name!r} is an output. Replace the node that makes it, or use extract."
            )
        kinds: tuple[str, ...]
        if isinstance(target, Entry):
            name, kinds = target.name, () if target.kind == "node" else (target.kind,)
        elif isinstance(target, TensorProto | ValueInfoProto):
            name, kinds = target.name, ("initializer" if isinstance(target, TensorProto) else "input",)
        else:
            name, kinds = target, _source_kinds(model, target, path)
        if kinds:
            sources += _sources(model, find_tensor(model, name, path), name, kinds)
        else:
            nodes.append(name)
    return nodes, sources


def _source_kinds(model: Model, name: Any, path: str | None) -> tuple[str, ...]:
    """A name means an input or an initializer only if it means no node."""
    scopes = model.scopes if path is None else [find_scope(model, path)]
    if not isinstance(name, str) or any(name in each.producers or name in each.by_name for each in scopes):
        return ()
    return ("input", "initializer", "sparse initializer") if any(name in s.defined for s in scopes) else ()


def _sources(model: Model, scope: Scope, name: str, kinds: tuple[str, ...]) -> list[Entry]:
    found = [entry for entry in entries.entries(model, scope) if entry.name == name and entry.kind in kinds]
    if not found:
        raise OptionError(f"{model.name} has no {kinds[0]} {name!r}.")
    return found

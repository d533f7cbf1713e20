"""Make A's nodes mean the same in B: operator versions, other domains, and functions."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property

from onnx import ModelProto

from onnxlab.errors import ModelError, RewriteError
from onnxlab.graph import Model, Node, walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.editing.upgrade import upgrade
from onnxlab.graph.ops import schemas


class Reconciler:
    """Two models as they are, and when that is needed, with the older one moved to the other's opset."""

    def __init__(self, a: Model, b: Model) -> None:
        # The two must be told apart even when they are one and the same.
        self.a, self.b = _with_own_functions(a.derive(a.proto) if a is b else a, b), b

    @cached_property
    def at_one_version(self) -> tuple[Model, Model]:
        versions = [model.opsets.get("", 1) for model in (self.a, self.b)]
        try:
            a, b = (
                model if version == max(versions) else upgrade(model, max(versions))
                for model, version in zip((self.a, self.b), versions, strict=True)
            )
        except ModelError as error:
            raise RewriteError(
                f"A has opset {versions[0]} and B has opset {versions[1]}, and the older cannot be upgraded: "
                f"{str(error).rstrip('.')}. Export both with one opset."
            ) from error
        return a, b


def fit(nodes: Iterable[Node], host: Model) -> bool:
    """Whether these nodes mean the same under the host's version of the default domain."""
    return all(_means_the_same(node, host.opsets.get("")) for node in _with_inner(nodes) if not node.domain)


def add_needs(proto: ModelProto, donor: Model, nodes: Iterable[Node], more: Mapping[str, int]) -> None:
    """Give a mixture the domains, functions and IR version that the donor's nodes in it need."""
    imported = {schemas.domain(entry.domain): entry.version for entry in proto.opset_import}
    pending, needed = list(_with_inner(nodes)), dict(more)
    functions = {(schemas.domain(each.domain), each.name, each.overload) for each in proto.functions}
    while pending:
        node = pending.pop()
        if node.domain not in imported:
            needed[node.domain] = node.version or 1
        elif not _means_the_same(node, imported[node.domain]):
            raise RewriteError(
                f"A's {node.label} has version {node.version} of its domain, and B uses version "
                f"{imported[node.domain]}. Export both with one version."
            )
        key = node.domain, node.op, node.proto.overload
        if key in donor.functions and key not in functions:
            functions.add(key)
            proto.functions.append(donor.functions[key].proto)  # type: ignore[arg-type]
            pending += _with_inner(donor.functions[key].nodes)
            proto_steps.raise_ir_version(proto, donor.proto.ir_version)
    proto_steps.import_opsets(proto, needed)
    _drop_uncalled(proto)


def _means_the_same(node: Node, version: int | None) -> bool:
    if version is None or version == node.version:
        return True
    own, other = (schemas.schema(node.domain, node.op, each) for each in (node.version, version))
    return (own and own.since_version) == (other and other.since_version)


def _with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from (inner for body in node.bodies.values() for scope in body.walk() for inner in scope.nodes)


def _with_own_functions(a: Model, b: Model) -> Model:
    """A with other names for its functions, if B has different functions of the same names."""
    if all(
        key not in b.functions or b.functions[key].proto == scope.proto for key, scope in a.functions.items()
    ):
        return a
    proto = a.copy_proto()
    taken = {name for _, name, _ in (*a.functions, *b.functions)}
    suffix = next(
        f"_{number}"
        for number in range(1, len(taken) ** 2 + 2)
        if taken.isdisjoint(f"{name}_{number}" for name in taken)
    )
    for node in (node for body in walk.bodies(proto) for node in body.node):
        if (schemas.domain(node.domain), node.op_type, node.overload) in a.functions:
            node.op_type += suffix
    for function in proto.functions:
        function.name += suffix
    return a.derive(proto)


def _drop_uncalled(proto: ModelProto) -> None:
    while proto.functions:
        called = {(node.domain, node.op_type) for body in walk.bodies(proto) for node in body.node}
        kept = [deepcopy(each) for each in proto.functions if (each.domain, each.name) in called]
        if len(kept) == len(proto.functions):
            return
        proto_steps.assign(proto.functions, kept)

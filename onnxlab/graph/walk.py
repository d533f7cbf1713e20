"""Walks over a protobuf that need no index.

Short repeated fields are sliced first, because iterating over one ends in a costly exception.
"""

from collections.abc import Iterator

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

Body = GraphProto | FunctionProto


def subgraphs(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """A node's bodies, each with its attribute's name."""
    for attribute in node.attribute[:]:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            for index, graph in enumerate(attribute.graphs):
                yield f"{attribute.name}[{index}]", graph


def bodies(model: ModelProto) -> Iterator[Body]:
    """The main graph, the functions, and every subgraph in them. A body may be edited when it is yielded."""
    pending: list[Body] = [*reversed(model.functions), model.graph]
    while pending:
        yield (body := pending.pop())
        pending += [graph for node in body.node if node.attribute for _, graph in subgraphs(node)]


def tensors(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether its data may stay on disk, as only dense initializers and Constants may."""
    for body in bodies(model):
        sparse: list[SparseTensorProto] = []
        if isinstance(body, GraphProto):
            yield from ((tensor, True) for tensor in body.initializer)
            sparse += body.sparse_initializer
        for node in body.node:
            for attribute in node.attribute[:]:
                if attribute.HasField("t"):
                    yield attribute.t, node.op_type == "Constant"
                elif attribute.HasField("sparse_tensor"):
                    sparse.append(attribute.sparse_tensor)
                elif attribute.type in (AttributeProto.TENSORS, AttributeProto.SPARSE_TENSORS):
                    yield from ((tensor, False) for tensor in attribute.tensors)
                    sparse += attribute.sparse_tensors
        yield from ((part, False) for tensor in sparse for part in (tensor.values, tensor.indices))

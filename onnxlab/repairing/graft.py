"""Build B with some of its tensors made by A's nodes.

The model is built backwards from B's outputs, and takes only what is asked for. So it holds no unused weight,
and where one restored piece reads another, no converter comes between them.
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TypeProto, helper

from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame import pieces
from onnxlab.blame.converters import Converter
from onnxlab.blame.measuring import capture
from onnxlab.errors import RewriteError
from onnxlab.graph import Model, Node, walk
from onnxlab.graph.analysis import traits
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.names import FreshNames, rename
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.graph.storage import weights
from onnxlab.repairing import opsets
from onnxlab.repairing.parts import CutPoint
from onnxlab.wording import quote


class Tangled(RewriteError):
    """A mixture in which a tensor would depend on itself, because the models work in different orders."""


class Grafter:
    """Makes the mixtures of two models."""

    def __init__(
        self,
        a: Model,
        b: Model,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        cut_points: Sequence[CutPoint],
    ) -> None:
        self._a, self._opsets = a, opsets.Reconciler(a, b)
        self._inputs, self._outputs, self.cut_points = inputs, outputs, cut_points

    def onto(self, b: Model) -> "Grafter":
        """The same for an edited B, whose tensors still mean what they did."""
        if b is self._opsets.b:
            return self
        kept = [each for each in self.cut_points if each.pair.name_b in b.main.producers]
        return Grafter(self._a, b, self._inputs, self._outputs, kept)

    def graft(self, restored: Collection[str]) -> Model:
        """B, with the tensors of A that are named in `restored` computed as A does it."""
        a, b = self._opsets.a, self._opsets.b
        if not restored:
            return b
        mixture = _Mixture(a, b, self._inputs, self.cut_points, set(restored))
        if not opsets.fit(mixture.from_a, b):
            mixture = _Mixture(*self._opsets.at_one_version, self._inputs, self.cut_points, set(restored))
        return mixture.model(self._outputs)


class _Mixture:
    """The nodes and weights of one mixture. A's names get a suffix wherever B uses them too."""

    def __init__(
        self, a: Model, b: Model, inputs: Sequence[Port], cut_points: Sequence[CutPoint], restored: set[str]
    ) -> None:
        self._a, self._b, self._restored = a, b, restored
        self._inputs = {port.a: port.b for port in inputs if port.a}
        self._by_b = {cut_point.pair.name_b: cut_point for cut_point in cut_points}
        self._by_a: dict[str, list[CutPoint]] = {}
        for cut_point in cut_points:
            self._by_a.setdefault(cut_point.pair.name_a, []).append(cut_point)
        self._fresh = FreshNames()
        self._renamed = {name: self._fresh(b, name) for name in sorted(a.names - b.names)}
        self._renamed |= {name: self._fresh(b, name) for name in sorted(a.names & b.names) if name}
        self._converter = Converter(b, self._fresh)
        self._converted: dict[tuple[str, str], str] = {}
        self._nodes: dict[Node, NodeProto] = {}
        self._graph = GraphProto()
        self._stored: set[str] = set()
        self._pending: list[Node] = []
        self._results = {name: self._for_b(name, None) for name in b.main.outputs}
        while self._pending:
            self._rewire(self._pending.pop())

    @property
    def from_a(self) -> list[Node]:
        return [node for node in self._nodes if node.scope is self._a.main]

    def model(self, outputs: Sequence[Port]) -> Model:
        a, b = self._a, self._b
        proto = b.copy_proto()
        graph = proto.graph
        for name in b.main.inputs:  # B's interface stays, with the defaults of inputs that nothing reads.
            if b.constant(name) is None:
                self._take(b, name)
        proto_steps.raise_ir_version(proto, 4)  # Before that, every weight had to be an input too.
        ordered = sorted(self._nodes, key=lambda node: node.index / len(node.scope.nodes))
        self._graph.node.extend([*self._converter.nodes, *(self._nodes[node] for node in ordered)])
        self._finish_names()
        for field in ("node", "initializer", "sparse_initializer"):
            proto_steps.assign(getattr(graph, field), getattr(self._graph, field))
        # What B says about its inner tensors may be just what was wrong with it.
        del graph.value_info[:], graph.quantization_annotation[:]
        names_a = {port.b: port.a for port in outputs}
        for output in graph.output:
            declared = a.main.declared.get(names_a.get(output.name) or "")
            if declared is not None and _shapes_clash(declared, output.type):  # Then B's shape is the fault.
                output.type.tensor_type.shape.CopyFrom(declared.tensor_type.shape)
        opsets.add_needs(proto, a, self.from_a, self._converter.opsets)
        origin = replace(
            b.origin,
            spills=(*a.origin.spills, *b.origin.spills),
            originals={**a.origin.originals, **b.origin.originals},
        )
        return Model(_sorted(Model(proto, origin)), origin)

    def _for_b(self, name: str, consumer: Node | None) -> str:
        """The tensor that a node of B, or an output, gets in place of B's `name`."""
        cut_point = self._by_b.get(name)
        if cut_point is None or cut_point.pair.name_a not in self._restored:
            return self._take(self._b, name)
        # An operator that stays quantized keeps its Q/DQ, by which the runtime knows to run it in integers.
        if consumer and _is_quantized(self._b, consumer) and self._is_dequantized_copy(cut_point):
            return self._take(self._b, name)
        return self._convert("to b", cut_point, self._for_a(cut_point.pair.name_a))

    def _is_dequantized_copy(self, cut_point: CutPoint) -> bool:
        """Whether B's tensor is only an earlier cut point of A's tensor, quantized and dequantized."""
        producers = self._b.main.producers
        producer = producers[cut_point.pair.name_b]
        quantizer = producers.get(producer.input(0)) if producer.op == "DequantizeLinear" else None
        if quantizer is None or quantizer.op != "QuantizeLinear":
            return False
        earlier = self._by_b.get(quantizer.input(0))
        return earlier is not None and earlier.pair.name_a == cut_point.pair.name_a

    def _for_a(self, name: str) -> str:
        """The tensor that a node of A gets in place of A's `name`."""
        if name in self._a.main.inputs and name not in self._a.main.producers:
            return self._input(name)
        if name in self._restored or name not in self._by_a:
            return self._take(self._a, name)
        # The earliest of B's forms is the most precise, but a quantized operator needs the Q after it.
        forms = self._by_a[name]
        cut_point = forms[0]
        if _is_quantized(self._b, self._b.main.producers[cut_point.pair.name_b]):
            cut_point = next((each for each in forms if self._is_dequantized_copy(each)), cut_point)
        return self._convert("to a", cut_point, self._take(self._b, cut_point.pair.name_b))

    def _input(self, name: str) -> str:
        name_b = self._inputs.get(name)
        if name_b is None and name in self._a.main.initializers:
            # Callers may still override a default that both share. Where B's differs, it may be the fault.
            theirs = self._b.main.initializers.get(name) if name in self._b.main.inputs else None
            is_shared = theirs is not None and weights.digest(theirs) == weights.digest(
                self._a.main.initializers[name]
            )
            return name if is_shared else self._take(self._a, name)
        if name_b is None:
            raise RewriteError(f"A's nodes need the input {quote(name)}, which B does not take. Add it to B.")
        dtypes = capture.inferred_dtype(self._a, name), capture.inferred_dtype(self._b, name_b)
        return self._convert("to a", CutPoint(TensorPair(name, name_b), *dtypes), name_b)

    def _convert(self, way: str, cut_point: CutPoint, name: str) -> str:
        if cut_point.dtype_a is None or cut_point.dtype_b is None:
            return name
        if (key := (way, cut_point.pair.name_b)) not in self._converted:
            convert = self._converter.to_a if way == "to a" else self._converter.to_b
            self._converted[key] = convert(cut_point.pair, name, cut_point.dtype_a, cut_point.dtype_b)
        return self._converted[key]

    def _take(self, model: Model, name: str) -> str:
        """Have a model's own node or weight make a tensor, and return its name in the mixture."""
        own = self._renamed[name] if model is self._a else name
        if node := model.main.producers.get(name):
            if node not in self._nodes:
                self._nodes[node] = deepcopy(node.proto)
                self._pending.append(node)
        elif own not in self._stored and (weight := model.main.initializers.get(name)) is not None:
            self._stored.add(own)
            if isinstance(weight, SparseTensorProto):
                self._graph.sparse_initializer.append(weight)
                self._graph.sparse_initializer[-1].values.name = own
            else:
                self._graph.initializer.append(weight)
                self._graph.initializer[-1].name = own
        return own

    def _rewire(self, node: Node) -> None:
        proto = self._nodes[node]
        if node.scope is self._a.main:
            inner = {
                name: self._renamed[name]
                for body in node.bodies.values()
                for scope in body.walk()
                for name in scope.defined
            }
            reads = inner | {name: self._for_a(name) for name in node.reads}
            proto.output[:] = [self._renamed.get(name, "") if name else "" for name in proto.output]
            proto.name = self._renamed[node.name] if node.name else ""
        else:
            reads = {name: self._for_b(name, node) for name in node.reads}
        proto.input[:] = [reads.get(name, name) for name in proto.input]
        for _, body in walk.subgraphs(proto):
            rename(body, reads)

    def _finish_names(self) -> None:
        """Give the outputs B's names, and A's tensors and nodes their own where B's namesakes are gone."""
        graph, interface = self._graph, {*self._b.main.inputs, *self._b.main.outputs}
        kept_b = [node for node in self._nodes if node.scope is self._b.main]
        in_use = (
            {name for node in kept_b for name in node.outputs} | self._stored | self._b.main.defined_inside
        )
        names = {
            own: name for name, own in self._renamed.items() if name not in in_use and name not in interface
        }
        copies: dict[str, str] = {}
        for output, source in self._results.items():
            if source == output:
                continue
            if output in in_use:  # B's node stays for the sake of other consumers.
                names[output] = self._fresh(self._b, output)
            if source in in_use or source in interface or names.get(source) in interface:
                copies[output] = source
            else:
                names[source] = output
        rename(graph, names)
        graph.node.extend(
            helper.make_node("Identity", [names.get(source, source)], [output])
            for output, source in copies.items()
        )
        node_names = {node.name for node in kept_b}
        originals = {own: name for name, own in self._renamed.items() if name not in node_names}
        for node in graph.node:
            if node.name in originals:
                node.name = originals[node.name]


def _is_quantized(model: Model, node: Node) -> bool:
    """Whether a node of a QDQ model reads no other floats than dequantized ones, or has quantized weights."""
    producers = {name: model.main.producers.get(name) for name in node.reads}
    dequantized = {
        name for name, producer in producers.items() if producer and producer.op == "DequantizeLinear"
    }
    if not dequantized or not (node.op in traits.QUANTIZABLE or pieces.is_heavy(node)):
        return False
    dtypes = (capture.inferred_dtype(model, name) for name in producers.keys() - dequantized)
    consumers = (consumer for name in node.outputs for consumer in model.main.consumers.get(name, ()))
    is_requantized = any(consumer.op == "QuantizeLinear" for consumer in consumers)
    return (is_requantized or pieces.is_heavy(node)) and not any(
        dtype is not None and dtype.kind == "f" for dtype in dtypes
    )


def _shapes_clash(a: TypeProto, b: TypeProto) -> bool:
    shape_a, shape_b = types.shape(a), types.shape(b)
    if shape_a is None or shape_b is None:
        return False
    fixed = (
        sizes for sizes in zip(shape_a, shape_b, strict=False) if all(isinstance(size, int) for size in sizes)
    )
    return len(shape_a) != len(shape_b) or any(size_a != size_b for size_a, size_b in fixed)


def _sorted(model: Model) -> ModelProto:
    if model.main.cyclic:
        raise Tangled(f"The two models compute {quote(model.main.cyclic[0].id)} in orders that do not mix.")
    return model.sorted_proto()

"""The ways in which B may compute a quantized layer. Each can read its operands, and be given new ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.ops import operators, packing
from onnxlab.graph.ops.quantization import Quantization, quantization, stored_array
from onnxlab.repairing.requantizing.draft import Draft, Stored
from onnxlab.repairing.requantizing.grids import Coded, Grid

_Value = TypeVar("_Value")


class Operand(NamedTuple):
    node: Node
    position: int

    @property
    def name(self) -> str:
        return self.node.input(self.position)

    @property
    def value(self) -> np.ndarray | None:
        return stored_array(self.node, self.name)


class Form(ABC):
    """One weighted node of B. Its constructor raises `LookupError` if the node is not in this form."""

    stored: Operand  # its weight's integers
    data = ""  # the integers that it reads, if they are quantized statically
    is_dynamic = False  # whether its data is quantized by its own range
    has_channels = True  # whether it can take a scale for each channel
    bias: Operand | None = None  # as int32, at the product of the other two scales; or as floats
    unquantized: str = ""  # its data as floats, if a factor may be put in before they are quantized
    last: Node | None = None  # the node that gives its result as floats, if a term may be added there
    round_trip: Node | None = None  # the DequantizeLinear that ends the quantization of its result

    def __init__(self, model: Model, node: Node) -> None:
        self.model, self.node = model, node
        self.is_conv = operators.family(node.op) == "Conv"
        if node.attributes.get("transA") or not operators.is_nchw(node):
            raise LookupError

    @cached_property
    def grid(self) -> Grid | None:
        """That of its data."""
        return grid_of(self.model, self.data) if self.data else None

    def matrix(self, weight: np.ndarray) -> np.ndarray:
        return as_matrix(weight, self.node)

    def weight(self) -> Coded:
        integers, coding = _needed(self.stored.value), self._coding()
        if integers.dtype not in (np.int8, np.uint8) or coding.block_size or not coding.fits(integers.shape):
            raise LookupError
        if coding.axis is not None and coding.axis % integers.ndim != self._channel_axis:
            raise LookupError
        matrix = self.matrix(integers)
        shape = (len(matrix), 1, -1) if coding.axis is not None else (1, 1, 1)
        return Coded(matrix, coding.scale.reshape(shape), coding.zero_point.reshape(shape))

    @property
    def weight_scale(self) -> np.ndarray:
        return self._coding().scale.reshape(-1)

    def packed(self, weight: Coded, bits: int) -> Sequence[np.ndarray]:
        """The integers, the scale and the zero point as they are stored."""
        dims = self.node.scope.weights[self.stored.name].dims
        if self.is_conv:
            integers = np.moveaxis(weight.integers.swapaxes(1, 2).reshape(dims[0], *dims[2:], dims[1]), -1, 1)
        else:
            integers = weight.integers[0].T if self._channel_axis == 0 else weight.integers[0]
        shape = -1 if weight.scale.size > 1 else ()
        return np.ascontiguousarray(integers), weight.scale.reshape(shape), weight.zero_point.reshape(shape)

    @abstractmethod
    def write_weight(self, draft: Draft, packed: Sequence[Stored], block_size: int, bits: int) -> None: ...

    def write_factor(self, draft: Draft, factor: np.ndarray, grid: Grid) -> None:
        """Give the node a quantizer of its own, with a factor for each term before it."""
        raise NotImplementedError

    def write_outliers(self, draft: Draft, terms: np.ndarray, weight: np.ndarray) -> None:
        """Add the product of some terms of the data, in floats."""
        assert self.last
        stem = f"{self.node.id}_outliers"
        (data,) = draft.add("Gather", [self.unquantized, draft.store(terms, f"{stem}_terms")], stem, axis=-1)
        (product,) = draft.add("MatMul", [data, draft.store(weight, f"{stem}_weight")], f"{stem}_product")
        draft.add_to(self.last, product)

    def write_bias(self, draft: Draft, bias: np.ndarray, scale: np.ndarray) -> None:
        assert self.bias
        if self.has_integer_bias:
            bias = np.rint(bias / scale).clip(-(2**31), 2**31 - 1)
        draft.wire(*self.bias, draft.store(bias.astype(_needed(self.bias.value).dtype), self.bias.name))

    @cached_property
    def has_integer_bias(self) -> bool:
        return self.bias is not None and _needed(self.bias.value).dtype == np.int32

    def real_bias(self) -> np.ndarray:
        assert self.bias
        stored = _needed(self.bias.value)
        if not self.has_integer_bias:
            return stored.astype(np.float64)
        return _needed(quantization(self.model, self.bias.name)).dequantize(stored, np.float64)

    @property
    def _channel_axis(self) -> int:
        return 0 if self.is_conv or self.node.attributes.get("transB") else 1

    def _coding(self) -> Quantization:
        return _needed(quantization(self.model, self.stored.name))

    def _store_all(self, draft: Draft, packed: Sequence[Stored]) -> list[str]:
        hints = (f"{self.stored.name}{suffix}" for suffix in ("", "_scale", "_zero_point"))
        return [draft.store(each, hint) for each, hint in zip(packed, hints, strict=False)]

    def _scaled(self, draft: Draft, factor: np.ndarray) -> str:
        stored = draft.store(factor.astype(np.float32), f"{self.node.id}_smoothing")
        return draft.add("Mul", [self.unquantized, stored], f"{self.unquantized}_smoothed")[0]

    def _bias_after(self, last: Node) -> Operand | None:
        """The stored floats that are added to the result at once."""
        adder = _only_consumer(last, "Add")
        found = Operand(adder, int(adder.input(0) == last.id)) if adder else None
        value = found.value if found else None
        return found if value is not None and value.ndim == 1 and value.dtype == np.float32 else None


class Qdq(Form):
    """A plain operator between DequantizeLinear nodes, which the runtime fuses into an integer one."""

    def __init__(self, model: Model, node: Node) -> None:
        super().__init__(model, node)
        if node.op not in ("MatMul", "Gemm", "Conv"):
            raise LookupError
        dequantizer = _needed(_producer(node, 1, "DequantizeLinear"))
        if _needed(Operand(dequantizer, 1).value).dtype != np.float32:
            raise LookupError
        self.stored, self.has_channels = Operand(dequantizer, 0), model.opsets[""] >= 13
        if bias := _producer(node, 2, "DequantizeLinear"):
            self.bias = Operand(bias, 0)
            if not self.has_integer_bias:
                self.bias = None
        elif Operand(node, 2).value is not None:
            self.bias = Operand(node, 2)
        if before := _producer(node, 0, "DequantizeLinear"):
            self.data, quantizer = before.input(0), _producer(before, 0, "QuantizeLinear")
            source = node.scope.producers.get(quantizer.input(0)) if quantizer else None
            # A second consumer would keep a quantized layer before it from being fused.
            if quantizer and not self.is_conv and not (source and _is_weighted(source)):
                self.unquantized = quantizer.input(0)
        self.last = node if node.op == "MatMul" else None
        after = _only_consumer(node, "QuantizeLinear")
        end = _only_consumer(after, "DequantizeLinear") if after and not self.is_conv else None
        if end and not any(map(_is_weighted, node.scope.consumers.get(end.id, ()))):
            self.round_trip = end

    def write_weight(self, draft: Draft, packed: Sequence[Stored], block_size: int, bits: int) -> None:
        self._dequantize(
            draft, 1, self._store_all(draft, packed), self._channel_axis if packed[1].tensor.dims else None
        )

    def write_factor(self, draft: Draft, factor: np.ndarray, grid: Grid) -> None:
        scaled = self._scaled(draft, factor)
        parameters = store_grid(draft, grid, scaled)
        (integers,) = draft.add("QuantizeLinear", [scaled, *parameters], f"{scaled}_quantized")
        self._dequantize(draft, 0, [integers, *parameters], None)

    def write_bias(self, draft: Draft, bias: np.ndarray, scale: np.ndarray) -> None:
        if not self.has_integer_bias:
            return super().write_bias(draft, bias, scale)
        assert self.bias
        integers = np.rint(bias / scale).clip(-(2**31), 2**31 - 1).astype(np.int32)
        scale = scale.reshape(-1 if scale.size > 1 else ()).astype(np.float32)
        names = [draft.store(integers, self.bias.name), draft.store(scale, f"{self.bias.name}_scale")]
        return self._dequantize(draft, 2, names, -1 if scale.ndim else None)

    def _dequantize(self, draft: Draft, position: int, inputs: list[str], axis: int | None) -> None:
        (made,) = draft.add("DequantizeLinear", inputs, f"{inputs[0]}_dequantized", axis=axis)
        draft.wire(self.node, position, made)


class Dynamic(Form):
    """MatMulInteger or ConvInteger after a DynamicQuantizeLinear, with a Cast and a Mul to rescale it."""

    is_dynamic = True

    def __init__(self, model: Model, node: Node) -> None:
        super().__init__(model, node)
        if not traits.has(node.op, Trait.ACCUMULATES):
            raise LookupError
        quantizer = _needed(_producer(node, 0, "DynamicQuantizeLinear"))
        cast = _needed(_only_consumer(node, "Cast"))
        rescaling = _needed(_only_consumer(cast, "Mul"))
        self._scales = Operand(rescaling, int(rescaling.input(0) == cast.id))
        both = _needed(_producer(*self._scales, "Mul"))
        self._data_scale, self.stored = quantizer.outputs[1], Operand(node, 1)
        if self._data_scale not in both.inputs:
            raise LookupError
        self.unquantized = "" if self.is_conv else quantizer.input(0)
        self.bias, self.last = None if self.is_conv else self._bias_after(rescaling), rescaling

    def packed(self, weight: Coded, bits: int) -> Sequence[np.ndarray]:
        integers, scale, zero_point = super().packed(weight, bits)
        if self.is_conv and scale.ndim:
            scale = scale.reshape(-1, *[1] * (integers.ndim - 2))
        return integers, scale, zero_point.reshape(-1)[0, ...] if self.is_conv else zero_point

    def write_weight(self, draft: Draft, packed: Sequence[Stored], block_size: int, bits: int) -> None:
        integers, scale, zero_point = self._store_all(draft, packed)
        draft.wire(self.node, 1, integers)
        draft.wire(self.node, 3, zero_point)
        draft.wire(*self._scales, draft.add("Mul", [self._data_scale, scale], self._scales.name)[0])

    def write_factor(self, draft: Draft, factor: np.ndarray, grid: Grid) -> None:
        scaled = self._scaled(draft, factor)
        hints = (f"{scaled}_{part}" for part in ("quantized", "scale", "zero_point"))
        integers, scale, zero_point = draft.add("DynamicQuantizeLinear", [scaled], *hints)
        draft.wire(self.node, 0, integers)
        draft.wire(self.node, 2, zero_point)
        draft.producer(draft.node(self._scales.node).input[self._scales.position]).input[0] = scale


class Fused(Form):
    """An operator that takes its scales itself, such as QLinearConv."""

    def __init__(self, model: Model, node: Node) -> None:
        super().__init__(model, node)
        slots = operators.quantized_operands(node)
        if operators.family(node.op) not in ("MatMul", "Conv") or len(slots) < 2 or slots[1].scale is None:
            raise LookupError
        self._slots, self.stored = slots[1], Operand(node, slots[1].data)
        self.is_dynamic = slots[0].scale is None or Operand(node, slots[0].scale).value is None
        self.data = "" if self.is_dynamic else node.input(slots[0].data)
        if len(slots) > 2 and Operand(node, slots[2].data).value is not None:
            self.bias = Operand(node, slots[2].data)

    def write_weight(self, draft: Draft, packed: Sequence[Stored], block_size: int, bits: int) -> None:
        for position, name in zip(self._slots, self._store_all(draft, packed), strict=True):
            draft.wire(self.node, _needed(position), name)


class Blocked(Form):
    """MatMulNBits, whose data stays in floats."""

    def __init__(self, model: Model, node: Node) -> None:
        super().__init__(model, node)
        self.stored, self.bits = Operand(node, 1), node.attributes.get("bits", 4)
        zero_point = Operand(node, 3).value
        if node.op != "MatMulNBits" or (zero_point is not None and zero_point.dtype != np.uint8):
            raise LookupError
        self.is_symmetric = zero_point is None

    def weight(self) -> Coded:
        integers, (scale, zero_point, _, size) = _needed(packing.unpack(self.node, self.stored.name))
        return Coded(integers.T[None].astype(np.uint8), scale.T[None], zero_point.T[None], size)

    def packed(self, weight: Coded, bits: int) -> Sequence[np.ndarray]:
        integers = np.pad(weight.integers[0].T, [(0, 0), (0, -weight.integers.shape[1] % weight.block_size)])
        blocks = packing.pack(integers, bits).reshape(len(integers), weight.scale.shape[1], -1)
        scale = np.ascontiguousarray(weight.scale[0].T, _needed(Operand(self.node, 2).value).dtype)
        return [blocks, scale, *([] if self.is_symmetric else [packing.pack(weight.zero_point[0].T, bits)])]

    def write_weight(self, draft: Draft, packed: Sequence[Stored], block_size: int, bits: int) -> None:
        for position, name in enumerate(self._store_all(draft, packed), 1):
            draft.wire(self.node, position, name)
        draft.set(self.node, block_size=block_size, bits=bits)


def form_of(model: Model, node: Node) -> Form | None:
    for kind in (Blocked, Dynamic, Fused, Qdq):
        try:
            return kind(model, node)
        except LookupError:
            continue
    return None


def as_matrix(weight: np.ndarray, node: Node) -> np.ndarray:
    """A node's weight as [groups, terms, channels]. A kernel's terms have the input channels innermost."""
    if operators.family(node.op) == "Conv":
        groups = node.attributes.get("group", 1)
        return np.moveaxis(weight, 1, -1).reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    if weight.ndim != 2:
        raise LookupError
    return (weight.T if node.attributes.get("transB") else weight)[None]


def grid_of(model: Model, name: str) -> Grid | None:
    """Of an activation's integers, if they have one scale and a stored zero point."""
    for node in model.main.consumers.get(name, ()):
        for data, scale, zero_point in operators.quantized_operands(node):
            if node.input(data) == name:
                step, zero = (stored_array(node, node.input(each)) for each in (scale, zero_point))
                is_plain = step is not None and step.size == 1 and step.dtype == np.float32
                if step is not None and is_plain and zero is not None and zero.dtype.kind in "iu":
                    return Grid(step.item(), zero.item(), zero.dtype)
    return None


def store_grid(draft: Draft, grid: Grid, name: str) -> list[str]:
    return [
        draft.store(np.array(grid.scale, np.float32), f"{name}_scale"),
        draft.store(np.array(grid.zero_point, grid.dtype), f"{name}_zero_point"),
    ]


def _needed(value: _Value | None) -> _Value:
    if value is None:
        raise LookupError
    return value


def _producer(node: Node, position: int, op: str) -> Node | None:
    found = node.scope.producers.get(node.input(position))
    return found if found and found.op == op else None


def _only_consumer(node: Node, op: str) -> Node | None:
    consumers = node.scope.consumers.get(node.id, [])
    is_only = len(consumers) == 1 and consumers[0].op == op and node.id not in node.scope.outputs
    return consumers[0] if is_only else None


def _is_weighted(node: Node) -> bool:
    return traits.has(node.op, Trait.WEIGHTED)

"""The inputs of a decoder that follow from its tokens: the mask, the positions and a few switches."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxlab.graph import Model
from onnxlab.graph.analysis import uses
from onnxlab.graph.ops import types
from onnxlab.inputs import constraints, masks, ports
from onnxlab.metrics import elements

# `slots` are the places in the cache, which count padding, and `length` is how many are taken. The `switch`
# says whether there is a cache yet. A `tag`, such as a token's type, goes on as the prompt ended.
Role = Literal["tokens", "mask", "positions", "slots", "length", "switch", "kept_logits", "tag"]

_TOKENS = re.compile(r"(decoder_)?input_ids|tokens?|ids|idx")
_LENGTH = re.compile(r"past_(seq(uence)?_)?len(gth)?|start_pos|offset|cache_len(gth)?")
_POSITIONS = re.compile(r"position|(^|_)pos($|_)")


class Driven(NamedTuple):
    """An input that the driver makes."""

    name: str
    dtype: np.dtype
    shape: types.Shape | None

    @property
    def fixed_length(self) -> int | None:
        return self.shape[-1] if self.shape and isinstance(self.shape[-1], int) else None


class Text(NamedTuple):
    """Rows of tokens, padded on the left. The mask also spans what a given cache holds before them."""

    ids: np.ndarray
    mask: np.ndarray

    @classmethod
    def left_padded(cls, ids: np.ndarray, mask: np.ndarray) -> "Text":
        """The next token must follow each row's last one."""
        past = mask.shape[1] - ids.shape[1]
        own = mask[:, past:] != 0
        shifts = own[:, ::-1].argmax(axis=1)[:, None]
        order = (np.arange(ids.shape[1]) - shifts) % ids.shape[1]
        moved = np.take_along_axis(own, order, 1)
        return cls(np.take_along_axis(ids, order, 1), np.concatenate([mask[:, :past] != 0, moved], 1))

    def then(self, tokens: np.ndarray) -> "Text":
        ones = np.ones(tokens.shape, bool)
        return Text(np.concatenate([self.ids, tokens], 1), np.concatenate([self.mask, ones], 1))

    @property
    def is_padded(self) -> bool:
        return not self.mask.all()


class Decoder(NamedTuple):
    """How a model reads tokens and scores the next one."""

    inputs: Mapping[Role, Driven]
    logits: str
    pads_right: bool  # whether it reads only a length from its mask, as GroupQueryAttention does

    @property
    def tokens(self) -> str:
        return self.inputs["tokens"].name

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.inputs.values()]

    @property
    def reads_singly(self) -> bool:
        """Whether it takes one token a call."""
        return self.inputs["tokens"].fixed_length == 1

    def feed(self, text: Text, start: int, stop: int, tag: int = 0) -> tuple[dict[str, Any], np.ndarray]:
        """The feed that reads the tokens from `start` up to `stop`, and where each row's last is."""
        past = text.mask.shape[1] - text.ids.shape[1] + start
        ids, mask = text.ids[:, start:stop], text.mask[:, : past + stop - start]
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, past:]
        last = np.full(len(ids), stop - start - 1)
        if self.pads_right:
            order = np.argsort(~mask[:, past:], axis=1, kind="stable")
            ids, positions = (np.take_along_axis(each, order, 1) for each in (ids, positions))
            last, mask = np.maximum(mask[:, past:].sum(axis=1) - 1, 0), np.sort(mask, axis=1)[:, ::-1]
        if "mask" in self.inputs and (room := self.inputs["mask"].fixed_length):  # The cache has one size.
            mask = np.pad(mask, ((0, 0), (0, max(room - mask.shape[1], 0))))
        values: dict[Role, Any] = {
            "tokens": ids,
            "mask": mask,
            "positions": positions,
            "slots": np.arange(past, past + stop - start),
            "tag": np.full(ids.shape, tag),
        }
        singles: dict[Role, Any] = {
            "length": past,
            "switch": past > 0,
            "kept_logits": ids.shape[1] - last.min(),
        }
        values |= {
            role: np.full([1] * len(self.inputs[role].shape or ()), singles[role])
            for role in singles
            if role in self.inputs
        }
        feed = {each.name: values[role].astype(each.dtype, order="C") for role, each in self.inputs.items()}
        return feed, last - ids.shape[1]


def find(model: Model, state: Mapping[str, str]) -> Decoder | None:
    """None if the model takes no tokens, or gives no scores. `state` maps outputs to inputs."""
    inputs = {name: _driven(model, name) for name in model.fed_inputs if name not in state.values()}
    tokens, logits = _tokens(model, inputs.values()), _logits(model, state)
    if tokens is None or logits is None:
        return None
    # A whole translator also takes the source's tokens and mask, which stay as they are.
    prefix = "decoder_" if tokens.name.startswith("decoder_") and "input_ids" in inputs else ""
    roles: dict[Role, Driven] = {"tokens": tokens}
    for each in inputs.values():
        if (
            each is not tokens
            and each.name.startswith(prefix)
            and (role := _role(model, each, inputs, tokens))
        ):
            roles.setdefault(role, each)
    return Decoder(roles, logits, pads_right="mask" in roles and reads_only_a_length(model))


def reads_only_a_length(model: Model) -> bool:
    """Whether its attention takes the number of tokens in place of a mask."""
    return any(node.op == "GroupQueryAttention" for node in model.nodes)


def _driven(model: Model, name: str) -> Driven:
    type_ = ports.input_type(model, name)
    return Driven(name, ports.dtype_of(type_), types.shape(type_))


def _tokens(model: Model, inputs: Collection[Driven]) -> Driven | None:
    """The rows of integers that are named so, or else those that index the largest table."""

    def table(each: Driven) -> int:
        rows = (bound.high for bound in constraints.bounds(model, each.name) if bound.kind == "index")
        return max((size for size in rows if isinstance(size, int)), default=0)

    rows = [each for each in inputs if elements.kind(each.dtype) == "int" and len(each.shape or "  ") == 2]
    if named := [each for each in rows if _TOKENS.fullmatch(each.name)]:
        return max(named, key=lambda each: each.name.startswith("decoder_"))
    rows = [each for each in rows if not _POSITIONS.search(each.name) and table(each)]
    return max(rows, key=table, default=None)


def _logits(model: Model, state: Collection[str]) -> str | None:
    """The output that is named so, or else the one with the most scores."""

    def scores(name: str) -> float:
        type_ = model.type_of(name)
        shape = types.shape(type_)
        if type_ is None or shape is None:
            return 1
        if elements.kind(ports.dtype_of(type_)) != "float" or len(shape) not in (2, 3):
            return 0
        return shape[-1] if isinstance(shape[-1], int) else 1

    outputs = [name for name in model.main.outputs if name not in state]
    return "logits" if "logits" in outputs else max(filter(scores, outputs), key=scores, default=None)


def _role(model: Model, each: Driven, inputs: Mapping[str, Driven], tokens: Driven) -> Role | None:
    name, kind, rank = each.name.lower(), elements.kind(each.dtype), len(each.shape or ())
    is_single = each.shape is not None and all(size == 1 for size in each.shape)
    if kind == "bool" and is_single and rank < 2:
        is_condition = any(use.is_(("If", 0)) for use in uses.of_input(model, each.name))
        return "switch" if "cache" in name or is_condition else None
    if rank == 2 and ("mask" in name or masks.is_mask(model, each.name, kind)):
        # An encoder's mask has the length of the encoder's states.
        lengths = {
            size for other in inputs.values() if len(other.shape or ()) > 2 for size in other.shape or ()
        }
        length = each.shape and each.shape[-1]
        return None if "encoder" in name or (isinstance(length, str) and length in lengths) else "mask"
    if kind != "int":
        return None
    if name.endswith("logits_to_keep"):
        return "kept_logits"
    if _LENGTH.fullmatch(name) and is_single:
        return "length"
    if _POSITIONS.search(name) or (rank and constraints.is_position(model, each.name)):
        return {0: "length", 1: "slots", 2: "positions"}.get(rank)  # type: ignore[return-value]
    if each.shape != tokens.shape:
        return None
    # A table of learnt positions has many rows, and one of token types a few.
    rows = (bound.high for bound in constraints.bounds(model, each.name) if bound.kind == "index")
    return "positions" if any(isinstance(size, int) and size > 16 for size in rows) else "tag"

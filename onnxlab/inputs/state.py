"""Which of a model's outputs feed which of its inputs in the next call, and how that state starts.

Names come first, because they say what the author meant: the graph of a model that swaps a key and a value
would wire it so that the fault is undone. Then comes the graph, and last the shapes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.analysis.uses import Use
from onnxlab.graph.ops import types
from onnxlab.inputs import ports
from onnxlab.metrics import elements
from onnxlab.wording import quoted

Wiring = dict[str, str]  # the input that each output feeds

_TIMES = {"past", "present", "prev", "previous", "old", "new", "next", "updated", "init", "initial", "final"}
_ENDS = {"in", "input", "inputs", "out", "output", "outputs"}
_STATE_WORDS = re.compile(r"state|cache|hidden|mem|key|value|context|buf|^[hc]\d*$")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


class Link(NamedTuple):
    """One tensor of the state."""

    output: str
    input: str
    dtype: np.dtype
    shape: types.Shape | None  # that the input declares
    axis: int | None  # along which the graph appends to it

    def start(self, rows: int, sizes: Mapping[str, int]) -> np.ndarray:
        """Zeros, with no length yet. `sizes` holds the dimensions that the other inputs have settled."""
        if self.shape is None:
            raise OptionError(
                f"The state {self.input!r} has no declared shape. Give its first value in inputs."
            )
        shape = [sizes.get(size) if isinstance(size, str) else size for size in self.shape]
        if self.axis is not None and not isinstance(self.shape[self.axis], int):
            shape[self.axis] = 0
        if None in shape and not any(size in sizes for size in self.shape):
            shape[shape.index(None)] = rows
        return np.zeros([size or 0 for size in shape], self.dtype)


def links(model: Model, wiring: Wiring) -> tuple[Link, ...]:
    def link(output: str, name: str) -> Link:
        type_ = ports.input_type(model, name)
        return Link(output, name, ports.dtype_of(type_), types.shape(type_), _growing_axis(model, name))

    return tuple(link(*each) for each in wiring.items())


def given(model: Model, state: Mapping[str, str]) -> Wiring:
    """The entries of the user's `state` that fit this model. A `*` stands for the same text on both sides."""
    wiring = {}
    for pattern, target in state.items():
        form = re.compile(re.escape(pattern).replace(r"\*", "(.*)", 1), re.DOTALL)
        for output in model.main.outputs:
            found = form.fullmatch(output)
            if found and (name := target.replace("*", "".join(found.groups()), 1)) in model.main.inputs:
                wiring[output] = name
    return wiring


def by_names(model: Model) -> Wiring:
    """The outputs whose names are those of inputs, but for words such as "new" and "past"."""
    by_stem: dict[str, list[str]] = {}
    for name in model.fed_inputs:
        by_stem.setdefault(_stem(name), []).append(name)
    claims: dict[str, list[str]] = {}
    for output in model.main.outputs:
        stem, is_timed = _stem(output), not _TIMES.isdisjoint(_words(output))
        # torch calls an LSTM's last state `hn` or `h_n`, and its first `h0`.
        stems = [stem, stem[:-1], f"{stem[:-1]}0"] if stem.endswith("n") else [stem]
        names = (
            name for each in stems if is_timed or each.strip("0123456789") for name in by_stem.get(each, ())
        )
        if len(fitting := [name for name in names if name != output and _fits(model, output, name)]) == 1:
            claims.setdefault(fitting[0], []).append(output)
    # The first input is the data, as in `in_audio` and `out_audio`, unless its name says that it is state.
    for name in model.fed_inputs[:1]:
        if len(model.fed_inputs) == 1 or not (_STATE_WORDS.search(_stem(name)) or _TIMES & {*_words(name)}):
            claims.pop(name, None)
    return {outputs[0]: name for name, outputs in claims.items() if len(outputs) == 1}


def by_graph(model: Model, inputs: Sequence[str], may_append: bool) -> Wiring:
    """The outputs that an operator makes as the next version of one of these inputs."""
    successors = {name: list(_successors(model, name, may_append)) for name in inputs}
    return {
        found[0]: name
        for name, found in successors.items()
        if len(found) == 1 and _fits(model, found[0], name)
    }


def by_shapes(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> Wiring:
    """The state among these inputs: each that only one output could feed. Ambiguity is an error."""
    fitting = {name: found for name in inputs if (found := feeders(model, name, outputs))}
    guess = _in_order(fitting)
    if any(len(each) > 1 for each in fitting.values()) or len(guess) < len(fitting):
        raise ambiguous(fitting, {})
    return guess


def feeders(model: Model, name: str, outputs: Sequence[str]) -> list[str]:
    """The outputs that depend on an input of floats, and could take its place."""
    if elements.kind(ports.dtype_of(ports.input_type(model, name))) != "float":
        return []
    dependents = flow.downstream(model, [(model.main, name)])
    return [each for each in outputs if (model.main, each) in dependents and _fits(model, each, name)]


def ambiguous(fitting: Mapping[str, Sequence[str]], known: Wiring) -> OptionError:
    """`fitting` holds the outputs that could feed each input."""
    name = max(fitting, key=lambda each: len(fitting[each]))
    return OptionError(
        f"It is unclear which outputs are fed back: the input {name!r} could take {quoted(fitting[name])}. "
        f"Say which output feeds which input, such as state={known | _in_order(fitting)}."
    )


def _in_order(fitting: Mapping[str, Sequence[str]]) -> Wiring:
    """Exporters put the state last among the outputs, in the order of the inputs."""
    wiring: Wiring = {}
    for name in reversed(list(fitting)):
        if free := [output for output in fitting[name] if output not in wiring]:
            wiring[free[-1]] = name
    return dict(reversed(wiring.items()))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(re.sub("key_?values", "", name))]


def _stem(name: str) -> str:
    """A name without the words that say which call it belongs to."""
    kept = " ".join(word for word in _words(name) if word not in _TIMES | _ENDS)
    return re.sub(r"(?<!\d) | (?!\d)", "", kept)


def _fits(model: Model, output: str, name: str) -> bool:
    """Whether the output could be fed to the input."""
    made, wanted = model.main.declared.get(output), ports.input_type(model, name)
    if not wanted.HasField("tensor_type"):
        return False
    if made is None or not types.element_type(made):
        made = model.type_of(output)
    if made is None or not types.element_type(made):
        return True
    is_same_kind = elements.kind(ports.dtype_of(made)) == elements.kind(ports.dtype_of(wanted))
    return is_same_kind and not types.shapes_clash(types.shape(made), types.shape(wanted))


def _successors(model: Model, name: str, may_append: bool) -> Iterator[str]:
    """The outputs that the graph makes as the next version of an input."""
    for use in _direct_uses(model, [(model.main, name)]):
        node = use.node
        if use.is_in(traits.CACHE_OPERANDS):
            result = 1 + traits.CACHE_OPERANDS[node.label].index(use.position)
        elif use.is_in(traits.RECURRENT_OPERANDS):
            result = 1 + traits.RECURRENT_OPERANDS[node.label].index(use.position)
        elif may_append and use.is_(("Concat", 0)):
            result = 0
        else:
            continue
        made = [(node.scope, each) for each in node.outputs[result : result + 1]]
        copies = [each.node for each in _direct_uses(model, made) if _keeps(each)]
        for value in (*made, *flow.results(copies)):
            for scope, output in (value, *flow.returned_as(model, value)):
                if scope is model.main and output in model.main.outputs:
                    yield output


def _keeps(use: Use) -> bool:
    return use.position == 0 and traits.has(use.node.op, Trait.CONVERTS)


def _direct_uses(model: Model, values: Sequence[flow.Value]) -> Iterator[Use]:
    """What reads these tensors as they are, or in another float type."""
    pending = list(values)
    while pending:
        for node, position in uses.consumers(model, *pending.pop()):
            yield (use := Use(node, position))
            pending += flow.results([node]) if _keeps(use) else []


def _growing_axis(model: Model, name: str) -> int | None:
    rank = len(types.shape(ports.input_type(model, name)) or ())
    for use in _direct_uses(model, [(model.main, name)]) if rank else ():
        if use.is_in(traits.CACHE_OPERANDS):
            return rank - 2
        if use.is_(("Concat", 0)):
            return use.node.attributes.get("axis", 0) % rank
    return None

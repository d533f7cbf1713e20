"""How each side of a comparison goes from one call to the next."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.ports import Port, pair_names
from onnxlab.inputs import decoder, state
from onnxlab.inputs.decoder import Decoder
from onnxlab.inputs.state import Link, Wiring
from onnxlab.runners.process.state import Carry
from onnxlab.wording import quoted

Steps = int | bool | None  # how many tokens to generate; True for a stream


class Interface(NamedTuple):
    """What one model feeds back, and how it reads tokens if it is a decoder."""

    links: tuple[Link, ...]
    decoder: Decoder | None

    @property
    def wiring(self) -> Wiring:
        return {link.output: link.input for link in self.links}

    @property
    def carry(self) -> Carry:
        return Carry(self.wiring, self.decoder is not None and "switch" in self.decoder.inputs)

    @property
    def driven(self) -> list[str]:
        """The inputs that follow from the others, and so are never generated."""
        following = (
            [name for name in self.decoder.names if name != self.decoder.tokens] if self.decoder else []
        )
        return [*following, *self.wiring.values()]


class Interfaces(NamedTuple):
    a: Interface
    b: Interface

    def of(self, letter: Literal["A", "B"]) -> Interface:
        return self.a if letter == "A" else self.b

    @property
    def takes_no_padding(self) -> bool:
        """After a cache, GroupQueryAttention takes several tokens only in one row, without padding."""
        return any(each.links and each.decoder and each.decoder.pads_right for each in self)

    @property
    def has_state(self) -> bool:
        return bool(self.a.links or self.b.links)

    def is_state(self, output: Port) -> bool:
        """An export without a cache may still return one, under the names that the other side feeds back."""
        return any(link.output in (output.a, output.b) for each in self for link in each.links)

    def is_driven(self, port: Port) -> bool:
        return port.a in self.a.driven or port.b in self.b.driven

    def ports(self, a: Model, b: Model, names: Mapping[str, str]) -> tuple[list[Port], list[Port]]:
        """The inputs and outputs, paired so that state meets only state, and a mask only a mask."""
        if self.a.decoder and self.b.decoder:
            names = {self.a.decoder.logits: self.b.decoder.logits, **names}
        in_a, in_b = (
            {role: driven.name for role, driven in each.decoder.inputs.items()} if each.decoder else {}
            for each in self
        )
        inputs = [Port(in_a.get(role), in_b.get(role)) for role in in_a | in_b]
        others = (
            [name for name in model.fed_inputs if name not in (*each.driven, *roles.values())]
            for model, each, roles in zip((a, b), self, (in_a, in_b), strict=True)
        )
        results = (
            [name for name in model.main.outputs if not self.is_state(Port(name, name))] for model in (a, b)
        )
        inputs += pair_names(next(others), next(others), names)
        inputs += pair_names(list(self.a.wiring.values()), list(self.b.wiring.values()), names)
        outputs = pair_names(next(results), next(results), names)
        return inputs, outputs + pair_names(list(self.a.wiring), list(self.b.wiring), names)


STATELESS = Interfaces(Interface((), None), Interface((), None))


def find(
    a: Model,
    b: Model,
    ports: tuple[Sequence[Port], Sequence[Port]],
    steps: Steps,
    given: Mapping[str, str] | None,
) -> Interfaces:
    """`ports` are the paired inputs and outputs, and `given` is the user's `state`."""
    for entry in (given or {}).items():
        if not any(state.given(model, dict([entry])) for model in (a, b)):
            raise OptionError(
                f"state feeds {entry[0]!r} to {entry[1]!r}, but those are not an output and an input. The "
                f"outputs are {quoted(a.main.outputs)}, and the inputs {quoted(a.fed_inputs)}."
            )
    if given is not None and len(set(given.values())) < len(given):
        raise OptionError("state feeds two outputs to one input. Give each input one output.")
    in_a = _wiring(a, steps, given, {})
    in_b = in_a if b is a else _wiring(b, steps, given, _translated(in_a, *ports))
    # A stream may also consist of tokens, but then all that goes with them is the user's to give.
    reads_tokens = steps is not True and bool(steps or in_a or in_b)
    found = Interfaces(
        *(
            Interface(state.links(model, wiring), decoder.find(model, wiring) if reads_tokens else None)
            for model, wiring in ((a, in_a), (b, in_b))
        )
    )
    if steps is True and not found.has_state:
        raise OptionError(
            f"steps=True needs state, but no output of {quoted(a.main.outputs)} is known to feed an input of "
            f"{quoted(a.fed_inputs)}. Say which does, with state={{output: input}}."
        )
    if steps and steps is not True and not (found.a.decoder and found.b.decoder):
        model = b if found.a.decoder else a
        raise OptionError(
            f"steps={steps} generates tokens, but {model.name} takes no rows of token ids, or gives no "
            f"scores for them: it has {quoted(model.fed_inputs)} and {quoted(model.main.outputs)}. "
            "For a stream, pass steps=True, with a sample in inputs for each step."
        )
    return found


def _wiring(model: Model, steps: Steps, given: Mapping[str, str] | None, like_a: Wiring) -> Wiring:
    """Where its names say nothing, B is wired as A is, since that is how it would be used in A's place."""
    if given == {}:
        return {}
    wiring = _merged(state.given(model, given or {}), state.by_names(model), like_a)
    reader = decoder.find(model, wiring) if steps is not True and len(model.main.outputs) > 1 else None
    free = [name for name in model.fed_inputs if not reader or name not in reader.names]
    if len(model.fed_inputs) > 1:
        wiring = _merged(wiring, state.by_graph(model, free, may_append=bool(reader or steps)))
    if not steps:  # Nobody has said that there is state. If all outputs seem to be, it is the data.
        return wiring if given or len(wiring) < len(model.main.outputs) else {}
    if wiring:
        return wiring
    # The first input is the data, and so is an encoder's output.
    inputs = [name for name in (free if reader else free[1:]) if "encoder" not in name]
    return state.by_shapes(
        model, inputs, [name for name in model.main.outputs if not reader or name != reader.logits]
    )


def _merged(*wirings: Wiring) -> Wiring:
    """An earlier one has the say on its outputs and its inputs."""
    merged: Wiring = {}
    for output, name in (link for wiring in wirings for link in wiring.items()):
        if output not in merged and name not in merged.values():
            merged[output] = name
    return merged


def _translated(wiring: Wiring, inputs: Sequence[Port], outputs: Sequence[Port]) -> Wiring:
    """A's wiring in B's names. Positions pair only interfaces of one length."""
    is_alike = all(None not in (port.a, port.b) for port in (*inputs, *outputs))
    names_in, names_out = (
        {port.a: port.b for port in ports if port.b and (is_alike or not port.by_position)}
        for ports in (inputs, outputs)
    )
    return {
        names_out[out]: names_in[name]
        for out, name in wiring.items()
        if out in names_out and name in names_in
    }

"""The two things that are compared, and how their inputs and outputs correspond."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from onnxlab.errors import OptionError
from onnxlab.graph import Model, as_model
from onnxlab.graph.analysis import precision
from onnxlab.graph.ports import Port
from onnxlab.graph.storage import data_folders
from onnxlab.inputs.ports import pair_ports
from onnxlab.metrics import Gap
from onnxlab.metrics.rounding import FloatFormat, coarsest
from onnxlab.runners import Runner, Runtime
from onnxlab.runners.function import FunctionRunner
from onnxlab.runners.model_runner import described
from onnxlab.runners.modules import is_module, is_training
from onnxlab.runners.stored import StoredRunner
from onnxlab.verdict.options import Options, called
from onnxlab.verdict.steps import interfaces
from onnxlab.verdict.steps.interfaces import Interfaces
from onnxlab.wording import quoted

Letter = Literal["A", "B"]

_CHEAP_BYTES = 1 << 20
_CHEAP_ELEMENTS = 20_000


@dataclass(frozen=True)
class Side:
    """One of the two. A function or a folder has no graph, and borrows the other's as its `model`."""

    letter: Letter
    model: Model
    runtime: Runtime
    stand_in: Runner | None = None  # what runs in place of the model
    engine: str = ""  # its version, device and precision, unless it is ONNX Runtime on the CPU

    @property
    def is_onnx(self) -> bool:
        return self.stand_in is None

    @property
    def module(self) -> Any:
        """The torch module, if this side is one."""
        runner = self.stand_in
        return runner.function if isinstance(runner, FunctionRunner) and is_module(runner.function) else None

    @cached_property
    def module_floats(self) -> frozenset[str]:
        """The float types of a torch module's parameters."""
        weights = self.module.parameters() if self.module is not None else ()
        return frozenset(
            str(each.dtype).removeprefix("torch.") for each in weights if each.is_floating_point()
        )

    def floats(self, output: str | None) -> frozenset[str]:
        """The float types that an output's values went through."""
        return precision.floats(self.model, output or "") if self.is_onnx else self.module_floats

    @property
    def unoptimized(self) -> "Side":
        return replace(self, runtime=replace(self.runtime, optimization="none"))


@dataclass(frozen=True)
class Pair:
    """A reference and a candidate, with the options of their comparison."""

    a: Side
    b: Side
    inputs: list[Port]
    outputs: list[Port]  # those that the user wants compared
    options: Options
    names: Mapping[str, str]  # the user's pairing of two graphs' inputs and outputs
    interfaces: Interfaces = interfaces.STATELESS

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.a, self.b

    def side(self, letter: Letter) -> Side:
        return self.a if letter == "A" else self.b

    @property
    def results(self) -> list[Port]:
        """The compared outputs that are no state."""
        return [port for port in self.outputs if not self.interfaces.is_state(port)]

    @property
    def has_two_graphs(self) -> bool:
        return self.a.is_onnx and self.b.is_onnx

    @property
    def is_stored(self) -> bool:
        """Whether A is a folder of stored outputs, which knows no other inputs than its own."""
        return isinstance(self.a.stand_in, StoredRunner)

    @property
    def all_outputs(self) -> list[Port]:
        """With those that the user left out."""
        return pair_ports(self.a.model, self.b.model, self.names)[1]

    @cached_property
    def is_one_model(self) -> bool:
        ports = (*self.inputs, *self.outputs)
        is_same = self.has_two_graphs and self.a.model.proto == self.b.model.proto
        return is_same and all(port.a == port.b for port in ports)

    @cached_property
    def floats(self) -> dict[Port, frozenset[str]]:
        """The float types that each output went through on either side."""
        return {
            port: self.a.floats(port.a) | self.b.floats(port.b) | self.state_floats for port in self.outputs
        }

    @cached_property
    def state_floats(self) -> frozenset[str]:
        """The float types that the state went through, and so all that a later step makes of it."""
        links = zip(self.sides, self.interfaces, strict=True)
        return frozenset().union(*(side.floats(link.output) for side, each in links for link in each.links))

    def format_of(self, port: Port, gap: Gap | None = None) -> FloatFormat:
        """The coarsest of those, and of the types in which the output arrived."""
        arrived = (gap.dtype_a, gap.dtype_b) if gap and gap.bits else ()
        floats = self.floats.values() if self.options.postprocess else [self.floats[port]]
        return coarsest(frozenset(arrived).union(*floats) or ["float32"])

    def is_cheap(self, elements: int) -> bool:
        """Whether a run on that many takes next to no time. Sizes tell, so that one seed gives one result."""
        return self.a.model.size < _CHEAP_BYTES and elements < _CHEAP_ELEMENTS


def is_reference(source: object) -> bool:
    """Whether it is a function, a torch module or a folder of stored outputs, and so no ONNX model."""
    if isinstance(source, str | os.PathLike):
        return data_folders.holds(Path(os.path.expanduser(source)), "output")
    return callable(source) and not hasattr(type(source), "model_proto")  # torch's export can be called too


def pair_up(a: Any, b: Any, options: Options) -> Pair:
    """Load what is a model, and pair the inputs and the outputs."""
    for letter, source in (("a", a), ("b", b)):
        _refuse_compiled(source, letter)
    if is_reference(a) and is_reference(b):
        raise OptionError("Neither side is an ONNX model, so the inputs are unknown. Give one as a model.")
    if is_reference(b) and not callable(b):
        raise OptionError(f"{b} holds stored outputs, which can only be the reference. Pass it first.")
    if is_reference(a):
        model_a = model_b = as_model(b)
    else:
        model_a = as_model(a)
        model_b = model_a if is_reference(b) else as_model(b)
    for model in (model_a, model_b):
        model.check_current()
    default = Runtime("all" if options.as_deployed else "none")
    by_b = {name_b: name_a for name_a, name_b in options.names.items()}
    side_a = Side("A", model_a, options.runtime_a or default, _stand_in(a, model_a, by_b))
    side_b = Side("B", model_b, options.runtime_b or default, _stand_in(b, model_b, options.names))
    side_a, side_b = _with_engine(side_a), _with_engine(side_b)
    names = options.names if side_a.is_onnx and side_b.is_onnx else {}
    inputs, outputs = pair_ports(model_a, model_b, names)
    found = interfaces.find(model_a, model_b, (inputs, outputs), options.steps, options.state)
    if options.steps:
        if isinstance(side_a.stand_in, StoredRunner):
            raise OptionError("Stored outputs have no state of their own. Give a model, or leave out steps.")
        inputs, outputs = found.ports(model_a, model_b, names)
        if options.postprocess or not options.outputs:  # State is judged by what it does to the others.
            outputs = [port for port in outputs if not found.is_state(port)] or outputs
    if options.postprocess is None:  # Otherwise `outputs` chooses among what that function makes.
        outputs = chosen_outputs(outputs, options.outputs)
    return Pair(side_a, side_b, inputs, outputs, options, names, found)


def _refuse_compiled(source: object, letter: str) -> None:
    """Some of them can be called, and would pass for a function that takes other arguments."""
    library = type(source).__module__.partition(".")[0]
    if library in ("onnxruntime", "openvino", "tract", "tensorrt") and not hasattr(source, "model_proto"):
        engine = "your_function" if library == "tensorrt" else repr(library)
        raise OptionError(
            f"{letter.upper()} is {library}'s {type(source).__name__}, which shows no ONNX graph. "
            f"Pass the ONNX model itself, with runtime_{letter}={engine}."
        )


def _with_engine(side: Side) -> Side:
    return (
        replace(side, engine=str(described(side.runtime)))
        if side.is_onnx and not side.runtime.is_usual
        else side
    )


def _stand_in(source: Any, model: Model, own_names: Mapping[str, str]) -> Runner | None:
    if not is_reference(source):
        return None
    if not callable(source):
        return StoredRunner(Path(os.path.expanduser(source)).absolute(), model)
    known = [*model.fed_inputs, *model.main.outputs]
    if strangers := [name for name in own_names if name not in known]:
        raise OptionError(f"names holds {quoted(strangers)}, but the model has {quoted(known)}.")
    if is_module(source) and is_training(source):
        warnings.warn(
            "The module is in training mode. It is run in evaluation mode here, as exports usually are, "
            "and left as it was. Call its eval() before you export and compare it.",
            stacklevel=5,
        )
    return FunctionRunner(source, model, own_names)


def chosen_outputs(ports: list[Port], wanted: Sequence[str] | None) -> list[Port]:
    found = (called(ports, name, "outputs", "; `layers` compares inner tensors") for name in wanted or ())
    return list(dict.fromkeys(port for each in found for port in each)) or ports

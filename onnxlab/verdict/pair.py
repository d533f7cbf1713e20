"""The two things that are compared, and how their inputs and outputs correspond."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from onnxlab.errors import OptionError
from onnxlab.graph import Model, as_model
from onnxlab.graph.ports import Port
from onnxlab.graph.storage import data_folders
from onnxlab.inputs.ports import pair_ports
from onnxlab.runners import Runner, Runtime
from onnxlab.runners.function import FunctionRunner
from onnxlab.runners.modules import is_module, is_training
from onnxlab.runners.stored import StoredRunner
from onnxlab.verdict.options import Options
from onnxlab.verdict.referee import precision
from onnxlab.verdict.referee.precision import Precision
from onnxlab.wording import quoted

Letter = Literal["A", "B"]


@dataclass(frozen=True)
class Side:
    """One of the two. A function or a folder has no graph, and borrows the other's as its `model`."""

    letter: Letter
    model: Model
    runtime: Runtime
    stand_in: Runner | None = None  # what runs in place of the model

    @property
    def is_onnx(self) -> bool:
        return self.stand_in is None

    @property
    def module(self) -> Any:
        """The torch module, if this side is one."""
        runner = self.stand_in
        return runner.function if isinstance(runner, FunctionRunner) and is_module(runner.function) else None


@dataclass(frozen=True)
class Pair:
    """A reference and a candidate, with the options of their comparison."""

    a: Side
    b: Side
    inputs: list[Port]
    outputs: list[Port]  # those that the user wants compared
    options: Options
    names: Mapping[str, str]  # the user's pairing of two graphs' inputs and outputs

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.a, self.b

    @property
    def has_two_graphs(self) -> bool:
        return self.a.is_onnx and self.b.is_onnx

    @property
    def is_stored(self) -> bool:
        """Whether A is a folder of stored outputs, which knows no other inputs than its own."""
        return isinstance(self.a.stand_in, StoredRunner)

    @property
    def output_names(self) -> list[str]:
        return list(dict.fromkeys([*self.a.model.main.outputs, *self.b.model.main.outputs]))

    @cached_property
    def precisions(self) -> dict[Port, Precision]:
        """For each output, the coarser of the two sides."""
        in_a, in_b = (self.precisions_of(side) for side in self.sides)
        return {
            port: in_a.get(port.a or "", Precision()).joined(in_b.get(port.b or "", Precision()))
            for port in self.outputs
        }

    def precisions_of(self, side: Side) -> dict[str, Precision]:
        return self._precisions[side.letter]

    @cached_property
    def _precisions(self) -> dict[Letter, dict[str, Precision]]:
        return {side.letter: _precisions(side) for side in self.sides}


def is_reference(source: object) -> bool:
    """Whether it is a function, a torch module or a folder of stored outputs, and so no ONNX model."""
    if isinstance(source, str | os.PathLike):
        return data_folders.holds(Path(os.path.expanduser(source)), "output")
    return callable(source) and not hasattr(type(source), "model_proto")  # torch's export can be called too


def pair_up(a: Any, b: Any, options: Options) -> Pair:
    """Load what is a model, and pair the inputs and the outputs."""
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
    runtime_b = options.runtime_b or Runtime()
    by_b = {name_b: name_a for name_a, name_b in options.names.items()}
    side_a = Side("A", model_a, options.runtime_a, _stand_in(a, model_a, by_b))
    side_b = Side("B", model_b, runtime_b, _stand_in(b, model_b, options.names))
    names = options.names if side_a.is_onnx and side_b.is_onnx else {}
    inputs, outputs = pair_ports(model_a, model_b, names)
    return Pair(side_a, side_b, inputs, _chosen(outputs, options.outputs), options, names)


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


def _precisions(side: Side) -> dict[str, Precision]:
    if side.is_onnx:
        return precision.of_outputs(side.model)
    weights = side.module.parameters() if side.module is not None else ()
    floats = frozenset(str(each.dtype).removeprefix("torch.") for each in weights if each.is_floating_point())
    return dict.fromkeys(side.model.main.outputs, Precision(floats))


def _chosen(ports: list[Port], wanted: Sequence[str] | None) -> list[Port]:
    by_name = {port.b: port for port in ports} | {port.a: port for port in ports}
    for name in wanted or ():
        if name not in by_name:
            raise OptionError(
                f"outputs names {name!r}, which is no output. Use {quoted([port.name for port in ports])}; "
                "`layers` compares inner tensors."
            )
    return list(dict.fromkeys(by_name[name] for name in wanted)) if wanted else ports

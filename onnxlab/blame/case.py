"""What blame is asked to explain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxlab.alignment.tensors.proposal import Proposal
from onnxlab.graph import Model
from onnxlab.graph.ports import Port
from onnxlab.runners import Run

# Blame is handed its pairs by such a function. It asks again for the bodies that it goes into.
Proposer = Callable[[Model, Model, Mapping[str, str]], Proposal]


@dataclass(frozen=True)
class Case:
    """Two models on the one sample that blame looks into, and the limits that it works within."""

    sample: int
    a: Run
    b: Run
    inputs: Sequence[Port]
    outputs: Sequence[Port]  # those that the user wants compared
    names: Mapping[str, str]  # the user's pairing of inputs and outputs
    timeout: float | None
    memory_budget: int
    step: int | None = None  # if this is one call of a sequence
    notes: Sequence[str] = ()  # on how that call was chosen

    @property
    def outputs_b(self) -> list[str]:
        return [port.b for port in self.outputs if port.b]

    def unoptimized(self) -> "Case":
        """Layers are measured on this, since tapping a tensor would switch off only some of the fusions."""
        return replace(self, a=self.a.unoptimized(), b=self.b.unoptimized())

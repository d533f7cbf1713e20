"""What blame is asked to explain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxlab.graph.ports import Port
from onnxlab.runners import Run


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

"""What an engine must do: `load` a model, and give a session that can `run` it.

Nothing more is needed to look inside a model, since onnxlab cuts or taps the ONNX graph and hands that over.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx import TypeProto

from onnxlab.errors import RunError
from onnxlab.runners.serializing import SerializedModel
from onnxlab.runners.settings import Runtime


class Description(NamedTuple):
    """An engine in words."""

    name: str  # with its version
    how: str  # its device and precision

    def __str__(self) -> str:
        return f"{self.name} ({self.how})"


class Session(ABC):
    """A loaded model, in the worker."""

    @abstractmethod
    def run(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        """The outputs, in the model's order."""

    def output_types(self) -> Mapping[str, TypeProto]:
        """The types of the outputs that the engine infers, by name."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Give back what dropping the session does not."""


@dataclass(frozen=True)
class Engine(ABC):
    """An engine with one side's settings. It is pickled to the worker, where all its methods run.

    So it imports its library inside them. Any exception reaches the caller as a `RunError`, and one that is
    a `RunError` already, such as `OutOfMemory`, keeps its type. Only `load` and `describe` are required.
    """

    runtime: Runtime

    @abstractmethod
    def load(self, model: SerializedModel, lean: bool) -> Session:
        """A `lean` session is for a single run, so it should load quickly and take the least memory."""

    @abstractmethod
    def describe(self) -> Description:
        """Raises `Unavailable` if the engine is not there."""

    def active_optimizers(self, model: SerializedModel) -> dict[str, list[str]]:
        """The optimizers that change this model, in order, as `Runtime.disabled_optimizers` names them.

        One that is a group of rules comes with their names, if those can be switched off one by one.
        """
        return {}

    def write_optimized(self, model: SerializedModel, target: str) -> None:
        """Write the graph that would run to the file `target`."""
        raise RunError(f"{self.describe().name} does not show the graph that it runs.")

    def node_seconds(
        self, model: SerializedModel, feed: Mapping[str, Any], runs: int, target: str
    ) -> dict[str, float]:
        """The median time of each node that runs, by name. The graph that runs is written to `target`."""
        raise RunError(f"{self.describe().name} does not time single nodes.")

"""What all runners have in common, and the ways in which a run can end badly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from onnx import TypeProto

from onnxlab.errors import RunError

_Result = TypeVar("_Result")


class Timeout(RunError):
    """A model took longer than it was allowed."""


class Crash(RunError):
    """The worker process died. It may have been killed from outside, so one crash proves nothing."""


class OutOfMemory(RunError):
    """A model needed more memory than there is, or than it was allowed."""


class Unavailable(RunError):
    """An engine cannot load any model, because it is not installed or its settings are wrong."""


class Killed(Crash, OutOfMemory):
    """The worker process was ended for its size, by its caller or by the system."""


def retry_after_crash(action: Callable[[], _Result]) -> _Result:
    """The worker may have been killed from outside, so a crash counts only when it happens again."""
    try:
        return action()
    except Crash:
        return action()


class Signature(NamedTuple):
    """The inputs that a runner takes, with their types, and the names of the outputs that it returns."""

    inputs: Mapping[str, TypeProto]
    outputs: Sequence[str]


class Runner(Protocol):
    """Something that turns inputs into outputs, such as an engine with a model, or a Python function."""

    @property
    def signature(self) -> Signature: ...

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name. Raises `RunError` if the runner rejects these inputs."""

    def close(self) -> None:
        """Give back what the runner holds. It may still be run again afterwards."""

"""Take one side through a sequence of calls, on its own state."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnxlab.errors import OptionError
from onnxlab.runners import ModelRunner
from onnxlab.runners.function import FunctionRunner
from onnxlab.runners.process import state, tensor_store
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.pair import Letter, Side
from onnxlab.verdict.steps.sequences import Call, Generation, Stream

_Values = dict[str, Any]
_numbers = itertools.count()


class Driver:
    """Steps must be taken in order. With `singly`, a prompt is read one token at a time."""

    def __init__(self, sequence: Generation | Stream, letter: Letter, singly: bool = False) -> None:
        self._sequence, self._letter, self._singly = sequence, letter, singly
        self._carry = sequence.pair.interfaces.of(letter).carry
        self._state = sequence.first_state(letter)  # as far as it is in this process
        self.has_state = bool(self._state)
        self.steps_taken = 0

    def step(self, wanted: Sequence[str]) -> _Values:
        """The `wanted` outputs of the next step. Those of a decoder are for each row's last token."""
        for call in self.next_calls():
            outputs = self.run(call, wanted)
        return outputs

    def next_calls(self) -> list[Call]:
        self.steps_taken += 1
        return self._sequence.calls(self._letter, self.steps_taken - 1, self.has_state, self._singly)

    def run(self, call: Call, wanted: Sequence[str]) -> _Values:
        raise NotImplementedError


class ModelDriver(Driver):
    """The state stays in the worker, in the tensor store's `group`, and only the wanted outputs come back."""

    def __init__(
        self,
        sequence: Generation | Stream,
        letter: Letter,
        worker: Worker,
        runner: ModelRunner,
        singly: bool = False,
    ) -> None:
        super().__init__(sequence, letter, singly)
        self._worker, self._runner, self._life = worker, runner, worker.lives
        self.group = f"state {next(_numbers)}"

    def __enter__(self) -> "ModelDriver":
        return self

    def __exit__(self, *_: object) -> None:
        if self._life == self._worker.lives and self._worker.is_running:
            self._worker.call(tensor_store.drop, self.group)

    def run(self, call: Call, wanted: Sequence[str]) -> _Values:
        outputs = self._runner.step(call.feed | self._state, self.group, self._carry, wanted, call.last)
        self._state = {}
        return outputs

    def state(self) -> _Values:
        """A copy of what the next call would be handed."""
        return self._state or self._worker.call(state.held, self.group, list(self._carry.wiring.values()))


class FunctionDriver(Driver):
    """A function has state if it takes the model's state, and returns it."""

    def __init__(self, sequence: Generation | Stream, letter: Letter, runner: FunctionRunner) -> None:
        super().__init__(sequence, letter)
        self.has_state = self.has_state and runner.takes(list(self._state))
        if not self.has_state:
            runner, self._state = runner.without(self._state, self._carry.wiring), {}
        self.runner = runner
        if isinstance(sequence, Generation) and sequence.text.is_padded:
            mask = sequence.decoder(letter).inputs["mask"].name
            if mask not in runner.signature.inputs:
                raise OptionError(
                    f"The prompts are padded, but {letter} takes no {mask!r}. Feed one at a time."
                )

    def run(self, call: Call, wanted: Sequence[str]) -> _Values:
        feed = call.feed | self._state
        outputs = self.runner.run({name: feed[name] for name in self.runner.signature.inputs})
        self.has_state = self.has_state and all(name in outputs for name in self._carry.wiring)
        if self.has_state:
            self._state = self._carry.after(feed, outputs)
        return {name: state.at_last_token(outputs[name], call.last) for name in wanted if name in outputs}


@contextmanager
def driving(
    sequence: Generation | Stream, side: Side, worker: Worker, runner: ModelRunner | None
) -> Iterator[Driver]:
    """A driver for a side: `runner` is its model's, and None for a function."""
    if runner:
        with ModelDriver(sequence, side.letter, worker, runner) as driver:
            yield driver
    else:
        assert isinstance(side.stand_in, FunctionRunner)
        with side.stand_in.held() as function:
            yield FunctionDriver(sequence, side.letter, function)

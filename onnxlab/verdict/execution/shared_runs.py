"""Several comparisons against one A, which is loaded once and runs once on each feed. They are also timed."""

import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import xxhash
from onnx import ModelProto

from onnxlab.graph import Model
from onnxlab.runners import ModelRunner, Runner, Runtime
from onnxlab.runners.process import sessions, state
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.pair import Letter
from onnxlab.verdict.records import Outputs
from onnxlab.verdict.worst_samples import size_of

_MOST_BYTES = 256 << 20  # of A's outputs that wait for one comparison. Beyond them, A runs again.

_Feeds = Sequence[Mapping[str, Any]]


class _History:
    """One sequence of A's calls so far: a digest of them all, and those that other members have run."""

    def __init__(self) -> None:
        self.digest = 0
        self.skipped: list[Callable[[], Outputs]] = []


class SharedRuns:
    """What the comparisons have in common. Each of them must `join` before the first one runs."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.name = worker, uuid.uuid4().hex
        self.members: list[Member] = []
        self.forms_of_a: dict[Hashable, TimedRunner] = {}

    def join(self) -> "Member":
        self.members.append(member := Member(self))
        return member


class Member:
    """One comparison's access. The first to come to a feed runs A, and leaves the outputs for the rest."""

    def __init__(self, shared: SharedRuns) -> None:
        self._shared = shared
        self._waiting: dict[Hashable, deque[Outputs]] = {}
        self._bytes = 0
        self.seconds: dict[Letter, list[float]] = {
            "A": [],
            "B": [],
        }  # of the runs since `take_seconds`
        self.histories: dict[str, _History] | None = (
            None  # by the group of their state, while steps are shared
        )

    def leave(self) -> None:
        self._shared.members.remove(self)
        self._waiting.clear()

    @contextmanager
    def sharing_steps(self) -> Iterator[None]:
        """Only where nobody looks at A's state, which a step that was taken by another does not leave."""
        self.histories = {}
        try:
            yield
        finally:
            self.histories = None

    def take_seconds(self) -> dict[Letter, list[float]]:
        taken, self.seconds = self.seconds, {"A": [], "B": []}
        return taken

    def runner(
        self, letter: Letter, model: Model | ModelProto, runtime: Runtime, form: Hashable, is_timed: bool
    ) -> ModelRunner:
        """`form` names what was made of A, or is None for a model that is this comparison's own."""
        return _MemberRunner(self, self._shared, letter, model, runtime, form, is_timed)

    def call(self, letter: Letter, function: Runner, feed: Mapping[str, Any]) -> Outputs:
        """Run a function or a module that stands in for a model."""

        def run(feeds: _Feeds) -> list[Outputs]:
            start = time.perf_counter()
            outputs = function.run(feeds[0])
            self.seconds[letter].append(time.perf_counter() - start)
            return [outputs]

        return (self.once("function", [feed], run) if letter == "A" else run([feed]))[0]

    def once(self, form: Hashable, feeds: _Feeds, run: Callable[[_Feeds], list[Outputs]]) -> list[Outputs]:
        """A's outputs for each feed. `run` gets those that no other member has run."""
        keys = [(form, _digest(feed)) for feed in feeds]
        found = {place: self.take(key) for place, key in enumerate(keys)}
        if missing := [place for place, outputs in found.items() if outputs is None]:
            for place, outputs in zip(missing, run([feeds[place] for place in missing]), strict=True):
                found[place] = outputs
                for other in (each for each in self._shared.members if each is not self):
                    other.give(keys[place], outputs)
        return [dict(outputs or {}) for outputs in found.values()]

    def give(self, key: Hashable, outputs: Outputs) -> None:
        while self._waiting and self._bytes > _MOST_BYTES:  # This member may never come to the oldest.
            self.take(next(iter(self._waiting)))
        self._waiting.setdefault(key, deque()).append(outputs)
        self._bytes += size_of(outputs)

    def take(self, key: Hashable) -> Outputs | None:
        if (queue := self._waiting.get(key)) is None:
            return None
        outputs = queue.popleft()
        self._bytes -= size_of(outputs)
        if not queue:
            del self._waiting[key]
        return outputs


class TimedRunner(ModelRunner):
    """The clock runs in the worker, so no transfer is counted."""

    def timed_each(self, feeds: _Feeds) -> tuple[list[Outputs], list[float]]:
        self.load()
        results, seconds = self._call(sessions.timed_each, self._key, [self._taken(feed) for feed in feeds])
        return [dict(zip(self.signature.outputs, each, strict=True)) for each in results], seconds


class _MemberRunner(TimedRunner):
    def __init__(
        self,
        member: Member,
        shared: SharedRuns,
        letter: Letter,
        model: Model | ModelProto,
        runtime: Runtime,
        form: Hashable,
        is_timed: bool,
    ) -> None:
        super().__init__(shared.worker, model, runtime)
        self._member, self._letter, self._form, self._is_timed = member, letter, form, is_timed
        self._common = None if form is None else shared.forms_of_a.setdefault(form, self)

    def load(self, label: str = "the model") -> None:
        TimedRunner.load(self._common or self, label)

    def close(self) -> None:
        if self._common is None:  # The others may still need A.
            super().close()

    def run_each(self, feeds: _Feeds) -> list[Outputs]:
        def run(some: _Feeds) -> list[Outputs]:
            outputs, seconds = (self._common or self).timed_each(some)
            self._member.seconds[self._letter] += seconds if self._is_timed else ()
            return outputs

        return self._member.once(self._form, feeds, run) if self._common else run(feeds)

    def step(
        self, feed: Mapping[str, Any], group: str, carry: state.Carry, wanted: Sequence[str], last: Any = None
    ) -> Outputs:
        call = partial(TimedRunner.step, self._common or self, feed, group, carry, wanted, last)
        if self._member.histories is None:
            return call()
        history = self._member.histories.setdefault(group, _History())

        def run(_: _Feeds) -> list[Outputs]:
            history.skipped.pop()
            while history.skipped:  # The member that led the way has failed, so A's state is made after all.
                history.skipped.pop(0)()
            start = time.perf_counter()
            outputs = call()
            self._member.seconds[self._letter].append(time.perf_counter() - start)
            return [outputs]

        history.skipped.append(call)
        if self._common is None:
            return run(())[0]
        history.digest = _digest({"call": repr((history.digest, _digest(feed), wanted)), "last": last})
        return self._member.once((self._form, history.digest), [{}], run)[0]


def _digest(feed: Mapping[str, Any]) -> int:
    hasher = xxhash.xxh3_128()
    for name, value in sorted(feed.items()):
        is_plain = hasattr(value, "tobytes") and not value.dtype.hasobject
        hasher.update(repr((name, value.dtype, value.shape) if is_plain else name).encode())
        hasher.update(value.tobytes() if is_plain else pickle.dumps(value))
    return hasher.intdigest()

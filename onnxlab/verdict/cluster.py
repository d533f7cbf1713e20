"""Run the samples on a Dask cluster.

The models travel to each worker once, with their weights, so no file system need be shared. They go inside a
plugin, which Dask also hands to workers that start or restart later.
"""

import pickle
import threading
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnxlab import progress
from onnxlab.errors import OptionError, RunError
from onnxlab.inputs.feeds import Feed
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.changes import Body
from onnxlab.verdict.criteria import Criteria
from onnxlab.verdict.examiner import Examiner, LocalExaminer, Task
from onnxlab.verdict.pair import Side
from onnxlab.verdict.records import Trial

try:
    import distributed
    from distributed.protocol.pickle import dumps  # It also takes lambdas, which metrics often are.
except ImportError as error:
    raise OptionError("client needs Dask. Install it with: pip install distributed") from error

_PARCEL_SAMPLES = 8  # Each Dask task costs milliseconds, which is as much as a small sample does.
_PARCEL_BYTES = 4 << 20
_PARCELS_PER_WORKER = 3  # in flight, so that no worker waits for the next
_POLL_SECONDS = 0.2
_NO_FEED = Feed({}, {}, {}, {})


class _Models(distributed.WorkerPlugin):
    """One comparison's models on one worker. They are loaded for the first sample, and run one at a time."""

    def __init__(self, criteria: Criteria, bodies: Collection[Body]) -> None:
        self._packed, self._bodies = dumps(criteria), bodies

    def setup(self, worker: Any) -> None:
        self._lock, self._process, self._threads = threading.Lock(), Worker(), worker.state.nthreads
        self._closed = False

    def teardown(self, worker: Any) -> None:
        self._closed = True
        self._process.stop()

    def examine(self, tasks: list[Task]) -> list[Trial]:
        with self._lock:
            try:
                trials = self._examiner.examine_all(task for task in tasks if not self._closed)
                return [trial._replace(feed=_NO_FEED) for trial in trials]  # The caller has the feeds.
            finally:
                if self._closed:  # A run that was cut short has started the process again.
                    self._process.stop()

    @cached_property
    def _examiner(self) -> LocalExaminer:
        """It is made on first use, since Dask also unpickles a plugin on the scheduler."""
        criteria, self._packed = pickle.loads(self._packed), b""
        pair = replace(criteria.pair, a=self._fitted(criteria.pair.a), b=self._fitted(criteria.pair.b))
        self._process.timeout = pair.options.timeout
        return LocalExaminer(
            Criteria(pair, criteria.tolerances, criteria.required), self._bodies, self._process
        )

    def _fitted(self, side: Side) -> Side:
        """ONNX Runtime would take every core of a machine that several workers share."""
        return replace(side, runtime=replace(side.runtime, threads=side.runtime.threads or self._threads))


def _examine(name: str, tasks: "_Parcel") -> list[Trial]:
    models = distributed.get_worker().plugins.get(name)
    if not isinstance(models, _Models):
        raise distributed.Reschedule  # A worker that has just started does not have the models yet.
    return models.examine(tasks.tasks)


class _Parcel:
    """Tasks that travel together. Dask would take a bare list apart, to look for work of its own in it."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks


class ClusterExaminer:
    """An `Examiner` that keeps a few parcels of samples in flight for each worker."""

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name = client, name
        self.in_flight: deque[tuple[Any, list[Task]]] = deque()

    def examine(self, task: Task) -> Trial:
        return self._result(self._submit([task]), [task])[0]

    def examine_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        most = _PARCELS_PER_WORKER * max(len(self._client.nthreads()), 1)
        for parcel in _parcels(tasks):
            self.in_flight.append((self._submit(parcel), parcel))
            if len(self.in_flight) >= most:
                yield from self._result(*self.in_flight.popleft())
        while self.in_flight:
            yield from self._result(*self.in_flight.popleft())

    def _submit(self, tasks: list[Task]) -> Any:
        return self._client.submit(_examine, self._name, _Parcel(tasks), pure=False)

    def _result(self, future: Any, tasks: list[Task]) -> list[Trial]:
        while not future.done():
            progress.tick()
            with suppress(TimeoutError):
                distributed.wait(future, timeout=_POLL_SECONDS)
        try:
            trials = future.result()
        except distributed.KilledWorker as error:
            raise RunError(
                f"Each Dask worker that ran sample {tasks[0].number} or those after it died. "
                "Give the workers more memory."
            ) from error
        return [trial._replace(feed=task.feed) for trial, task in zip(trials, tasks, strict=True)]


@contextmanager
def on_cluster(client: Any, criteria: Criteria, bodies: Collection[Body]) -> Iterator[Examiner]:
    """An examiner whose models stay on the workers for as long as this block lasts."""
    if not isinstance(client, distributed.Client):
        raise OptionError(f"client is a {type(client).__name__}. Give a dask.distributed.Client.")
    if criteria.pair.is_stored:
        raise OptionError("Stored outputs are read here, not on a cluster. Leave out client.")
    progress.report("Sending the models to the workers")
    examiner = ClusterExaminer(client, name := f"onnxlab-{uuid.uuid4().hex}")
    try:
        client.register_plugin(_Models(criteria, bodies), name=name)
        yield examiner
    finally:
        client.cancel([future for future, _ in examiner.in_flight])
        with suppress(ValueError):  # It never arrived.
            client.unregister_worker_plugin(name)


def _parcels(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    parcel, size = [], 0
    for task in tasks:
        parcel.append(task)
        size += sum(getattr(value, "nbytes", 0) for value in task.feed.a.values())
        if len(parcel) == _PARCEL_SAMPLES or size > _PARCEL_BYTES:
            yield parcel
            parcel, size = [], 0
    if parcel:
        yield parcel

"""Run the samples on a Dask cluster.

The models travel to each worker once, with their weights, so no file system need be shared. They go inside a
plugin, which Dask also hands to workers that start or restart later.
"""

import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnxlab import progress
from onnxlab.errors import OptionError, RunError
from onnxlab.inputs.feeds import Feed
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.changes import Body, Changes
from onnxlab.verdict.execution.executor import Executor, LocalExecutor
from onnxlab.verdict.execution.shared_runs import SharedRuns
from onnxlab.verdict.execution.task import Task
from onnxlab.verdict.judging.criteria import Criteria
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


class _Process:
    """The process that runs the models on one Dask worker. The comparisons of a group share one."""

    def __init__(self) -> None:
        self.lock, self.runs = threading.Lock(), SharedRuns(Worker())


class _Models(distributed.WorkerPlugin):
    """One comparison's models on one worker. They are loaded for the first sample, and run one at a time."""

    def __init__(self, criteria: Criteria, bodies: Collection[Body], group: str | None) -> None:
        self._packed, self._bodies, self.group = _pack(criteria), bodies, group
        self.process: _Process | None = None

    def setup(self, worker: Any) -> None:
        others = (each for each in worker.plugins.values() if isinstance(each, _Models) and self.group)
        common = next((each.process for each in others if each.group == self.group and each.process), None)
        self.process = common or _Process()
        self._lock, self._runs, self._threads = self.process.lock, self.process.runs, worker.state.nthreads
        self._member, self._closed = self._runs.join(), False

    def teardown(self, worker: Any) -> None:
        self._closed, self.process = True, None
        self._member.leave()
        self._stop_if_last()

    def _stop_if_last(self) -> None:
        if not self._runs.members:
            self._runs.worker.stop()

    def execute(self, tasks: list[Task]) -> list[Trial]:
        with self._lock:
            try:
                trials = self._executor.execute_all(task for task in tasks if not self._closed)
                return [trial._replace(feed=_NO_FEED) for trial in trials]  # The caller has the feeds.
            finally:
                if self._closed:  # A run that was cut short has started the process again.
                    self._stop_if_last()

    @cached_property
    def _executor(self) -> LocalExecutor:
        """It is made on first use, since Dask also unpickles a plugin on the scheduler."""
        try:
            criteria = pickle.loads(self._packed)
        except Exception as error:  # Unpickling runs the user's own code.
            raise OptionError(
                f"A Dask worker cannot unpickle a metric or a function ({error!r}). Install what it needs "
                "on the workers, or leave out client."
            ) from error
        self._packed = b""
        pair = replace(criteria.pair, a=self._fitted(criteria.pair.a), b=self._fitted(criteria.pair.b))
        self._runs.worker.timeout = pair.options.timeout
        criteria = Criteria(pair, criteria.tolerances, criteria.required)
        member = self._member if self.group else None
        return LocalExecutor(criteria, Changes(pair), self._bodies, self._runs.worker, member)

    def _fitted(self, side: Side) -> Side:
        """ONNX Runtime would take every core of a machine that several workers share."""
        return replace(side, runtime=replace(side.runtime, threads=side.runtime.threads or self._threads))


def _pack(criteria: Criteria) -> bytes:
    pair = criteria.pair
    pair = replace(pair, options=replace(pair.options, preprocess=None))  # The data is read by the caller.
    try:
        return dumps(Criteria(pair, criteria.tolerances, criteria.required))
    except Exception as error:  # Pickling runs the user's own code.
        own: dict[str, object] = {
            f"The metric {name!r}": metric for name, metric in pair.options.metrics.items()
        }
        own |= {f"The function or module given as {side.letter}": side.stand_in for side in pair.sides}
        own["postprocess"] = pair.options.postprocess
        for what, value in own.items():
            if not _can_pickle(value):
                raise OptionError(
                    f"{what} cannot be pickled for the Dask workers ({error.__cause__ or error}). Let it "
                    "open its files, locks and sessions when it is called, or leave out client."
                ) from error
        raise


def _can_pickle(value: object) -> bool:
    try:
        dumps(value)
    except Exception:  # the user's own code
        return False
    return True


def _execute(name: str, tasks: "_Parcel") -> list[Trial]:
    models = distributed.get_worker().plugins.get(name)
    if not isinstance(models, _Models):
        raise distributed.Reschedule  # A worker that has just started does not have the models yet.
    return models.execute(tasks.tasks)


class _Parcel:
    """Tasks that travel together. Dask would take a bare list apart, to look for work of its own in it."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks


class ClusterExecutor:
    """An `Executor` that keeps a few parcels of samples in flight for each worker."""

    def __init__(self, client: Any, name: str, timeout: float | None, is_in_group: bool = False) -> None:
        self._client, self._name, self._timeout, self._is_in_group = client, name, timeout, is_in_group
        self._parcels = 0
        self._places: dict[object, str] = {}  # the worker of each parcel that is tied to one
        self.in_flight: deque[tuple[Any, list[Task]]] = deque()

    def execute(self, task: Task) -> Trial:
        return self._result(self._submit([task]), [task])[0]

    def execute_all(self, tasks: Iterable[Task]) -> Iterator[Trial]:
        most = _PARCELS_PER_WORKER * max(len(self._client.nthreads()), 1)
        for parcel in _parcels(tasks):
            self.in_flight.append((self._submit(parcel), parcel))
            if len(self.in_flight) >= most:
                yield from self._result(*self.in_flight.popleft())
        while self.in_flight:
            yield from self._result(*self.in_flight.popleft())

    def _submit(self, tasks: list[Task]) -> Any:
        """The comparisons of a group send the same parcel to the same worker, where A then runs once."""
        workers = sorted(self._client.nthreads()) if self._is_in_group else []
        place = [workers[self._parcels % len(workers)]] if workers else None
        self._parcels += 1
        future = self._client.submit(_execute, self._name, _Parcel(tasks), pure=False, workers=place)
        if place:
            self._places[future.key] = place[0]
        return future

    def _result(self, future: Any, tasks: list[Task]) -> list[Trial]:
        while not self._wait(future, self._places.pop(future.key, None)):
            future.cancel()
            future = self._submit(tasks)
        try:
            trials = future.result()
        except distributed.KilledWorker as error:
            raise RunError(
                f"Each Dask worker that ran sample {tasks[0].number} or those after it died. "
                "Give the workers more memory."
            ) from error
        return [trial._replace(feed=task.feed) for trial, task in zip(trials, tasks, strict=True)]

    def _wait(self, future: Any, place: str | None) -> bool:
        """False if the worker that it is tied to has gone.

        The workers keep to the timeout themselves. It is also how long a cluster may take to get one.
        """
        had_workers = time.monotonic()
        while True:
            progress.tick()
            with suppress(TimeoutError):
                distributed.wait(future, timeout=_POLL_SECONDS)
            if future.done():
                return True
            workers = self._client.nthreads()
            if place and place not in workers:
                return False
            if workers:
                had_workers = time.monotonic()
            elif self._timeout is not None and time.monotonic() - had_workers > self._timeout:
                raise RunError(
                    f"The Dask cluster has had no worker for {self._timeout:g} s. Start some, raise timeout, "
                    "or leave out client."
                )
            else:
                progress.report("Waiting for a Dask worker")


@contextmanager
def on_cluster(
    client: Any, criteria: Criteria, bodies: Collection[Body], group: str | None = None
) -> Iterator[Executor]:
    """An executor whose models stay on the workers for as long as this block lasts."""
    if not isinstance(client, distributed.Client):
        raise OptionError(f"client is a {type(client).__name__}. Give a dask.distributed.Client.")
    if client.asynchronous:
        raise OptionError("client is asynchronous. Give a Client that was made without asynchronous=True.")
    if client.status != "running":
        raise OptionError(f"client is {client.status}. Give a Client that is connected to a cluster.")
    if criteria.pair.is_stored:
        raise OptionError("Stored outputs are read here, not on a cluster. Leave out client.")
    progress.report("Sending the models to the workers")
    models, name = _Models(criteria, bodies, group), f"onnxlab-{uuid.uuid4().hex}"
    executor = ClusterExecutor(client, name, criteria.pair.options.timeout, group is not None)
    try:
        client.register_plugin(models, name=name)
        yield executor
    except Exception as error:
        if client.status != "running" or isinstance(error, CancelledError | distributed.comm.CommClosedError):
            raise RunError(
                "The Dask client was closed, or lost its scheduler. Connect a new one, and compare again."
            ) from error
        raise
    finally:
        if client.status == "running":
            with suppress(ValueError, OSError):  # The models never arrived, or the scheduler is gone.
                client.cancel([future for future, _ in executor.in_flight])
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

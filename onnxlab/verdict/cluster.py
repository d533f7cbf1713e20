"""Run the samples on a Dask cluster.

The models travel to each worker once, inside a plugin, which also serves workers that start or restart later.
No file system is shared: a worker writes the models into its own folder.
"""

import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxlab import progress
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model, as_model
from onnxlab.graph.storage.save import save
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.changes import Body
from onnxlab.verdict.criteria import Criteria
from onnxlab.verdict.examiner import Examiner, LocalExaminer, Task
from onnxlab.verdict.pair import Pair, Side
from onnxlab.verdict.records import Trial

try:
    import distributed
except ImportError as error:
    raise OptionError("client needs Dask. Install it with: pip install 'onnxlab[dask]'") from error

_PARCEL_SAMPLES = 8  # Each Dask task costs milliseconds, which is as much as a small sample does.
_PARCEL_BYTES = 4 << 20
_PARCELS_PER_WORKER = 3  # in flight, so that no worker waits for the next
_POLL_SECONDS = 0.2
_FILE = "model.onnx"


class _PackedSide:
    """A side in a form that can be pickled."""

    def __init__(self, side: Side, has_files: bool) -> None:
        self._side, self._name = replace(side, model=None), side.model.name  # type: ignore[arg-type]
        self.files: dict[str, bytes] = {}
        if has_files:
            with tempfile.TemporaryDirectory() as folder:
                save(side.model, Path(folder, _FILE))
                self.files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def model(self, folder: Path) -> Model:
        folder.mkdir()
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        self.files = {}
        model = as_model(folder / _FILE)
        return Model(model.proto, replace(model.origin, name=self._name))

    def side(self, model: Model, threads: int) -> Side:
        runtime = self._side.runtime
        return replace(self._side, model=model, runtime=replace(runtime, threads=runtime.threads or threads))


class _Models(distributed.WorkerPlugin):
    """One comparison's models on one worker. They are loaded for the first sample, and run one at a time."""

    def __init__(self, criteria: Criteria, bodies: Collection[Body]) -> None:
        pair = criteria.pair
        self._a, self._b = _PackedSide(pair.a, True), _PackedSide(pair.b, pair.b.model is not pair.a.model)
        self._ports, self._options, self._names = (pair.inputs, pair.outputs), pair.options, pair.names
        self._tolerances, self._required, self._bodies = criteria.tolerances, criteria.required, bodies

    def setup(self, worker: Any) -> None:
        self._lock, self._process = threading.Lock(), Worker()
        self._process.timeout = self._options.timeout
        self._folder = tempfile.TemporaryDirectory(dir=worker.local_directory, ignore_cleanup_errors=True)
        self._threads, self._examiner = worker.state.nthreads, list[LocalExaminer]()
        self._closed = False

    def teardown(self, worker: Any) -> None:
        self._closed = True
        self._process.stop()
        self._folder.cleanup()

    def examine(self, tasks: list[Task]) -> list[Trial]:
        with self._lock:
            try:
                self._examiner = self._examiner or [self._unpacked()]
                # The caller has the feeds already.
                trials = (self._examiner[0].examine(task) for task in tasks if not self._closed)
                return [trial._replace(feed=None) for trial in trials]  # type: ignore[arg-type]
            finally:
                if self._closed:  # A run that was cut short has started the process again.
                    self._process.stop()

    def _unpacked(self) -> LocalExaminer:
        a = self._a.model(Path(self._folder.name, "a"))
        b = self._b.model(Path(self._folder.name, "b")) if self._b.files else a
        sides = self._a.side(a, self._threads), self._b.side(b, self._threads)
        pair = Pair(*sides, *self._ports, self._options, self._names)
        return LocalExaminer(Criteria(pair, self._tolerances, self._required), self._bodies, self._process)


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

"""One pass over the data for several comparisons, which go through it side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Entries = Mapping[str, Any]


class Source(NamedTuple):
    """The samples of some data, and what is known of them in advance."""

    samples: Iterable[Entries]
    size: int = 0  # how many there are; 0 if that is not known
    is_single: bool = False  # whether it is one sample, which may be repeated with the rest generated
    note: str = ""


class SharedInputs:
    """The user's `inputs`, read once. A sample is held only until every reader has had it."""

    def __init__(self, inputs: Any, wanted: Iterable[str]) -> None:
        self.inputs, self.wanted = inputs, frozenset(wanted)  # the inputs of all the models
        self._source: Source | None = None
        self._samples: Iterator[Entries] = iter(())
        self._failure: Exception | None = None
        self._queues: dict[Reader, deque[Entries]] = {}

    def reader(self) -> "Reader":
        """All readers must be made before the first one reads."""
        self._queues[reader := Reader(self)] = deque()
        return reader

    @property
    def is_begun(self) -> bool:
        return self._source is not None

    def leave(self, reader: "Reader") -> None:
        self._queues.pop(reader, None)

    def source(self, reader: "Reader", read: Callable[[Any], Source]) -> Source:
        """The first to ask says how to `read` the inputs."""
        if self._source is None:
            self._source = read(self.inputs)
            self._samples = iter(self._source.samples)
        return self._source._replace(samples=self._samples_for(reader))

    def _samples_for(self, reader: "Reader") -> Iterator[Entries]:
        queue = self._queues[reader]
        while queue or self._read_one():
            yield queue.popleft()

    def _read_one(self) -> bool:
        """Data that breaks off does so for every reader. None may take that for its end."""
        if self._failure:
            raise self._failure
        try:
            sample = next(self._samples, None)
        except Exception as error:
            self._failure = error
            raise
        if sample is None:
            return False
        for queue in self._queues.values():
            queue.append(sample)
        return True


class Reader:
    """What one comparison is given as its `inputs`."""

    def __init__(self, shared: SharedInputs) -> None:
        self.shared = shared

    def converted(self, convert: Callable[[Any], Any]) -> "Reader":
        """Put the inputs into another form, such as tokens, unless another reader has begun on them."""
        if not self.shared.is_begun:
            self.shared.inputs = convert(self.shared.inputs)
        return self

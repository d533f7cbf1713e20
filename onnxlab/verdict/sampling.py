"""The ordinary samples: the user's data, with whatever it lacks generated."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator

from onnxlab import progress
from onnxlab.errors import OptionError
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.inputs.sources.data import Batch, Data
from onnxlab.metrics import elements
from onnxlab.verdict import output_stats
from onnxlab.verdict.execution.executor import Executor
from onnxlab.verdict.execution.task import Task
from onnxlab.verdict.options import DEFAULT_SAMPLES
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Context, Trial
from onnxlab.verdict.steps import streams
from onnxlab.wording import plain, quote

_MOST_NAMED_SIZES = 6
_MOST_GENERATED = 1_000_000  # samples, each of which leaves its figures in memory


class Sampler:
    """Runs the samples in order. Where both models reject generated inputs, it tries other usual ones."""

    def __init__(self, pair: Pair, data: Data, feeds: Feeds, executor: Executor, is_random: bool) -> None:
        self._pair, wanted = pair, pair.options.samples
        self._is_random = is_random  # whether the models draw random numbers
        self._data, self._feeds, self._wanted, self._executor = data, feeds, wanted, executor
        self._choices = feeds.dimensions.choices()
        self.repeats_rows = False  # whether every sample holds the same rows of the user's
        self.notes: dict[str, str] = {}  # by their cause, such as the choice that helped

    @property
    def choice(self) -> Choice:
        """The way of making inputs that suited the first sample."""
        return self._choices[0]

    def trials(self) -> Iterator[Trial]:
        if self._pair.options.steps is True:
            stream = streams.record(self._pair, self._data, self._feeds, self.choice)
            first = stream[0].feed
            task = Task(0, first, Context(output_stats.rows_of(first, stream[0].labels)), length=stream)
            yield with_sizes(self._executor.execute(task), self._feeds)
            return
        batches, total = self._batches()
        pending: deque[tuple[Batch, Task]] = deque()

        def tasks(numbered: Iterable[tuple[int, Batch]]) -> Iterator[Task]:
            for number, batch in numbered:
                task = self._task(number, batch)
                pending.append((self._as_fed(batch, task.feed), task))
                yield task

        numbered = enumerate(batches)
        progress.report("Running both models", 0, total)
        # The first sample runs alone, since it settles how the others are generated.
        for part in (itertools.islice(numbered, 1), numbered):
            for trial in self._executor.execute_all(tasks(part)):
                batch, task = pending.popleft()
                trial = self._most_telling(trial, batch, task)
                trial = trial._replace(sample=trial.sample._replace(files=batch.files))
                yield with_sizes(trial, self._feeds)
                if trial.sample.timed_out:
                    return
                progress.report("Running both models", trial.sample.number + 1, total)

    def _batches(self) -> tuple[Iterable[Batch], int]:
        """The user's part of each sample, and how many samples there are, if that is known."""
        if not self._data.is_single:
            known = [count for count in (self._wanted, self._data.count) if count]
            return self._data.first(self._wanted), min(known, default=0)
        (batch,) = self._data
        is_partial = bool(self._feeds.missing(batch.values))
        count = self._wanted or (DEFAULT_SAMPLES if is_partial else 1)
        if count > 1 and not (is_partial or self._is_random):
            self.notes["samples"] = f"One sample was run, not {count:,}, since all would be the same."
            count = 1
        if count > _MOST_GENERATED:
            raise OptionError(
                f"samples is {count:,}, but at most {_MOST_GENERATED:,} are generated. Give fewer."
            )
        return itertools.repeat(batch, count), count

    def _as_fed(self, batch: Batch, feed: Feed) -> Batch:
        """The batch with the feed's copies. By the time of a retry, the user's arrays may hold others."""
        values = {name: feed.value(self._feeds.port(name, "inputs")) for name in batch.values}
        return batch._replace(values=values)

    def _task(self, number: int, batch: Batch) -> Task:
        try:
            feed = self._feeds.make(number, self.choice, batch.values)
        except OptionError as error:
            if not batch.files:
                raise
            raise OptionError(f"{error} That is what preprocess made of {quote(batch.files[0])}.") from error
        context = Context(
            output_stats.rows_of(feed, batch.labels), batch.labels, lengths=output_stats.lengths_of(feed)
        )
        if batch.labels is not None and len(batch.labels) != context.rows:
            raise OptionError(
                f"Sample {number} has {context.rows} rows, but labels of the shape {batch.labels.shape}. "
                "Give one label for each row."
            )
        if self._data.is_single and number == 0:
            given = (elements.shape(value) for value in self._as_fed(batch, feed).values.values())
            self.repeats_rows = any(shape and shape[0] == context.rows for shape in given)
        if self._pair.options.steps and number == 0:
            streams.check_wiring(self._pair, feed)
        return Task(number, feed, context, draw=number, length=self._pair.options.steps)

    def _most_telling(self, first: Trial, batch: Batch, task: Task) -> Trial:
        """The first trial that shows something; failing that, one that at least ran."""
        is_generated = any(why != "given" for why in task.feed.why.values())
        if not first.sample.shows_nothing or not is_generated:
            return first
        fallback = first
        for choice, feed in self._other_feeds(task, batch):
            context = task.context._replace(
                rows=output_stats.rows_of(feed), lengths=output_stats.lengths_of(feed)
            )
            trial = self._executor.execute(task._replace(feed=feed, context=context))
            if not trial.sample.shows_nothing or trial.sample.timed_out:
                self._note_retry(fallback, choice)
                if task.number == 0:
                    self._choices.sort(key=lambda other: other != choice)
                return trial
            if fallback.sample.errors and not trial.sample.errors:
                fallback = trial
        del self._choices[1:]  # None of them helped, so spare the other samples.
        return fallback

    def _other_feeds(self, task: Task, batch: Batch) -> Iterator[tuple[Choice, Feed]]:
        tried = [(task.feed.sizes, task.feed.why)]
        for choice in self._choices[1:]:
            try:
                feed = self._feeds.make(task.number, choice, batch.values)
            except TooLarge:
                continue
            if (recipe := (feed.sizes, feed.why)) not in tried:
                tried.append(recipe)
                yield choice, feed

    def _note_retry(self, failed: Trial, choice: Choice) -> None:
        cause = f"failed ({failed.sample.errors['A']})" if failed.sample.errors else "gave only NaN"
        self.notes.setdefault(
            choice.description,
            f"Both models {cause} on the inputs first tried for sample {failed.sample.number}, "
            f"so it has {choice.description}.",
        )


def with_sizes(trial: Trial, feeds: Feeds) -> Trial:
    """The trial with the sizes of its dynamic dimensions put into words."""
    names = feeds.dimensions.names[:_MOST_NAMED_SIZES]
    sizes = ", ".join(f"{plain(name)}={trial.feed.sizes[name]}" for name in names)
    return trial._replace(sample=trial.sample._replace(sizes=sys.intern(sizes)))

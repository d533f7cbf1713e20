"""The course of a comparison: the ordinary samples, and then the search for a counterexample."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from onnxlab import progress
from onnxlab.errors import OptionError
from onnxlab.inputs.data import Data, Inputs
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.runners.pool import borrow
from onnxlab.verdict import output_stats
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.execution.executor import Executor, LocalExecutor
from onnxlab.verdict.execution.seeding import Seeder
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Evidence
from onnxlab.verdict.sampling import Sampler, with_sizes
from onnxlab.verdict.search import Search
from onnxlab.verdict.worst_samples import WorstSamples
from onnxlab.wording import quote, quoted

_MOST_NAMED_SETTINGS = 5


def gather(
    criteria: Criteria, inputs: Inputs | None, client: Any = None, keeps_all: bool = False
) -> Evidence:
    """Run all that a verdict needs. With `keeps_all`, the evidence holds the tensors of every sample."""
    pair, options = criteria.pair, criteria.pair.options
    feeds, data = _sources(pair, inputs)
    is_filled = data.is_single and options.fill != "random"  # Then all rows are alike.
    changes, worst = Changes(pair), WorstSamples(criteria, keeps_all)
    with progress.shown(), ThreadPoolExecutor(1) as pool, _executor(criteria, changes, client) as executor:
        # The search and blame both need the alignment, and this process is idle while the worker runs.
        pool.submit(changes.align)
        sampler = Sampler(data, feeds, options.samples, executor, bool(Seeder(pair).draws))
        samples, first, found = [], None, None
        for trial in sampler.trials():
            first, found = first or trial, found or trial.unoptimized
            samples.append(trial.sample)
            worst.offer(trial._replace(unoptimized=None))
        if first is None:
            raise OptionError("inputs holds no sample. If it is an iterator, it may have been used up.")
        evidence = Evidence(
            pair,
            changes,
            samples,
            worst.trials,
            worst.outputs,
            dimensions={name: first.feed.sizes[name] for name in feeds.dimensions.names},
            choice=sampler.choice,
            notes=[*sampler.notes.values(), *_left_out(data)],
            caveats=list(_fixed_sizes(pair, feeds)),
            repeats=len(samples) if sampler.repeats_rows or is_filled else 1,
        )
        judge = Judge(evidence, criteria)
        judge.check_metrics()
        if judge.verdict != "match":
            return replace(evidence, search_is_due=bool(options.search))
        if not found and options.search and _may_differ(pair, changes):
            evidence = replace(evidence, search=Search(judge, feeds, sampler.choice, first, executor).run())
            found = evidence.search.found if evidence.search else None
    if found is None:
        return replace(evidence, notes=[*evidence.notes, *_unfelt(changes)])
    found = found._replace(sample=found.sample._replace(number=len(samples), is_added=True))
    worst.offer(found := with_sizes(found, feeds))
    samples = [*samples, found.sample]
    return replace(
        evidence,
        search_is_due=bool(options.search),
        samples=samples,
        trials=worst.trials,
        outputs=worst.outputs,
    )


def feed_again(evidence: Evidence, number: int, inputs: Inputs | None) -> Feed | None:
    """A sample that was not kept, read or generated again; None if that does not give the same sample."""
    feeds, data = _sources(evidence.pair, inputs)
    batch = next(itertools.islice(data, 0 if data.is_single else number, None), None)
    if batch is None:
        return None
    wanted = repr(evidence.samples[number].fed)  # as text, in which NaN equals NaN
    for choice in (evidence.choice, *feeds.dimensions.choices()):
        with suppress(TooLarge):
            if repr(tuple(output_stats.fed(feed := feeds.make(number, choice, batch.values)))) == wanted:
                return feed
    return None


def _sources(pair: Pair, inputs: Inputs | None) -> tuple[Feeds, Data]:
    options, models = pair.options, (pair.a.model, pair.b.model)
    feeds = Feeds(models, pair.inputs, options.seed, options.dims, options.ranges, options.fill)
    return feeds, Data(inputs, pair.a.model, feeds, options.batch_size, options.labels)


@contextmanager
def _executor(criteria: Criteria, changes: Changes, client: Any) -> Iterator[Executor]:
    if client is not None:
        from onnxlab.verdict.execution.cluster import on_cluster  # Dask is optional.

        with on_cluster(client, criteria, changes.bodies) as executor:
            yield executor
    else:
        with borrow(criteria.pair.options.timeout) as worker:
            yield LocalExecutor(criteria, changes, changes.bodies, worker)


def _may_differ(pair: Pair, changes: Changes) -> bool:
    """The same graph under the same settings computes the same, so there is nothing to search for."""
    differ = not changes.same_graph or pair.a.runtime != pair.b.runtime
    return differ and not pair.is_stored


def _left_out(data: Data) -> Iterator[str]:
    if data.left_out:
        yield f"No model takes these entries of inputs, so they were left out: {quoted(list(data.left_out))}."


def _fixed_sizes(pair: Pair, feeds: Feeds) -> Iterator[str]:
    for name, size in feeds.dimensions.fixed.items():
        if name not in pair.options.dims:
            yield f"one model fixes {quote(name)} at {size}, so no other size was tried"


def _unfelt(changes: Changes) -> Iterator[str]:
    if settings := changes.settings():
        more = len(settings) - _MOST_NAMED_SETTINGS
        listed = "; ".join(settings[:_MOST_NAMED_SETTINGS]) + (f"; and {more} more" if more > 0 else "")
        yield f"No sample felt these changed attributes or weights beyond the tolerance: {listed}."

"""The course of a comparison: the ordinary samples, and then the search for a counterexample."""

import itertools
from collections.abc import Collection, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from onnxlab import progress
from onnxlab.errors import OptionError
from onnxlab.graph.ports import Port
from onnxlab.inputs import decoder, prompts
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.inputs.sources.data import Data, Inputs
from onnxlab.inputs.sources.sharing import Reader
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict import output_stats
from onnxlab.verdict.alone import regions
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.execution.executor import Executor, LocalExecutor
from onnxlab.verdict.execution.seeding import Seeder
from onnxlab.verdict.execution.shared_runs import SharedRuns
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Alone, Evidence, Trial
from onnxlab.verdict.sampling import Sampler, with_sizes
from onnxlab.verdict.search import Search, strategies
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import filling
from onnxlab.verdict.steps.feeds import StepFeeds
from onnxlab.verdict.steps.recording import Recording
from onnxlab.verdict.steps.warming import WarmFeeds
from onnxlab.verdict.worst_samples import WorstSamples
from onnxlab.wording import quote, quoted

_MOST_NAMED_SETTINGS = 5


def gather(
    criteria: Criteria, inputs: Inputs | None, client: Any = None, keeps_all: bool = False
) -> Evidence:
    """Run all that a verdict needs. With `keeps_all`, the evidence holds the tensors of every sample."""
    course = gathering(criteria, inputs, client, keeps_all)
    with closing(course):
        while True:
            try:
                next(course)
            except StopIteration as end:
                return end.value


def gathering(
    criteria: Criteria,
    inputs: Inputs | Reader | None,
    client: Any = None,
    keeps_all: bool = False,
    shared: SharedRuns | None = None,
) -> Generator[None, None, Evidence]:
    """As `gather`, but it pauses before each ordinary sample, so that comparisons can keep in step."""
    pair, options = criteria.pair, criteria.pair.options
    changes, worst = Changes(pair), WorstSamples(criteria, keeps_all)
    with (
        progress.shown(),
        ThreadPoolExecutor(1) as pool,
        nullcontext(shared.worker) if shared else borrow(options.timeout) as worker,
        _executor(criteria, changes, client, worker, shared) as executor,
    ):
        feeds, data = _sources(pair, inputs, worker)
        is_filled = data.is_single and options.fill != "random"  # Then all rows are alike.
        # The search and blame both need the alignment, and this process is idle while the worker runs.
        if not options.steps:  # Those have no search, and keep this process busy.
            pool.submit(changes.align)
        sampler = Sampler(pair, data, feeds, executor, bool(Seeder(pair).draws))
        samples, first, found = [], None, None
        recorded = Recording[Feed]()
        yield
        for trial in sampler.trials():
            first, found = first or trial, found or trial.unoptimized
            samples.append(trial.sample)
            worst.offer(trial._replace(unoptimized=None))
            if options.generates:
                recorded.append(trial.feed)
            yield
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
            prompts=recorded,
        )
        judge = Judge(evidence, criteria)
        judge.check_metrics()

        def with_sample(trial: Trial) -> Evidence:
            trial = trial._replace(sample=trial.sample._replace(number=len(evidence.samples), is_added=True))
            worst.offer(trial := with_sizes(trial, feeds))
            return replace(
                evidence,
                samples=[*evidence.samples, trial.sample],
                trials=worst.trials,
                outputs=worst.outputs,
            )

        if options.search and not pair.is_stored and (empty := judge.empty_outputs):
            space = InputSpace(pair, feeds, sampler.choice, first.feed)
            if filling_trial := Search(judge, space, executor).first_to_fill(filling.attempts(space), empty):
                first, evidence = filling_trial, with_sample(filling_trial)
                judge = Judge(evidence, criteria)
        if judge.verdict == "match" and not found and _is_worth_searching(evidence):
            search = _searched(judge, InputSpace(pair, feeds, sampler.choice, first.feed), executor)
            if not search.found and changes.regions:
                evidence = replace(evidence, alone=regions.for_verdict(judge, search, worker))
            evidence, found = replace(evidence, search=search.result), search.found
    if judge.verdict != "match" or found:
        evidence = with_sample(found) if found and judge.verdict == "match" else evidence
        return replace(evidence, search_is_due=bool(options.search))
    return replace(evidence, notes_on_a_match=list(_unfelt(changes)))


def _searched(judge: Judge, space: InputSpace, executor: Executor) -> Search:
    search = Search(judge, space, executor)
    if (pair := space.pair).options.search:
        search.run(strategies.for_models(space, judge.evidence.changes, judge.is_suspect))
        if not search.found and pair.interfaces.has_state and pair.has_two_graphs and pair.results:
            search.run_steps()
    return search


def feed_again(evidence: Evidence, number: int, inputs: Inputs | None) -> Feed | None:
    """A sample that was not kept, read or generated again; None if that does not give the same sample."""
    if number < len(evidence.prompts):
        return evidence.prompts[number]
    with borrow(evidence.pair.options.timeout) as worker:
        feeds, data = _sources(evidence.pair, inputs, worker)
        batch = next(itertools.islice(data, 0 if data.is_single else number, None), None)
        if batch is None:
            return None
        wanted = repr(evidence.samples[number].fed)  # as text, in which NaN equals NaN
        for choice in (evidence.choice, *feeds.dimensions.choices()):
            with suppress(TooLarge):
                if repr(tuple(output_stats.fed(feed := feeds.make(number, choice, batch.values)))) == wanted:
                    return feed
    return None


def remaining_regions(
    judge: Judge, known: Mapping[int, Alone], trusted: Collection[Port]
) -> Mapping[int, Alone]:
    """Test alone the regions that are not `known`. The `trusted` pairs correspond, whatever their values."""
    evidence, pair = judge.evidence, judge.evidence.pair
    ran = [trial for _, trial in sorted(evidence.trials.items()) if not trial.sample.errors]
    is_wanted = pair.options.search != 0 and not pair.options.steps and not regions.admits_more(judge)
    rest = [region for region in evidence.changes.regions if region.number not in known]
    if not (ran and rest and is_wanted):
        return known
    with progress.shown(), borrow(pair.options.timeout) as worker:
        space = InputSpace(pair, _feeds(pair, worker), evidence.choice, ran[0].feed)
        return {**known, **regions.for_coverage(judge, space, worker, rest, trusted)}


def _feeds(pair: Pair, worker: Worker) -> Feeds:
    options, models = pair.options, (pair.a.model, pair.b.model)
    if options.steps:
        return StepFeeds(pair)
    if pair.interfaces.has_state:
        return WarmFeeds(pair, worker)
    return Feeds(models, pair.inputs, options.seed, options.dims, options.ranges, options.fill)


def _sources(pair: Pair, inputs: Inputs | Reader | None, worker: Worker) -> tuple[Feeds, Data]:
    options, feeds = pair.options, _feeds(pair, worker)
    reader = pair.interfaces.a.decoder
    if options.tokenizer is not None and not reader:
        reader = decoder.find(pair.a.model, pair.interfaces.a.wiring)
    if reader and options.preprocess is None:
        tokenized = partial(
            prompts.as_feeds, decoder=reader, tokenizer=options.tokenizer, batch_size=options.batch_size
        )
        inputs = inputs.converted(tokenized) if isinstance(inputs, Reader) else tokenized(inputs)
    return feeds, Data(inputs, pair.a.model, feeds, options.batch_size, options.labels, options.preprocess)


@contextmanager
def _executor(
    criteria: Criteria, changes: Changes, client: Any, worker: Worker, shared: SharedRuns | None
) -> Iterator[Executor]:
    if client is not None:
        from onnxlab.verdict.execution.cluster import on_cluster  # Dask is optional.

        with on_cluster(client, criteria, changes.bodies, shared.name if shared else None) as executor:
            yield executor
    elif shared:
        member = shared.join()
        with closing(LocalExecutor(criteria, changes, changes.bodies, worker, member)) as executor:
            try:
                yield executor
            finally:
                member.leave()
    else:
        yield LocalExecutor(criteria, changes, changes.bodies, worker)


def _is_worth_searching(evidence: Evidence) -> bool:
    """The same graph under the same settings computes the same. A branch that never ran is in doubt."""
    pair, changes = evidence.pair, evidence.changes
    if pair.options.steps:
        return False
    if pair.options.search is None:
        return bool(changes.unreached(evidence.visited))
    may_differ = not changes.same_graph or pair.a.runtime != pair.b.runtime
    return bool(pair.options.search) and may_differ and not pair.is_stored


def _left_out(data: Data) -> Iterator[str]:
    if data.note:
        yield data.note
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

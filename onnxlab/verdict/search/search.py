"""The search itself: try each edge in turn, until one shows a fault."""

from collections import deque
from collections.abc import Iterator

from onnxlab import progress
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.verdict import output_stats
from onnxlab.verdict.changes import Body
from onnxlab.verdict.execution.executor import Executor, Purpose, Task
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.output_stats import Context
from onnxlab.verdict.records import EdgeCaseResult, SearchResult, Trial
from onnxlab.verdict.search.edge_cases import Attempt, EdgeCase
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.shrinking import Counterexample, Shrinker
from onnxlab.verdict.search.strategies import generic
from onnxlab.verdict.search.strategies.targeted import Targeting
from onnxlab.verdict.search.triage import Ruling, Triage

DEFAULT_SAMPLES = 200
_FIRST_NUMBER = 1000  # seeds the values of the search, apart from those of the ordinary samples
_FEW_ELEMENTS = 32  # In an input with fewer, one draw may well miss what an edge is after.
_DRAWS = 3  # for such an input
_MOST_PARTS = 3


class Search:
    """One search. `judge` holds the ordinary samples, and `first` is the one that the edges start from."""

    def __init__(self, judge: Judge, feeds: Feeds, choice: Choice, first: Trial, executor: Executor) -> None:
        evidence, self._executor = judge.evidence, executor
        self._space = InputSpace(evidence.pair, feeds, choice, first.feed)
        self._targeting = Targeting(self._space, evidence.changes)
        self._triage = Triage(judge, self._space)
        self._number = len(evidence.samples)  # that a counterexample will have
        wanted = evidence.pair.options.search
        self._allowed = DEFAULT_SAMPLES if wanted is True else int(wanted or 0)
        self._used = 0
        self._visited: set[Body] = set()
        typical = dict.fromkeys(evidence.pair.outputs, 0.0)
        for finding in judge.findings:
            typical[finding.port] = max(typical[finding.port], finding.reading.typical)
        self._typical = tuple(typical.values())

    def run(self) -> SearchResult:
        edges, results, untried, found = self._edges(), [], [], None
        for done, edge in enumerate(edges):
            progress.report(f"Searching: {edge.name}", done, len(edges))
            if self._used >= self._allowed:
                untried.append(edge.name)
                continue
            result, found = self._try(edge)
            results += [result] if result else []
            if found:
                break
        return SearchResult(results, found, untried, frozenset(self._visited))

    def _edges(self) -> list[EdgeCase]:
        """What a graph provides for is real, even if it would be doubtful otherwise."""
        aimed, real = (
            list(self._targeting.edges()),
            [edge for edge in generic.real(self._space) if edge.attempts],
        )
        names = {edge.name for edge in aimed}
        return [
            *aimed,
            *real,
            *(e for e in generic.doubtful(self._space) if e.attempts and e.name not in names),
        ]

    def _try(self, edge: EdgeCase) -> tuple[EdgeCaseResult | None, Trial | None]:
        """An edge's row, unless the user's limits rule the edge out, and the sample that differs, if any."""
        before, told, found = self._used, list[tuple[Ruling, str]](), None
        for outcome, example in self._outcomes(edge):
            if example and outcome.status == "differs":
                found, outcome = self._shrunk(edge, example, outcome)
                told.append((outcome, found.sample.edge))
                break
            told.append((outcome, self._space.clause(example.attempt, example.varied) if example else ""))
        if not told:
            return None, None
        outcome, when = max(told, key=lambda each: each[0].weight)
        detail = (
            f"when {when}, {outcome.detail}" if outcome.status in ("differs", "warning") else outcome.detail
        )
        return EdgeCaseResult(edge.name, edge.why, self._used - before, outcome.status, detail, when), found

    def _outcomes(self, edge: EdgeCase) -> Iterator[tuple[Ruling, Counterexample | None]]:
        """What each attempt shows, and the sample behind it, unless that was too large to run."""
        pending = deque(self._attempts(edge))
        while pending and self._used < self._allowed:
            attempt = pending.popleft()
            try:
                example = self._attempt(attempt)
            except TooLarge as error:
                yield Ruling("skipped", f"{error}; try dims={dict(attempt.sizes)} yourself"), None
                continue
            if example:
                outcome = self._triage.outcome(edge, example.trial)
                if outcome.status == "skipped":  # A may reject only one of the changes.
                    pending.extend(attempt.parts()[:_MOST_PARTS])
                yield outcome, example

    def _attempts(self, edge: EdgeCase) -> Iterator[Attempt]:
        yield from edge.attempts
        if edge.standing == "doubtful" or len(edge.attempts) > _DRAWS or not self._space.is_cheap:
            return
        numbers = self._space.ports("float", "integer")
        for attempt in edge.attempts:
            ports = attempt.changes or self._space.feeds.inputs
            if any(port in numbers and self._space.elements(port) < _FEW_ELEMENTS for port in ports):
                yield from [attempt] * (_DRAWS - 1)

    def _attempt(self, attempt: Attempt) -> Counterexample | None:
        """Run an attempt, unless the user's limits leave nothing of it."""
        if (varied := self._space.make(attempt, _FIRST_NUMBER + self._used)) is None:
            return None
        self._used += 1
        trial = self._run(varied.feed, "glance")
        if self._space.draws and self._triage.is_undecided(trial):
            trial = self._run(varied.feed)
        if trial.sample.timed_out:
            self._allowed = 0  # Each further sample might take as long.
        return Counterexample(attempt, varied, trial)

    def _run(self, feed: Feed, purpose: Purpose = "edge") -> Trial:
        context = Context(output_stats.rows_of(feed), least_typical=self._typical)
        trial = self._executor.execute(Task(self._number, feed, context, purpose=purpose))
        self._visited |= trial.sample.visited
        return trial.unoptimized or trial

    def _shrunk(self, edge: EdgeCase, example: Counterexample, outcome: Ruling) -> tuple[Trial, Ruling]:
        """The smallest counterexample that stands up to triage, labelled with what is unusual about it."""
        progress.report("Shrinking the input")
        failed = bool(example.trial.sample.errors)

        def differing(feed: Feed) -> Trial | None:
            trial = self._run(feed)
            return trial if self._triage.suspects(trial) and bool(trial.sample.errors) == failed else None

        first, *smaller = Shrinker(self._space, _FIRST_NUMBER + self._used - 1, differing).steps(example)
        example = first
        for step in reversed(smaller):
            if (again := self._triage.outcome(edge, step.trial)).status == "differs":
                example, outcome = step, again
                break
        feed, sample = example.trial.feed, example.trial.sample
        feed = feed._replace(why=feed.why | dict.fromkeys(example.varied.ports, f"the search: {edge.name}"))
        sample = sample._replace(
            edge=self._space.clause(example.attempt, example.varied), fed=tuple(output_stats.fed(feed))
        )
        return example.trial._replace(sample=sample, feed=feed), outcome

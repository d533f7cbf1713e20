"""The search itself: try each edge in turn, until one shows a fault."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

from onnxlab import progress
from onnxlab.errors import OptionError, RunError
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed, TooLarge
from onnxlab.metrics import elements
from onnxlab.verdict import output_stats
from onnxlab.verdict.changes import Body
from onnxlab.verdict.execution.executor import Executor
from onnxlab.verdict.execution.task import Purpose, Task
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.records import Context, EdgeCaseResult, SearchResult, Trial
from onnxlab.verdict.search.edge_cases import Attempt, EdgeCase
from onnxlab.verdict.search.input_space import SEARCHED, InputSpace
from onnxlab.verdict.search.shrinking import Counterexample, Shrinker
from onnxlab.verdict.search.strategies import steps
from onnxlab.verdict.search.triage import Ruling, Triage

DEFAULT_SAMPLES = 200
_FIRST_NUMBER = 1000  # seeds the values of the search, apart from those of the ordinary samples
_FEW_ELEMENTS = 32  # In an input with fewer, one draw may well miss what an edge is after.
_DRAWS = 3  # for such an input
_MOST_PARTS = 3


class Search:
    """One search. `judge` holds the ordinary samples, which agreed. It stops once it has `found` a fault."""

    def __init__(self, judge: Judge, space: InputSpace, executor: Executor) -> None:
        evidence, self.space, self._executor = judge.evidence, space, executor
        self._triage = Triage(judge, space)
        self._number = len(evidence.samples)  # that a counterexample will have
        self._wanted = evidence.pair.options.search
        self._allowed = DEFAULT_SAMPLES if self._wanted is True else int(self._wanted or 0)
        self._used = 0
        self._is_thorough = False
        self._rows: list[EdgeCaseResult] = []
        self._untried: list[str] = []
        self._too_large = 0  # attempts
        self.found: Trial | None = None
        self.reaching: dict[Body, Feed] = {}  # the last sample in which each body ran
        self._typical: dict[Port, float] = {}
        for finding in judge.findings:
            self._typical[finding.port] = max(self._typical.get(finding.port, 0), finding.reading.typical)

    @property
    def result(self) -> SearchResult:
        return SearchResult(self._rows, self._untried, self.visited)

    @property
    def visited(self) -> frozenset[Body]:
        return frozenset(self.reaching)

    @property
    def was_short_of_room(self) -> bool:
        return bool(self._too_large or self._untried)

    def run(self, edges: Sequence[EdgeCase], is_thorough: bool = False) -> bool:
        """Try these edge cases, and say whether there was room for every attempt.

        A thorough search has reason to expect a fault. It also runs with the optimizers off, and only a
        number that the user gave limits it.
        """
        edges, too_large, self._is_thorough = (
            [edge for edge in edges if edge.attempts],
            self._too_large,
            is_thorough,
        )
        if is_thorough and self._wanted is True and self._allowed:
            self._allowed = self._used + DEFAULT_SAMPLES
        for done, edge in enumerate(edges):
            progress.report(f"Searching: {edge.name}", done, len(edges))
            if self._used >= self._allowed:
                self._untried.append(edge.name)
                continue
            row, self.found = self._try(edge)
            self._rows += [row] if row else []
            if self.found:
                break
        return self._too_large == too_large and self._used < self._allowed

    def run_steps(self) -> None:
        """Let each model go on from its own state for a while. Only the user's number limits it."""
        edge = steps.EDGE
        if not self._allowed or (self._wanted is not True and self._used >= self._allowed):
            self._untried.append(edge.name)
            return
        try:
            feed, length = steps.short_run(self.space, _FIRST_NUMBER + self._used)
            context = Context(output_stats.rows_of(feed))
            trial = self._executor.execute(Task(self._number, feed, context, purpose="edge", length=length))
        except (OptionError, RunError) as error:
            self._rows.append(EdgeCaseResult(edge.name, edge.why, 0, "skipped", str(error)))
            return
        self._used += 1
        status, detail = self._triage.outcome(edge, trial)
        detail = f"when {steps.CLAUSE}, {detail}" if status in ("differs", "warning") else detail
        self._rows.append(EdgeCaseResult(edge.name, edge.why, 1, status, detail, steps.CLAUSE))
        if status == "differs":
            self.found = trial._replace(sample=trial.sample._replace(edge=steps.CLAUSE))

    def first_to_fill(self, attempts: Sequence[Attempt], outputs: Sequence[Port]) -> Trial | None:
        """A sample in which these outputs hold something on either side, or else one in which some do."""
        best, most = None, 0
        for attempt in attempts:
            progress.report("Searching for an input that fills the outputs")
            with suppress(TooLarge):
                if self._used < self._allowed and (example := self._attempt(attempt)):
                    trial = example.trial
                    sizes = (
                        [
                            elements.flatten(trial.judged[0].get(port.a or "")),
                            elements.flatten(trial.judged[1].get(port.b or "")),
                        ]
                        for port in outputs
                    )
                    filled = sum(any(row.size for _, row in each) for each in sizes)
                    if filled > most and "A" not in trial.sample.errors and not trial.sample.shows_nothing:
                        best, most = self._labelled(example, "filled outputs"), filled
            if most == len(outputs):
                break
        return best

    def _try(self, edge: EdgeCase) -> tuple[EdgeCaseResult | None, Trial | None]:
        """An edge's row, unless the user's limits rule the edge out, and the sample that differs, if any."""
        before, told, found = self._used, list[tuple[Ruling, str]](), None
        for outcome, example in self._outcomes(edge):
            if example and outcome.status == "differs":
                found, outcome = self._shrunk(edge, example, outcome)
                told.append((outcome, found.sample.edge))
                break
            told.append((outcome, self.space.clause(example.attempt, example.varied) if example else ""))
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
                self._too_large += 1
                yield Ruling("skipped", f"{error}; try dims={dict(attempt.sizes)} yourself"), None
                continue
            if example:
                outcome = self._triage.outcome(edge, example.trial)
                if outcome.status == "skipped":  # A may reject only one of the changes.
                    pending.extend(attempt.parts()[:_MOST_PARTS])
                yield outcome, example

    def _attempts(self, edge: EdgeCase) -> Iterator[Attempt]:
        yield from edge.attempts
        if edge.standing == "doubtful" or len(edge.attempts) > _DRAWS or not self.space.is_cheap:
            return
        numbers = self.space.ports("float", "integer")
        for attempt in edge.attempts:
            ports = attempt.changes or self.space.feeds.inputs
            if any(port in numbers and self.space.elements(port) < _FEW_ELEMENTS for port in ports):
                yield from [attempt] * (_DRAWS - 1)

    def _attempt(self, attempt: Attempt) -> Counterexample | None:
        """Run an attempt, unless the user's limits leave nothing of it."""
        if (varied := self.space.make(attempt, _FIRST_NUMBER + self._used)) is None:
            return None
        self._used += 1
        trial = self._run(varied.feed, "glance")
        if self.space.draws and self._triage.is_undecided(trial):
            trial = self._run(varied.feed)
        if trial.sample.timed_out:
            self._allowed = 0  # Each further sample might take as long.
        return Counterexample(attempt, varied, trial)

    def _run(self, feed: Feed, purpose: Purpose = "edge") -> Trial:
        context = Context(output_stats.rows_of(feed), least_typical=self._typical)
        trial = self._executor.execute(
            Task(self._number, feed, context, purpose=purpose, is_thorough=self._is_thorough)
        )
        if trial.sample.visited and not self._triage.is_lost(trial):  # Such a run vouches for no branch.
            self.reaching |= dict.fromkeys(trial.sample.visited, feed)
        return trial.unoptimized or trial

    def _shrunk(self, edge: EdgeCase, example: Counterexample, outcome: Ruling) -> tuple[Trial, Ruling]:
        """The smallest counterexample that stands up to triage."""
        progress.report("Shrinking the input")
        failed = bool(example.trial.sample.errors)

        def differing(feed: Feed) -> Trial | None:
            trial = self._run(feed)
            return trial if self._triage.suspects(trial) and bool(trial.sample.errors) == failed else None

        first, *smaller = Shrinker(self.space, _FIRST_NUMBER + self._used - 1, differing).steps(example)
        example = first
        for step in reversed(smaller):
            if (again := self._triage.outcome(edge, step.trial)).status == "differs":
                example, outcome = step, again
                break
        return self._labelled(example, edge.name), outcome

    def _labelled(self, example: Counterexample, edge: str) -> Trial:
        feed, sample = example.trial.feed, example.trial.sample
        feed = feed._replace(why=feed.why | dict.fromkeys(example.varied.ports, f"{SEARCHED}: {edge}"))
        clause = self.space.clause(example.attempt, example.varied)
        return example.trial._replace(
            sample=sample._replace(edge=clause, fed=tuple(output_stats.fed(feed))), feed=feed
        )

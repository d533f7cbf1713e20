"""The search itself: try each edge in turn, until one shows a fault."""

from collections import deque
from collections.abc import Iterator

from onnxlab import progress
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.verdict import reading
from onnxlab.verdict.changes import Body
from onnxlab.verdict.examiner import Examiner, Purpose, Task
from onnxlab.verdict.judging import Judge
from onnxlab.verdict.reading import Context
from onnxlab.verdict.records import EdgeResult, SearchResult, Trial
from onnxlab.verdict.search import usual
from onnxlab.verdict.search.aimed import Aiming
from onnxlab.verdict.search.edges import Attempt, Edge
from onnxlab.verdict.search.ground import Ground
from onnxlab.verdict.search.shrinking import Find, Shrinker
from onnxlab.verdict.search.vetting import Outcome, Vetting

DEFAULT_SAMPLES = 200
_FIRST_NUMBER = 1000  # seeds the values of the search, apart from those of the ordinary samples
_FEW_ELEMENTS = 32  # In an input with fewer, one draw may well miss what an edge is after.
_DRAWS = 3  # for such an input
_MOST_PARTS = 3


class Search:
    """One search. `judge` holds the ordinary samples, and `first` is the one that the edges start from."""

    def __init__(self, judge: Judge, feeds: Feeds, choice: Choice, first: Trial, examiner: Examiner) -> None:
        evidence, self._examiner = judge.evidence, examiner
        self._ground = Ground(evidence.pair, feeds, choice, first.feed)
        self._aiming = Aiming(self._ground, evidence.changes)
        self._vetting = Vetting(judge, self._ground, self._aiming, self._run)
        self._is_close_call = self._vetting.is_close_call(judge.findings)
        self._number = len(evidence.samples)  # that a find will have
        wanted = evidence.pair.options.search
        self._allowed = DEFAULT_SAMPLES if wanted is True else int(wanted)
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

    def _edges(self) -> list[Edge]:
        """What a graph provides for is real, even if it would be doubtful otherwise."""
        aimed, real = list(self._aiming.edges()), [edge for edge in usual.real(self._ground) if edge.attempts]
        names = {edge.name for edge in aimed}
        return [
            *aimed,
            *real,
            *([usual.close_call(self._ground)] if self._is_close_call else []),
            *(e for e in usual.doubtful(self._ground) if e.attempts and e.name not in names),
        ]

    def _try(self, edge: Edge) -> tuple[EdgeResult | None, Trial | None]:
        """An edge's row, unless the user's limits rule the edge out, and the sample that differs, if any."""
        before, told, found = self._used, list[tuple[Outcome, str]](), None
        for outcome, find in self._outcomes(edge):
            if find and outcome.status == "differs":
                found, outcome = self._shrunk(edge, find, outcome)
                told.append((outcome, found.sample.edge))
                break
            told.append((outcome, self._ground.clause(find.attempt, find.varied) if find else ""))
        if not told:
            return None, None
        outcome, when = max(told, key=lambda each: each[0].weight)
        detail = (
            f"when {when}, {outcome.detail}" if outcome.status in ("differs", "warning") else outcome.detail
        )
        return EdgeResult(edge.name, edge.why, self._used - before, outcome.status, detail, when), found

    def _outcomes(self, edge: Edge) -> Iterator[tuple[Outcome, Find | None]]:
        """What each attempt shows, and the sample behind it, unless that was too large to run."""
        pending = deque(self._attempts(edge))
        while pending and self._used < self._allowed:
            attempt = pending.popleft()
            try:
                find = self._attempt(attempt)
            except TooLarge as error:
                yield Outcome("skipped", f"{error}; try dims={dict(attempt.sizes)} yourself"), None
                continue
            if find:
                outcome = self._vetting.outcome(edge, find.trial)
                if outcome.status == "skipped":  # A may reject only one of the changes.
                    pending.extend(attempt.parts()[:_MOST_PARTS])
                yield outcome, find

    def _attempts(self, edge: Edge) -> Iterator[Attempt]:
        yield from edge.attempts
        if edge.standing == "doubtful" or len(edge.attempts) > _DRAWS or not self._ground.is_cheap:
            return
        numbers = self._ground.ports("float", "integer")
        for attempt in edge.attempts:
            ports = attempt.changes or self._ground.feeds.inputs
            if any(port in numbers and self._ground.elements(port) < _FEW_ELEMENTS for port in ports):
                yield from [attempt] * (_DRAWS - 1)

    def _attempt(self, attempt: Attempt) -> Find | None:
        """Run an attempt, unless the user's limits leave nothing of it."""
        if (varied := self._ground.make(attempt, _FIRST_NUMBER + self._used)) is None:
            return None
        self._used += 1
        trial = self._run(varied.feed, "glance")
        if self._ground.draws and self._vetting.suspects(trial):
            trial = self._run(varied.feed)
        if trial.sample.timed_out:
            self._allowed = 0  # Each further sample might take as long.
        return Find(attempt, varied, trial)

    def _run(self, feed: Feed, purpose: Purpose = "edge") -> Trial:
        context = Context(reading.rows_of(feed), least_typical=self._typical)
        trial = self._examiner.examine(Task(self._number, feed, context, purpose=purpose))
        self._visited |= trial.sample.visited
        return trial

    def _shrunk(self, edge: Edge, find: Find, outcome: Outcome) -> tuple[Trial, Outcome]:
        """The smallest form of a find that stands up to vetting, labelled with what is unusual about it."""
        progress.report("Shrinking the input")
        failed = bool(find.trial.sample.errors)

        def differing(feed: Feed) -> Trial | None:
            trial = self._run(feed)
            return trial if self._vetting.suspects(trial) and bool(trial.sample.errors) == failed else None

        first, *smaller = Shrinker(self._ground, _FIRST_NUMBER + self._used - 1, differing).steps(find)
        find = first
        for step in reversed(smaller):
            if (again := self._vetting.outcome(edge, step.trial)).status == "differs":
                find, outcome = step, again
                break
        feed, sample = find.trial.feed, find.trial.sample
        feed = feed._replace(why=feed.why | dict.fromkeys(find.varied.ports, f"the search: {edge.name}"))
        sample = sample._replace(
            edge=self._ground.clause(find.attempt, find.varied), fed=tuple(reading.fed(feed))
        )
        return find.trial._replace(sample=sample, feed=feed), outcome

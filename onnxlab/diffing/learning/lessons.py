"""Learn one rule for each distinct change, and find the regions that it explains."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from onnx import ModelProto

from onnxlab.alignment import Alignment
from onnxlab.alignment.regions import Region
from onnxlab.diffing.learning import guards, terms, variations, writing
from onnxlab.diffing.learning.draws import Effort
from onnxlab.diffing.learning.excerpts import Cutter, Excerpt, Form, NoRule
from onnxlab.diffing.learning.guards import KEEP, TIE, Guard
from onnxlab.diffing.learning.trials import Case, Trials
from onnxlab.errors import ModelError, PatternError, RewriteError
from onnxlab.graph import Model, Node, as_model, collector
from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.ranges import Range, Ranges
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.editing.upgrade import upgrade
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.ops import checks
from onnxlab.patterns.language import parser
from onnxlab.patterns.matching import search
from onnxlab.patterns.rewriting import passes
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.worker import Worker

# The rows of nodes before and after a region that may be why its change is right.
_ALONE = (0, 0)
_CONTEXTS = (_ALONE, (1, 0), (0, 1), (2, 2), (4, 0))
_MOST_GUESSES = 30  # at shapes that A's side takes
_SECONDS = 30.0  # for one run of one side
_MOST_BYTES = 2 << 30  # Made-up sizes may ask for any amount of memory.


@dataclass(frozen=True)
class Lesson:
    """A distinct change. Its status is `holds`, `differs`, `local`, `untested` or `no rule`."""

    status: str
    regions: tuple[int, ...]
    rule: str = ""
    reason: str = ""
    size: int = 0  # the nodes that the rule matches


def learn(alignment: Alignment) -> list[Lesson]:
    """Commonest first. Each region is in one lesson."""
    cutter, settled = Cutter(alignment), dict[int, Lesson]()
    pending = list(range(len(alignment.regions)))
    if not pending:
        return []
    with borrow(_SECONDS, _MOST_BYTES) as worker, collector.paused():
        for context in _CONTEXTS:
            # What fails alone may be right among its neighbours, as dropping a Relu after a Relu is.
            for lesson in _lessons(cutter, pending, context, worker):
                if lesson.status == "holds" or context == _ALONE:
                    settled |= dict.fromkeys(lesson.regions, lesson)
            failed = (number for number in pending if settled[number].status not in ("holds", "no rule"))
            pending = [number for number in failed if _may_rest_on_neighbours(alignment.regions[number])]
    alike: dict[tuple[str, ...], list[int]] = {}
    for number, lesson in sorted(settled.items()):
        kind = "" if lesson.rule else alignment.regions[number].kind
        alike.setdefault((lesson.rule, lesson.reason, kind), []).append(number)
    found = [replace(settled[numbers[0]], regions=tuple(numbers)) for numbers in alike.values()]
    return sorted(found, key=lambda lesson: -len(lesson.regions))


def _may_rest_on_neighbours(region: Region) -> bool:
    """Neighbours also hide a fault that few values show: at a tie, or between two settings of a node."""
    before, after = ([each.op for each in side] for side in (region.a, region.b))
    return before != after and not any(
        each.node and traits.decides(each.node) and each.op != "Cast" for each in region.vertices
    )


def _lessons(
    cutter: Cutter, numbers: list[int], context: tuple[int, int], worker: Worker
) -> Iterator[Lesson]:
    by_form: dict[Form, list[Excerpt]] = {}
    for number in numbers:
        try:
            excerpt = cutter.cut(number, *context)
        except NoRule as error:
            yield Lesson("no rule", (number,), reason=str(error))
        else:
            by_form.setdefault(excerpt.form, []).append(excerpt)
    for excerpts in by_form.values():
        excerpts.sort(key=lambda each: sum(tensor.size for tensor in each.tensors.values()))
        while excerpts:
            try:
                lesson = _Learner(cutter.alignment, excerpts).lesson(worker)
            except (NoRule, ModelError, PatternError) as error:
                lesson = Lesson("no rule", (excerpts[0].region,), reason=str(error))
            yield lesson
            done = set(lesson.regions)
            excerpts = [each for each in excerpts if each.region not in done]


class _Learner:
    """Learns from the first of some like excerpts, and sees which of the others that explains."""

    def __init__(self, alignment: Alignment, excerpts: list[Excerpt]) -> None:
        self._alignment, self._excerpts, self._first = alignment, excerpts, excerpts[0]
        self._explained = terms.explain(self._first)
        self._found: dict[str, set[frozenset[Node]]] = {}
        values = {key: self._first.value(key) for key in self._first.keys("ca")}
        self._literals = [guards.keep(key, value) for key, value in values.items() if guards.can_keep(value)]
        used = {key for term in self._explained.values() for key in terms.leaves(term)}
        if not all(key in used or guards.can_keep(values[key]) for key in self._first.keys("a")):
            raise NoRule("B drops an attribute that is too large to write out")

    def lesson(self, worker: Worker) -> Lesson:
        with Trials(self._first, self._explained, worker) as trials:
            own, fault = self._own_case(trials)
            if own is None and not fault:
                return self._unproven("untested", "A's nodes cannot be run alone, so the rule is untested")
            if own is None and self._first.is_retyped():
                reason = "B has another type here, and a rule keeps the types at its ends"
                return Lesson("no rule", self._alike(), reason=reason)
            if own is None and self._holds_within_ranges(worker):
                return self._unproven("local", "it is right only for the values that reach it in this model")
            if own is None and self._reads_only_sizes():
                return self._unproven("untested", "it rests on sizes that are worked out elsewhere in A")
            if own is None:
                return self._unproven("differs", f"the change is wrong: tested alone, B's side {fault}")
            if self._is_only_hidden(own, worker):
                return self._unproven("untested", "the nodes after the change refuse the inputs that show it")
            try:
                found = guards.find(self._first, self._explained, trials, own)
            except NoRule as error:
                return Lesson("no rule", _numbers(self._explaining(self._literals)), reason=str(error))
            if not trials.has_felt and (name := self._changed_attribute()):
                return self._unproven(
                    "untested", f"no trial felt that {name} changes, so they may miss its effect"
                )
            # The trials ran B's nodes. The text must do the same, or else be more modest.
            for chosen in (found, found + self._literals):
                if lesson := self._proven(chosen, trials, own):
                    return lesson
        return self._unproven("untested", "the rule's text does not give B's nodes")

    def _own_case(self, trials: Trials) -> tuple[Case | None, str]:
        """A case on which both sides agree, or else how they differ at the region's own sizes."""
        excerpt, fault = self._first, ""
        known = [excerpt.known(key) for key in excerpt.keys("x")]
        if any(
            (kind := excerpt.a.type_of(x.name, x.scope)) and not kind.HasField("tensor_type") for x in known
        ):
            return None, ""
        is_sure = all(x.rank is not None and None not in map(x.size, range(x.rank)) for x in known)
        for case in itertools.islice(variations.own_cases(excerpt), _MOST_GUESSES):
            small, is_huge = variations.shrunk(excerpt, case), variations.is_huge(excerpt, case)
            if (
                small
                and trials.run(small, Effort.THOROUGH).agrees
                and (is_huge or trials.run(case, Effort.GLANCE).agrees)
            ):
                return small, ""
            if is_huge:
                continue
            if (outcome := trials.run(case, Effort.THOROUGH)).agrees:
                return case, ""
            fault = fault or outcome.fault
            if fault and is_sure:
                break
        return None, fault

    def _holds_within_ranges(self, worker: Worker) -> bool:
        """Whether both sides agree on all that A can feed them, as they do if a dropped clamp was idle."""
        numbers, ranges, limits = self._alike(), _ranges(self._alignment.a), dict[str, Range]()
        for key in self._first.keys("x"):
            tensors = (each.tensors[key] for each in self._excerpts if each.region in numbers)
            hull = Range.around(end for x in tensors for end in ranges.of(x.name, x.scope))
            limits |= {key: hull} if hull != Range() else {}
        with Trials(self._first, self._explained, worker, limits) as trials:
            return bool(limits) and self._own_case(trials)[0] is not None

    def _reads_only_sizes(self) -> bool:
        """A simplifier may know some of those, of which random integers say nothing."""
        inputs = [self._first.tensors[key] for key in self._first.keys("x")]
        is_folded = len(self._first.right) < len(self._first.left)
        return (
            is_folded
            and bool(inputs)
            and flow.from_inputs(self._alignment.a).isdisjoint((x.scope, x.name) for x in inputs)
        )

    def _is_only_hidden(self, own: Case, worker: Worker) -> bool:
        """Later nodes excuse a difference only if they are seen to make up for it."""
        if not self._first.inner_ends:
            return False
        with Trials(self._first.up_to_inner_ends(), self._explained, worker) as trials:
            return not trials.run(own, Effort.THOROUGH).fault

    def _changed_attribute(self) -> str:
        """The name of one that has another value in B, if nothing else changes."""
        left, right = self._first.form[:2]
        if [step.label for step in left] != [step.label for step in right]:
            return ""
        settings = self._first.settings
        for old, new in zip(left, right, strict=True):
            keys = dict(new.attributes)
            for name, key in old.attributes:
                if not terms.equal(settings[key], settings.get(keys.get(name, ""))):
                    return name
        return ""

    def _unproven(self, status: str, reason: str) -> Lesson:
        """Such a rule shows what was done, so it keeps its literals."""
        shown = [guard for guard in self._literals if self._first.value(guard.keys[0]) is not None]
        rule = writing.write(self._first, self._explained, shown)
        return Lesson(status, self._alike(), rule, reason)

    def _alike(self) -> tuple[int, ...]:
        """The regions on which the first one's test would go the same way."""
        outline = _outline(self._first)
        return _numbers([each for each in self._explaining(self._literals) if _outline(each) == outline])

    def _proven(self, chosen: list[Guard], trials: Trials, own: Case) -> Lesson | None:
        excerpts = self._explaining(chosen)
        rule = writing.write(self._first, self._explained, chosen)
        if (rewritten := self._rewritten(trials.specimen(own), chosen)) is None:
            return None
        if trials.run(own, rewritten=rewritten).fault:
            return None
        matches = self._matches(rule)
        excerpts = [each for each in excerpts if frozenset(each.left) in matches]
        if self._first not in excerpts:
            return None
        # A layer that others read too would be computed twice.
        chosen = chosen + [each for each in self._single_uses(excerpts) if self._is_costly(each.keys[0])]
        rule = writing.write(self._first, self._explained, self._narrowed(chosen, excerpts, matches))
        return Lesson("holds", _numbers(excerpts), rule, size=len(self._first.left))

    def _rewritten(self, specimen: ModelProto, chosen: list[Guard]) -> ModelProto | None:
        """The case may have other sizes than the region, so only the literals count here."""
        rule = writing.write(
            self._first, self._explained, [x for x in chosen if not x.text.startswith("dim")]
        )
        try:
            done = passes.run(as_model(checks.infer_types(specimen)), parser.parse(rule), None)
            if done.needs_opset:
                done = passes.run(upgrade(done.before, done.needs_opset), parser.parse(rule), None)
        except (ModelError, RewriteError):
            return None
        return done.after.to_proto() if done.count else None

    def _narrowed(
        self, chosen: list[Guard], excerpts: list[Excerpt], matches: set[frozenset[Node]]
    ) -> list[Guard]:
        """Where the rule also fits nodes that B has kept, add what tells the changed places from those."""

        def strays(found: set[frozenset[Node]]) -> int:
            return sum(self._alignment.region.keys().isdisjoint(nodes) for nodes in found)

        def strays_with(extra: list[Guard]) -> int:
            return strays(self._matches(writing.write(self._first, self._explained, chosen + extra)))

        if not strays(matches) or not (count := strays_with([])):
            return chosen
        shared = [each for each in self._literals if all(_admits(each, excerpt) for excerpt in excerpts)]
        for guard in (*self._single_uses(excerpts), *shared):
            if count and (fewer := strays_with([guard])) < count:
                chosen, count = [*chosen, guard], fewer
        return chosen

    def _single_uses(self, excerpts: list[Excerpt]) -> Iterator[Guard]:
        form = self._first.form
        lasting = {*itertools.chain(*form.ends), *(key for step in form.right for key in step.inputs)}
        for key in self._first.keys("t"):
            if key not in lasting and all(len(each.tensors[key].consumers) == 1 for each in excerpts):
                yield Guard("single_use({0})", (key,), lambda _: True)

    def _is_costly(self, key: str) -> bool:
        producer = self._first.tensors[key].producer
        return bool(producer and traits.has(producer.op, Trait.WEIGHTED))

    def _matches(self, rule: str) -> set[frozenset[Node]]:
        if rule not in self._found:
            found = search.find(self._alignment.a, parser.parse(rule))
            self._found[rule] = {frozenset(each.nodes) for each in found}
        return self._found[rule]

    def _explaining(self, chosen: list[Guard]) -> list[Excerpt]:
        """The excerpts that have the same literals, and whose values in B follow from the same terms."""
        literals = [guard for guard in chosen if guard.text in (KEEP, TIE)]
        others = [each for each in self._excerpts[1:] if all(_admits(guard, each) for guard in literals)]
        return [self._first, *(each for each in others if _follows(self._explained, each))]


@once_per_model
def _ranges(model: Model) -> Ranges:
    return Ranges(model)


def _admits(guard: Guard, excerpt: Excerpt) -> bool:
    return guard.admits({key: excerpt.value(key) for key in guard.keys})


def _follows(explained: Mapping[str, terms.Term], excerpt: Excerpt) -> bool:
    values = cache(excerpt.value)
    return all(terms.fits(term, key, excerpt, values) for key, term in explained.items())


def _outline(excerpt: Excerpt) -> list[object]:
    """A change may be wrong for one type or shape, and right for another."""
    return [(each.element_type, each.shape) for each in map(excerpt.known, excerpt.keys("xc"))]


def _numbers(excerpts: list[Excerpt]) -> tuple[int, ...]:
    return tuple(each.region for each in excerpts)

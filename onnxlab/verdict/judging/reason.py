"""The verdict's grounds in one sentence, with every warning that a reader must not miss."""

import math
from collections.abc import Iterator, Sequence

from onnxlab.verdict.judging.criteria import UNMEASURED, Finding
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.records import Sample
from onnxlab.wording import count, plain, quote, quoted

FOUND = "B differs on an input where"  # opens the reason if it took the search to tell the models apart
_MOST_NAMED = 3


class _But(str):
    """A clause that keeps a match from being a plain one."""


def reservations(judge: Judge) -> list[str]:
    clauses = _about_a_match(judge) if judge.verdict == "match" else ()
    return [plain(clause).removeprefix("but ") for clause in clauses if isinstance(clause, _But)]


def reason(judge: Judge) -> str:
    warnings = _about_a_match(judge) if judge.verdict == "match" else ()
    about = (*_about_requirements(judge), *_about_steps(judge), *_about_the_test(judge))
    text = plain("; ".join([_lead(judge), *about, *warnings]))
    return f"{text[0].upper()}{text[1:]}." if not text.startswith(_metric_names(judge)) else f"{text}."


def describe(finding: Finding) -> str:
    """What is wrong with one output, without saying in which sample."""
    return finding.detail if finding.sample.errors else f"output {quote(finding.port.name)} {finding.detail}"


def _metric_names(judge: Judge) -> tuple[str, ...]:
    return tuple(f"{condition.requirement.metric} " for condition in judge.conditions)


def _lead(judge: Judge) -> str:
    worst = judge.worst
    if worst is None:
        return "the models have no output to compare"
    if worst.status != "match" and not worst.is_averaged:
        return _located(worst) + _remedy(judge, worst)
    if not judge.compared_anything:
        return "no element was compared, because every output is empty; feed other inputs, or set dims"
    if judge.doubts and judge.verdict == "inconclusive":
        return _doubts(judge)
    if judge.passes and judge.weak:
        weak = judge.weak[0]
        met = f"{weak}, but " if weak.tally.rows else ""
        return f"{met}{weak.weakness}"
    if judge.conditions:
        return _conditions(judge)
    outputs, samples = len(judge.outputs), len(judge.evidence.samples)
    subject = {1: "the output agrees", 2: "both outputs agree"}.get(outputs, f"all {outputs} outputs agree")
    is_exact = not any(each.reading.gap.bits and each.reading.gap.max_abs for each in judge.findings)
    how = "exactly" if is_exact else f"within tolerance, with {_error(judge, judge.findings)},"
    return f"{subject} {how} on {count(samples, 'sample')}"


def _doubts(judge: Judge) -> str:
    (number, doubt), *others = judge.doubts.items()
    region = judge.evidence.changes.regions[number]
    node = (region.a or region.b)[-1]
    place = quote(node.id) + (f" in {quote(node.scope.path)}" if node.scope.path else "")
    more = f", and so do {count(len(others), 'more region')}" if others else ""
    return (
        f"the outputs agree on every sample, but region {number} ({region.kind}, at {place}) {doubt}{more}; "
        "no input of the model was found to show that, and none is ruled out; feed inputs that reach it, "
        "set ranges, or pass search=False to judge the samples alone"
    )


def _conditions(judge: Judge) -> str:
    shown = [condition for condition in judge.conditions if not condition.holds] or judge.conditions
    has_several = len(judge.outputs) > 1
    clauses = list(
        dict.fromkeys(
            f"{each} for {quote(each.port.name)}" if has_several and not each.is_about_boxes else str(each)
            for each in shown
        )
    )
    text = "; ".join(clauses[:_MOST_NAMED]) + "; …" * (len(clauses) > _MOST_NAMED)
    if judge.worst and judge.verdict != "match":
        text += f"; the worst is sample {judge.worst.sample.number}{_files(judge.worst.sample)}"
    return text


def _files(sample: Sample) -> str:
    return f", {quoted(list(dict.fromkeys(sample.files)), 2)}" if sample.files else ""


def _about_requirements(judge: Judge) -> Iterator[str]:
    """Why a requirement did not settle a mismatch."""
    if not (worst := judge.worst) or judge.verdict != "mismatch" or not judge.criteria.required:
        return
    if any(each.reading.answers.task == "detector" for each in judge.outputs):
        if not any(each.metric == "boxes" for each in judge.criteria.required):
            yield "to judge a detector's results in any order, require 'boxes'"
    elif not (worst.is_averaged or worst.reading.gap.problem or judge.criteria.is_covered(*worst[1:3])):
        yield (
            "no requirement is clearly about that output, so it keeps its own test; give it a tolerance, or "
            "name it in require={...}"
        )


def _located(finding: Finding) -> str:
    sample = finding.sample
    if None in (finding.port.a, finding.port.b):
        return f"output {quote(finding.port.name)} {finding.detail}"
    step = "" if finding.step is None else f"{'first ' * (not sample.errors)}at step {finding.step}"
    where = filter(None, (f"sample {sample.number}{_files(sample)}", step, sample.sizes))
    text = f"{describe(finding)} ({', '.join(where)})"
    if sample.overflow:
        return f"on float16 hardware {sample.overflow}, which the CPU hides, and then {text}"
    if sample.is_unoptimized:
        text = f"with the optimizers off, {text}"
    return f"{FOUND} {sample.edge}: {text}" if sample.edge else text


def _remedy(judge: Judge, finding: Finding) -> str:
    sample = finding.sample
    if None in (finding.port.a, finding.port.b) or (
        finding.detail.startswith("is missing") and not sample.errors
    ):
        return "; pair it with names={...}, or leave it out with outputs=[...]"
    if finding.status != "inconclusive":
        return ""
    if finding.detail == UNMEASURED:
        return "; compare again with these"
    if sample.timed_out:
        return "; raise timeout, or feed smaller inputs with dims or inputs"
    if all(fed.why == "given" for fed in sample.fed):
        return "; try other inputs"
    sizes = "sizes with dims={...}, " if sample.errors and sample.sizes else ""
    return f"; set {sizes}value ranges with ranges={{...}}, or pass real inputs={{...}}"


def _about_steps(judge: Judge) -> Iterator[str]:
    samples = judge.evidence.samples
    if not judge.evidence.pair.options.steps or any(sample.errors for sample in samples):
        return
    lengths = {len(sample.steps) for sample in samples if sample.steps}
    if judge.verdict == "match":
        length = "up to " * (len(lengths) > 1) + count(max(lengths), "step")
        yield f"each side ran on its own state for {length}"
    elif (worst := judge.worst) and worst.step is not None and not worst.is_averaged:
        yield from _growth(judge, worst, worst.step) if worst.reading.gap.bits else ()
    prompts = [
        sample.first_other_token(row)
        for sample in samples
        if sample.tokens is not None
        for row in range(sample.rows)
    ]
    if steps := [found[0] for found in prompts if found]:
        which = f"for {len(steps):,} of {len(prompts):,} prompts, the earliest " if len(prompts) > 1 else ""
        yield f"B chooses another token {which}at step {min(steps)}"
    elif prompts:
        yield "B chooses the same tokens"


def _growth(judge: Judge, finding: Finding, first: int) -> Iterator[str]:
    """The lead has the error of the first step that fails, which is often the least."""
    gaps = [step.readings[finding.port].gap for step in finding.sample.steps]
    if (worst := next((n for n, gap in enumerate(gaps) if gap is finding.reading.gap), first)) > first:
        yield f"by step {worst} it has {_error(judge, [finding])}"


def _error(judge: Judge, findings: Sequence[Finding]) -> str:
    """The largest one, by the measure that is in force."""
    gaps = [each.reading.gap for each in findings if each.reading.gap.bits]
    if all(
        judge.criteria.tolerances.of("max_rel_l2", each.port) not in (None, math.inf) for each in findings
    ):
        return f"a relative L2 error of up to {max((gap.rel_l2 for gap in gaps), default=0):.3g}"
    return f"an error of up to {max((gap.max_abs for gap in gaps), default=0):.3g}"


def _about_the_test(judge: Judge) -> Iterator[str]:
    pair, tolerances = judge.evidence.pair, judge.criteria.tolerances
    for what, ports in (("inputs", pair.inputs), ("outputs", pair.outputs)):
        if pairs := [f"{quote(port.a)} with {quote(port.b)}" for port in ports if port.by_position]:
            yield f"{what} were paired by position ({', '.join(pairs[:3])}{', …' * (len(pairs) > 3)})"
    loosened = {
        finding.port: format
        for finding in judge.outputs
        if finding.reading.gap.bits
        and (format := pair.format_of(finding.port, finding.reading.gap)).is_narrow
        and not finding.is_averaged
        and all(tolerances.of(each, finding.port) is None for each in ("rtol", "max_rel_l2"))
    }
    if loosened:
        narrow = " and ".join(sorted({format.name for format in loosened.values()}))
        which = (
            f" in {quoted([port.name for port in loosened], 3)}" if len(loosened) < len(judge.outputs) else ""
        )
        yield f"rtol is {max(format.rtol for format in loosened.values()):g} because of {narrow}{which}"
    yield from (f"{side.letter} ran on {side.engine}" for side in pair.sides if side.engine)
    yield from dict.fromkeys(caveat for side in pair.sides if side.is_onnx for caveat in side.runtime.caveats)


def _about_a_match(judge: Judge) -> Iterator[str]:
    evidence, pair = judge.evidence, judge.evidence.pair
    limits = (judge.criteria.tolerances.of("max_rel_l2", each.port) for each in judge.outputs)
    if math.inf in limits:
        yield _But("the size of the error was not limited, and cosine is blind to scale")
    yield from _about_rounding(judge)
    free = [port for port in pair.inputs if not (pair.options.steps and pair.interfaces.is_driven(port))]
    if lone := [port.name for port in free if None in (port.a, port.b)]:
        yield _But(f"only one of the models takes {quoted(lone, 3)}")
    yield from map(_But, evidence.caveats)
    yield from _about_the_search(judge)
    shown = {finding.port for finding in judge.findings if not finding.reading.blank}
    if blank := [each.port.name for each in judge.outputs if each.port not in shown]:
        yield _But(f"{quoted(blank, 3)} held no finite value other than zero, which shows little")


def _about_the_search(judge: Judge) -> Iterator[str]:
    evidence = judge.evidence
    if evidence.search_is_due:
        yield _But("the search for unusual inputs has not run under these tolerances, so compare again")
    elif evidence.search and (edges := evidence.search.edges):
        if tried := sum(edge.samples for edge in edges if edge.status != "skipped"):
            yield f"the search found no fault on {count(tried, 'more sample')}"
        if warned := [edge.when for edge in edges if edge.status == "warning"]:
            more = " and in other cases" * (len(warned) > _MOST_NAMED)
            cases = ", or when ".join(warned[:_MOST_NAMED])
            yield _But(f"warning: they differ when {cases}{more} (see edges)")
    if unreached := evidence.changes.unreached(evidence.visited):
        first = unreached[0]
        where = quote(min(body.path for body in first.bodies - evidence.visited))
        more = f", nor did {len(unreached) - 1} more" if len(unreached) > 1 else ""
        text = f"a changed region never ran (region {first.number}, {first.kind}, in {where}){more}"
        agree = all(evidence.alone.get(each.number, ("",))[0] == "agrees" for each in unreached)
        yield f"{text}, and agrees alone" if agree else _But(f"but {text}")


def _about_rounding(judge: Judge) -> Iterator[str]:
    ruled = [
        (each.port, ruling)
        for each in judge.findings
        if (ruling := each.reading.rounding) and judge.criteria.is_refereed(each.port, each.reading)
    ]
    if tied := list(dict.fromkeys(port.name for port, ruling in ruled if ruling.explained_by == "ties")):
        yield f"near ties fall otherwise in {quoted(tied, 3)}, as they do when A's rounding changes"
    wide = (ruling for port, ruling in ruled if not judge.evidence.pair.format_of(port).is_narrow)
    if atol := max((ruling.atol for ruling in wide if ruling.explained_by == "spread"), default=0):
        yield f"atol is up to {atol:.2g} because A amplifies its own rounding"

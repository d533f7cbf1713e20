"""What the reader of a comparison must know: assumptions, and what was not compared."""

from collections.abc import Iterator

from onnxlab.graph.ops import types
from onnxlab.inputs.ports import input_type
from onnxlab.verdict.execution import seeding
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Evidence
from onnxlab.wording import count, quote, quoted


def notes(judge: Judge) -> Iterator[str]:
    evidence, pair = judge.evidence, judge.evidence.pair
    yield from _interface(evidence)
    yield from evidence.notes
    if judge.verdict == "match":
        yield from evidence.notes_on_a_match
    yield from dict.fromkeys(note for sample in evidence.samples for note in sample.notes)
    yield from (f"{caveat[0].upper()}{caveat[1:]}." for caveat in evidence.caveats)
    models = [side.model for side in pair.sides if side.is_onnx]
    if draws := max(len(seeding.random_nodes(model)) for model in models):
        if pair.has_two_graphs:
            yield f"Random operators ({draws}) were seeded alike on both sides, unless a model sets a seed."
        else:
            yield f"The model has random operators ({draws}), whose draws the other side cannot share."
    if evidence.search and evidence.search.untried:
        yield f"The search had no samples left for {quoted(evidence.search.untried, 5)}. Raise search."
    checked = sum(sample.was_run_twice for sample in evidence.samples)
    if judge.verdict == "match" and 0 < checked < len(evidence.samples):
        yield f"With the optimizers off, {checked} of the samples were compared too."


def _state(pair: Pair) -> Iterator[str]:
    for side, interface in zip(pair.sides, pair.interfaces, strict=True):
        if side.is_onnx and not interface.links:
            yield f"{side.letter} has no state, so it read the whole sequence at each step."
    if links := pair.interfaces.a.links or pair.interfaces.b.links:
        more = f", and {count(len(links) - 1, 'more output')} likewise" if len(links) > 1 else ""
        judged = "State is judged by its effect, unless outputs names it." * (pair.results == pair.outputs)
        first = f"The output {quote(links[0].output)} was fed back to {quote(links[0].input)}"
        yield f"{first}{more}. {judged}".strip()


def _interface(evidence: Evidence) -> Iterator[str]:
    pair = evidence.pair
    a, b = pair.a.model, pair.b.model
    if pair.options.steps:
        yield from _state(pair)
    for port in pair.inputs:
        if pair.options.steps and pair.interfaces.is_driven(port):
            continue
        if port.a is None or port.b is None:
            yield f"Only {'A' if port.b is None else 'B'} is fed the input {quote(port.name)}."
        elif (in_a := types.type_name(input_type(a, port.a))) != (
            in_b := types.type_name(input_type(b, port.b))
        ):
            yield f"The input {quote(port.name)} is {in_a} in A, and was cast to {in_b} for B."
    for port, reading in evidence.samples[0].readings.items():
        gap = reading.gap
        if gap.dtype_a != gap.dtype_b and not gap.problem:
            yield f"The output {quote(port.name)} is {gap.dtype_a} in A and {gap.dtype_b} in B."
    for side, model in (("a", a), ("b", b)):
        compared = {getattr(port, side) for port in pair.outputs if None not in (port.a, port.b)}
        if pair.options.steps:
            compared |= {*pair.interfaces.a.wiring, *pair.interfaces.b.wiring}
        if skipped := [name for name in model.main.outputs if name not in compared]:
            yield f"These outputs of {side.upper()} were not compared: {quoted(skipped)}."
    fed = {fed.name for sample in evidence.samples for fed in sample.fed} | set(b.fed_inputs)
    stored = (
        name
        for model in (a, b)
        for name in model.main.inputs
        if name in model.main.initializers and model.constant(name) is None
    )
    if defaults := [name for name in dict.fromkeys(stored) if name not in fed]:
        yield f"These inputs kept their stored defaults: {quoted(defaults, 3)}."

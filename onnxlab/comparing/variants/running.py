"""`compare_all`: the comparisons of all variants, kept in step so that they share the data and A's runs."""

import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from onnxlab import progress
from onnxlab.comparing import subject
from onnxlab.comparing.comparison import comparison_of, criteria_of, inputs_of, with_defaults
from onnxlab.comparing.variants.result import Variant, Variants
from onnxlab.errors import OnnxLabError, OptionError, RunError
from onnxlab.graph import Model, ModelLike, as_model
from onnxlab.inputs.sources.sharing import SharedInputs
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.pool import borrow
from onnxlab.runners.process import sessions
from onnxlab.runners.process.worker import Worker
from onnxlab.runners.settings import ENGINES
from onnxlab.verdict.execution.shared_runs import SharedRuns
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.judging.goals import goals
from onnxlab.verdict.pair import Letter, is_reference
from onnxlab.verdict.pipeline import gathering
from onnxlab.verdict.records import Evidence

_LEAST_RUNS = 5  # for a median that a model's first run, which is slow, does not decide


class _Entrant(NamedTuple):
    """A variant that is ready to run."""

    b: Any
    options: Mapping[str, Any]
    criteria: Criteria


def compare_all(
    a: ModelLike, variants: Mapping[str, ModelLike | Runtime] | Iterable[ModelLike | Runtime], **options: Any
) -> Variants:
    """Judge several variants against one reference, and time them. The data is read once, and A runs once.

    Args:
        a: The reference, in any form that `compare` takes.
        variants: A dict by name, or a list of paths. Each is what `compare` takes as `b`, or a `Runtime`
            or an engine's name, which stands for A on that runtime.
        **options: Those of `compare`. They hold for every variant.

    Raises:
        ModelError: A cannot be read. A variant that cannot be read or loaded is a row with its reason.
        OptionError: An option, or the data, suits none of the variants.

    Example:
        >>> found = compare_all("model.onnx", ["fp16.onnx", "int8.onnx"], inputs=data, require="top1 >= 0.98")
        >>> found.table, found.plot(), found["int8.onnx"].culprits
    """
    options, named = with_defaults(options), _by_name(variants)
    reference = a if is_reference(a) else as_model(a)
    entrants, errors = {}, dict[str, OnnxLabError]()
    for name, variant in named.items():
        try:
            entrants[name] = _entrant(reference, variant, options)
        except OnnxLabError as error:
            errors[name] = error
    evidence: dict[str, Evidence] = {}
    times: dict[str | None, list[float]] = {}
    if entrants:
        with progress.shown(), borrow(next(iter(entrants.values())).criteria.pair.options.timeout) as worker:
            evidence = _side_by_side(entrants, inputs_of(a, options["inputs"]), worker, errors)
            times = _seconds(evidence, worker if options["client"] is None else None)
    if not evidence and (wrong := [each for each in errors.values() if isinstance(each, OptionError)]):
        raise wrong[0]

    def variant_of(name: str) -> Variant:
        if name in errors:
            return Variant(None, errors[name].with_traceback(None), _size(named[name]), [])
        b, given, criteria = entrants[name]
        comparison = comparison_of(reference, b, given, evidence[name], criteria)
        return Variant(comparison, None, _size(b), times[name])

    shown = subject.Subject.of(reference, None, options, with_defaults({}))
    code = subject.as_dict(subject.spell_variants(named))
    wanted = next((goals(entrants[name].criteria) for name in evidence), [])
    of_a = Variant(None, None, _size(reference), times.get(None, []))
    return Variants(of_a, {name: variant_of(name) for name in named}, wanted, shown, code)


def _by_name(variants: Any) -> dict[str, Any]:
    if isinstance(variants, Mapping):
        named = {str(name): each for name, each in variants.items()}
    elif isinstance(variants, str | os.PathLike) or not isinstance(variants, Iterable):
        raise OptionError("variants is one model. Give a list or a dict by name, or call compare.")
    else:
        listed = list(variants)
        named = dict(zip(subject.distinct_names(listed), listed, strict=True))
    if not named:
        raise OptionError("variants is empty. Give at least one model, and check any pattern of file names.")
    return named


def _entrant(a: Any, variant: Any, options: Mapping[str, Any]) -> _Entrant:
    if runtime := runtime_of(variant):
        if not isinstance(a, Model):
            raise OptionError("A Runtime stands for A on that runtime, but A is no ONNX model. Give a model.")
        variant, options = a, {**options, **runtimes_for(runtime, options)}
    b = variant if is_reference(variant) else as_model(variant)
    return _Entrant(b, options, criteria_of(a, b, options))


def runtime_of(variant: Any) -> Runtime | None:
    """For a variant that stands for A on another runtime."""
    if isinstance(variant, str) and variant in ENGINES and not os.path.isfile(variant):
        return Runtime(engine=variant)
    return variant if isinstance(variant, Runtime) else None


def runtimes_for(variant: Runtime, options: Mapping[str, Any]) -> dict[str, Runtime]:
    """A runs as it does for the other variants, so that one run serves them all."""
    usual = options.get("runtime_a") or Runtime("none" if options.get("runtime_b") else "all")
    return {"runtime_a": usual, "runtime_b": variant}


def _side_by_side(
    entrants: Mapping[str, _Entrant], inputs: Any, worker: Worker, errors: dict[str, OnnxLabError]
) -> dict[str, Evidence]:
    """Each variant takes one sample in turn. One that fails goes into `errors`, and the rest go on."""
    models = (side.model for each in entrants.values() for side in each.criteria.pair.sides)
    data, runs = (
        SharedInputs(inputs, (name for each in models for name in each.main.inputs)),
        SharedRuns(worker),
    )
    readers = {name: data.reader() for name in entrants}
    courses: dict[str, Generator[None, None, Evidence]] = {
        name: gathering(each.criteria, readers[name], each.options["client"], shared=runs)
        for name, each in entrants.items()
    }
    evidence = {}
    with ExitStack() as stack:
        for course in courses.values():
            stack.enter_context(closing(course))
        while courses:
            for name, course in list(courses.items()):
                try:
                    next(course)
                    continue
                except StopIteration as end:
                    evidence[name] = end.value
                except OnnxLabError as error:
                    errors[name] = error
                del courses[name]
                data.leave(readers[name])
    return evidence


def _seconds(evidence: Mapping[str, Evidence], worker: Worker | None) -> dict[str | None, list[float]]:
    """Each variant's times on the data, and A's under None. With little data, it runs a few more."""

    def measured(found: Evidence, letter: Letter) -> list[float]:
        return [each for sample in found.samples for each in sample.seconds.get(letter, ())]

    seconds: dict[str | None, list[float]] = {None: [], **{name: [] for name in evidence}}
    for name, found in evidence.items():
        seconds[None] += measured(found, "A")
        seconds[name] += measured(found, "B")
    for name, found in evidence.items():
        feed = found.trials[min(found.trials)].feed
        for key, side, fed in ((None, found.pair.a, feed.a), (name, found.pair.b, feed.b)):
            if (
                worker
                and side.is_onnx
                and 0 < len(seconds[key]) < _LEAST_RUNS
                and not found.pair.options.steps
            ):
                with suppress(RunError), ModelRunner(worker, side.model, side.runtime) as runner:
                    progress.report("Timing the variants")
                    turn = [runner.turn(fed)]
                    seconds[key] = [worker.call(sessions.seconds, turn)[0] for _ in range(_LEAST_RUNS + 1)][
                        1:
                    ]
    return seconds


def _size(source: Any) -> int | None:
    if isinstance(source, Model):
        return source.size
    with suppress(OSError, TypeError, ValueError):
        return os.path.getsize(path) if os.path.isfile(path := os.path.expanduser(source)) else None
    return None

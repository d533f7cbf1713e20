"""`check`: from the user's arguments to a `Check`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from onnxlab import progress
from onnxlab.checking import batch, cache, float16, padding, running, saturation, sizes
from onnxlab.checking.examinee import Examinee
from onnxlab.checking.finding import Finding, Skipped
from onnxlab.checking.result import Check
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import ModelLike, as_model
from onnxlab.inputs.sources.data import Inputs, repeatable
from onnxlab.runners import Crash, OutOfMemory, Runtime, Timeout
from onnxlab.runners.pool import WarmSessions
from onnxlab.runners.settings import RuntimeLike, as_runtime
from onnxlab.views import naming
from onnxlab.wording import quoted, suggest

PROPERTIES: Mapping[str, Callable[[Examinee], Finding]] = {
    "sizes": sizes.check,
    "batch": batch.check,
    "padding": padding.check,
    "cache": cache.check,
    "repeatable": running.repeatable,
    "optimizers": running.optimizers,
    "float16": float16.check,
    "saturation": saturation.check,
}
OPTIONS = (
    *("seed", "samples", "dims", "ranges", "batch_size", "preprocess", "tokenizer", "state"),
    *("search", "timeout", "atol", "rtol", "max_rel_l2", "min_cosine"),
)
_REFED = ("batch", "padding", "cache")
_MOST_SAMPLES = 16  # of the user's data, since all of them are held at once


def check(
    model: ModelLike,
    *,
    inputs: Inputs | None = None,
    runtime: RuntimeLike | None = None,
    properties: Sequence[str] | str | None = None,
    **options: Any,
) -> Check:
    """Find the faults that need no second model, by feeding and running one model in several ways.

    Args:
        model: The model.
        inputs: Your data, as for `compare`. Its first 16 samples are used, unless `samples` says otherwise.
        runtime: How the model runs: a `Runtime`, or the name of an engine. By default it is `Runtime()`.
        properties: Which to check, of sizes, batch, padding, cache, repeatable, optimizers, float16 and
            saturation. By default all are.
        **options: Of those of `compare`: `seed`, `samples`, `dims`, `ranges`, `batch_size`, `preprocess`,
            `tokenizer`, `state`, `search`, `timeout` and the four tolerances.

    Raises:
        ModelError: The model cannot be read.
        OptionError: An option does not fit the model.
        RunError: The model does not load, runs on no sample, or runs out of time or memory.

    Example:
        >>> check("model.onnx").findings
        >>> check("model.onnx", inputs="data.npz", batch_size=8)["batch"].outputs
    """
    wanted = [properties] if isinstance(properties, str) else list(properties or PROPERTIES)
    for given, known, kind in ((options, OPTIONS, "option"), (wanted, PROPERTIES, "property")):
        for name in (name for name in given if name not in known):
            raise OptionError(
                f"{name!r} is no {kind} of check.{suggest(name, known)} Use {quoted(list(known), 20)}."
            )
    if not isinstance(chosen := as_runtime(runtime) or Runtime(), Runtime):
        raise OptionError(f"runtime is {runtime!r}. Give an onnxlab.Runtime or an engine's name.")
    loaded = as_model(model)
    about = Subject.of(
        loaded, loaded, {"inputs": inputs, "runtime": runtime, "properties": properties, **options}
    )
    if inputs is not None:
        options = repeatable({**options, "inputs": inputs})
        if options.get("samples") is None and (options.get("batch_size") or not isinstance(inputs, Mapping)):
            options["samples"] = _MOST_SAMPLES
    with progress.shown(), closing(WarmSessions()) as sessions, sessions.kept():
        examinee = Examinee(loaded, chosen, options)
        findings = _findings(examinee, wanted)
    return Check(findings, about, len(examinee.samples))


def _findings(examinee: Examinee, wanted: Sequence[str]) -> dict[str, Finding]:
    found: dict[str, Finding] = {}
    for trial in examinee.refusals:
        is_given, error = "given" in trial.feed.why.values(), min(trial.sample.errors.values())
        if is_given or not examinee.samples:
            frozen = _finding("sizes", examinee)
            if frozen.status != "fails":
                remedy = "Check the data" if is_given else "Give inputs, or dims and ranges that it takes"
                raise RunError(f"The model does not run on a sample: {error}. {remedy}.")
            found["sizes"] = frozen
            break
    # What differs between any two runs would be taken for a fault of the batch, so that comes first.
    for name in sorted(wanted, key=lambda name: name != "repeatable"):
        if name in found:
            continue
        if not examinee.samples:
            found[name] = Finding("skipped", "The model runs on no sample.")
        elif name in _REFED and "repeatable" in found and found["repeatable"].status == "fails":
            found[name] = Finding("skipped", "Any two runs differ already.")
        else:
            progress.report(f"Checking {name}")
            found[name] = _finding(name, examinee)
    return {name: found[name] for name in PROPERTIES if name in found}


def _finding(name: str, examinee: Examinee) -> Finding:
    try:
        return PROPERTIES[name](examinee)
    except Skipped as reason:
        return Finding("skipped", str(reason))
    except (Timeout, OutOfMemory, Crash):
        raise
    except RunError as error:  # Whether it should take such inputs is for `sizes` to say.
        return Finding("skipped", f"The model does not run that way: {naming.without_folders(str(error))}")

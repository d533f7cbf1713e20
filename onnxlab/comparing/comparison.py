"""`compare`: from the user's arguments to a `Comparison`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from onnxlab.comparing import tables
from onnxlab.comparing.result import Comparison
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError
from onnxlab.graph import ModelLike
from onnxlab.inputs.sources.data import Inputs
from onnxlab.metrics.scores import BUILT_IN, DEFAULT_THRESHOLD
from onnxlab.runners.settings import RuntimeLike
from onnxlab.verdict.judging import requirements
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.options import (
    DEFAULT_BUDGET,
    DEFAULT_TIMEOUT,
    Metrics,
    Options,
    Tolerance,
    Tolerances,
    chosen_metrics,
)
from onnxlab.verdict.pair import is_reference, pair_up
from onnxlab.verdict.pipeline import gather
from onnxlab.verdict.records import Evidence
from onnxlab.verdict.target import Target
from onnxlab.wording import suggest


def compare(
    a: ModelLike,
    b: ModelLike,
    *,
    inputs: Inputs | None = None,
    seed: int = 0,
    samples: int | None = None,
    dims: Mapping[str, int] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    fill: str = "random",
    outputs: Sequence[str] | None = None,
    names: Mapping[str, str] | None = None,
    metrics: Metrics | None = None,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    max_rel_l2: Tolerance = None,
    min_cosine: Tolerance = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    runtime_a: RuntimeLike | None = None,
    runtime_b: RuntimeLike | None = None,
    memory_budget: int = DEFAULT_BUDGET,
    search: bool | int | None = None,
    batch_size: int | None = None,
    labels: str | None = None,
    require: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    client: Any = None,
    steps: int | bool | None = None,
    state: Mapping[str, str] | None = None,
    tokenizer: Any = None,
    class_axis: int | Mapping[str, int] | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    preprocess: Callable[[Any], Any] | None = None,
    postprocess: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
) -> Comparison:
    """Run two models on identical inputs, and judge `b` against the reference `a`.

    Args:
        a: The reference: an ONNX model, a `torch.nn.Module`, a function of the inputs by name, or an ONNX
            test-data folder with stored outputs.
        b: The candidate: an ONNX model, a module or a function. One of the two must be an ONNX model.
        inputs: Your data: a dict by input name (whole or partial), an iterable of dicts, a DataLoader, a
            Hugging Face data set, a DataFrame, one array, an .npz or .npy file or a folder of them, or an
            ONNX test-data folder.
        seed: Seeds whatever is generated.
        samples: How many samples to run. By default that is all of your data, or three generated ones.
        dims: Sizes for dynamic dimensions, by name.
        ranges: For an input, the (low, high) to generate it within. High is excluded.
        fill: "random", "zeros" or "ones".
        outputs: The outputs to compare, by A's names or by globs. By default all are.
        names: B's name for each input or output that A calls something else.
        metrics: Names of built-in metrics (top1, top5, kl, iou, decisions, boxes, cosine, psnr, accuracy_a
            and accuracy_b), or a dict by name of functions that take two arrays and return a number.
        atol: An element passes when |a − b| ≤ atol + rtol·|a|. Each tolerance is a number, or a dict by
            output name or glob.
        rtol: See `atol`. If neither is given, each element may differ by what rounding explains.
        max_rel_l2: A bound on ‖a − b‖ / ‖a‖, in place of the element test.
        min_cosine: A further condition on each output.
        timeout: Seconds for each load and each run of an ONNX model; None for no limit.
        runtime_a: How A runs: a `Runtime`, or the name of an engine, such as "openvino".
            If neither runtime is given, both models run as in a plain session, fully
            optimized. If only one is, the other is `Runtime()`, which does not optimize.
        runtime_b: The same for B.
        memory_budget: How many bytes of inner tensors `layers` may hold at a time.
        search: Whether to look for an unusual input that tells the models apart, or how many samples to give
            that. By default it is on unless `inputs`, `samples` or `fill` is given.
        batch_size: Cut the arrays in `inputs` along their first axis into samples of this many rows.
        labels: The entry of `inputs` that holds each row's right class.
        require: Conditions on a metric's mean over all rows, such as "top1 >= 0.98", or a dict of them
            by output name or glob. They replace the element test of the outputs that they are about.
        client: A `dask.distributed.Client` whose workers run the samples.
        steps: A number of tokens to generate from each sample, at most 100,000. Both sides are fed A's greedy
            token, and each keeps its own state. True makes the samples the steps of one stream.
        state: The input that each output feeds, such as {"stateN": "state"}. By default it is found.
        tokenizer: An object with `encode` and `decode`. It lets `inputs` be strings, and gives the texts.
        class_axis: The axis along which an output holds its classes, or a dict by output. By default the
            graph tells.
        threshold: Above it, a score is a yes for `decisions`, and a detection for `boxes`.
        preprocess: Makes a feed from each item of `inputs`. For a folder, an item is a file's `Path`.
        postprocess: Maps a model's dict of outputs to the dict that is judged.

    Raises:
        ModelError: A model cannot be read.
        OptionError: An option does not fit the models.
        RunError: ONNX Runtime cannot load a model, or an engine is not installed.

    Example:
        >>> result = compare("model.onnx", "model.slim.onnx")
        >>> result.verdict, result.reason, result.culprits
        >>> compare("model.onnx", "model.int8.onnx", inputs="data.npz", batch_size=8, require="top1 >= 0.98")
        >>> compare("lm.onnx", "q4.onnx", inputs=prompts, tokenizer=tokenizer, steps=64, require="kl < 0.05")
    """
    given = {name: value for name, value in locals().items() if name in _DEFAULTS}
    criteria = criteria_of(a, b, given)
    return comparison_of(a, b, given, gather(criteria, inputs_of(a, inputs), client), criteria)


_DEFAULTS: Mapping[str, Any] = compare.__kwdefaults__ or {}


def prepare(a: ModelLike, b: ModelLike, **options: Any) -> Target:
    """Compare once, as `compare` would, and keep every sample for trying other candidates on."""
    criteria = criteria_of(a, b, given := with_defaults(options))
    return Target(gather(criteria, given["inputs"], given["client"], keeps_all=True), criteria)


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options.keys() - _DEFAULTS.keys():
        raise OptionError(f"{name!r} is no option of compare.{suggest(name, _DEFAULTS)}")
    return {**_DEFAULTS, **options}


def inputs_of(a: Any, inputs: Inputs | None) -> Inputs | None:
    """A folder of stored outputs also holds their inputs."""
    return Path(a) if inputs is None and is_reference(a) and not callable(a) else inputs


def comparison_of(
    a: Any, b: Any, given: Mapping[str, Any], evidence: Evidence, criteria: Criteria
) -> Comparison:
    pair = criteria.pair
    shown_a, shown_b = pair.a.model if pair.a.is_onnx else a, pair.b.model if pair.b.is_onnx else b
    return Comparison(evidence, criteria, Subject.of(shown_a, shown_b, given, defaults=_DEFAULTS))


def criteria_of(a: Any, b: Any, given: Mapping[str, Any]) -> Criteria:
    required = requirements.parse(given["require"])
    chosen = chosen_metrics(given["metrics"], required, has_labels=given["labels"] is not None)
    steps = None if given["steps"] is False else given["steps"]
    if steps is not None and steps is not True:  # Logits mean little by any other measure.
        chosen |= {name: BUILT_IN[name] for name in ("top1", "kl") if name not in chosen}
    if clashes := [name for name, metric in chosen.items() if callable(metric) and name in tables.SAMPLES]:
        raise OptionError(f"The metric {clashes[0]!r} has the name of a column. Call it something else.")
    feeds_itself = given["inputs"] is None and given["samples"] is None and given["fill"] == "random"
    settled: dict[str, Any] = {
        **{name: given[name] or {} for name in ("dims", "ranges", "names")},
        "metrics": chosen,
        "search": False if steps else True if feeds_itself and given["search"] is None else given["search"],
        "steps": steps,
        "outputs": [given["outputs"]] if isinstance(given["outputs"], str) else given["outputs"],
    }
    options = Options(**{field.name: settled.get(field.name, given[field.name]) for field in fields(Options)})
    tolerances = Tolerances(**{field.name: given[field.name] for field in fields(Tolerances)})
    return Criteria(pair_up(a, b, options), tolerances, required)

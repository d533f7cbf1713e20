"""Check that an optimization or a transform does what it should, and keeps the outputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from onnxlab.errors import OptionError
from onnxlab.graph import Graph, ModelLike, as_model
from onnxlab.graph.ops import checks, schemas
from onnxlab.metrics import elements
from onnxlab.patterns import Pattern, Rewrite, rewrite
from onnxlab.runners import Runtime
from onnxlab.runners.model_runner import optimized
from onnxlab.testing.assertions import assert_outputs_close
from onnxlab.testing.builder import ModelBuilder

__tracebackhide__ = True  # pytest shows the user's line, not ours

Build = Callable[[ModelBuilder], object] | ModelBuilder | ModelLike
Check = Callable[[Graph], object]  # it asserts, or returns False
Transform = Callable[[ModelProto], object] | str | Pattern  # a function returns a model, or edits in place


def check_optimization(
    build: Build,
    check: Check | None = None,
    *,
    baseline: str = "none",
    target: str = "extended",
    opset: int | Iterable[int] | None = None,
    transform: Transform | None = None,
    config: Mapping[str, str] | None = None,
    disabled_optimizers: Sequence[str] = (),
    **options: Any,
) -> Graph:
    """Assert that a model computes the same at two optimization levels, then `check` the optimized graph.

    Args:
        build: A function that fills a `ModelBuilder`, a builder, or a model.
        check: Is given the optimized `Graph`. It asserts, or returns False.
        baseline: The level of the reference: "none", "basic", "extended" or "all".
        target: The level to check.
        opset: One version, or several, each of which is checked.
        transform: Applied on the target side, before ONNX Runtime's optimizers.
        config: Session configuration entries for both sides.
        disabled_optimizers: The names of optimizers to switch off.
        **options: Those of `compare`, such as `atol` and `rtol`.

    Returns:
        The last optimized graph.

    Raises:
        AssertionError: The outputs differ, or the check fails.

    Example:
        >>> check_optimization(build, lambda graph: graph.op_counts["FusedConv"] == 1)
    """
    versions = list(opset) if isinstance(opset, Iterable) else [opset]
    if not versions:
        raise OptionError("opset is empty, so nothing would be checked. Give at least one version.")
    before, after = (
        Runtime(level, config=config or {}, disabled_optimizers=disabled_optimizers)
        for level in (baseline, target)
    )
    for version in versions:
        try:
            model, feeding = _built(build, version, options)
            changed = model if transform is None else _apply(transform, model)
            assert_outputs_close(model, changed, runtime_a=before, runtime_b=after, **feeding)
            graph = Graph(optimized(as_model(changed), after))
            _check(check, graph, "of the optimized graph")
        except Exception as error:
            error.add_note(f"Level {target!r} against {baseline!r}" + f", at opset {version}" * bool(version))
            raise
    return graph


def check_transform(
    build: Build,
    transform: Transform,
    *,
    before: Check | None = None,
    after: Check | None = None,
    steps: int = 1,
    validate: bool = True,
    compare_outputs: bool = True,
    opset: int | None = None,
    optimize: str = "none",
    **options: Any,
) -> Graph:
    """Check a model, transform it for up to `steps` rounds or until nothing changes, and check it again.

    Args:
        build: A function that fills a `ModelBuilder`, a builder, or a model.
        transform: A rule, or a function that takes a `ModelProto` and returns a model or edits it in place.
        before: Is given the `Graph` before the transform. It asserts, or returns False.
        after: The same, after the transform.
        steps: The most rounds.
        validate: Whether the result must pass the full ONNX checker.
        compare_outputs: Whether the result must compute the same.
        opset: The version to build or upgrade the model to.
        optimize: The level at which both models are run: "none", "basic", "extended" or "all".
        **options: Those of `compare`.

    Returns:
        The transformed graph.

    Raises:
        AssertionError: A check fails, or the result is invalid or computes something else.

    Example:
        >>> check_transform(build, my_pass, after=lambda graph: "Identity" not in graph.op_counts)
    """
    if steps < 1:
        raise OptionError(f"steps is {steps}, so nothing would be transformed. Give 1 or more.")
    runtime = Runtime(optimize)
    original, feeding = _built(build, opset, options)
    _check(before, Graph(original), "before the transform")
    graph = original
    for step in range(1, steps + 1):
        previous, graph = graph, _apply(transform, graph)
        if validate and (fault := _fault(graph)) and fault != _fault(original):
            raise AssertionError(f"The model is invalid after round {step} of the transform: {fault}")
        if graph.to_onnx() == previous.to_onnx():
            break
    _check(after, Graph(graph), "after the transform")
    if compare_outputs:
        assert_outputs_close(original, graph, **{"runtime_a": runtime, "runtime_b": runtime, **feeding})
    return graph


def _built(build: Build, opset: int | None, options: dict[str, Any]) -> tuple[Graph, dict[str, Any]]:
    """The model, and the options with a builder's feeds in them."""
    builder = build
    if callable(build) and not hasattr(build, "model_proto"):
        builder = ModelBuilder(opset or schemas.DEFAULT_OPSET, options.get("seed", 0))
        build(builder)
    graph = Graph(builder.build() if isinstance(builder, ModelBuilder) else builder)
    if opset and opset != graph.opsets.get(""):
        graph.upgrade_opset(opset)
    if not isinstance(builder, ModelBuilder) or "inputs" in options:
        return graph, options
    # The search stays within the values that the builder chose, since a test may depend on their range.
    ranges = {name: span for name, array in builder.feeds.items() if (span := _span(array))}
    is_steered = options.get("samples") is not None or options.get("fill", "random") != "random"
    feeding = {"inputs": builder.feeds, "search": not is_steered, **options}
    return graph, feeding | {"ranges": ranges | dict(options.get("ranges") or {})}


def _span(array: np.ndarray) -> tuple[float, float] | None:
    """From the least value to just past the greatest."""
    kind = elements.kind(array.dtype)
    if kind == "string" or array.dtype.kind == "c":
        return None
    if kind != "float":
        return (int(array.min()), int(array.max()) + 1) if array.size and int(array.max()) < 2**63 else None
    values = array.astype(np.float64)
    values = values[np.abs(values) < 1e300]
    return (float(values.min()), math.nextafter(float(values.max()), math.inf)) if values.size else None


def _apply(transform: Transform, graph: Graph) -> Graph:
    if isinstance(transform, str | Pattern):
        return rewrite(graph, transform).graph
    proto = as_model(graph).to_proto()
    result = transform(proto)
    if isinstance(result, Rewrite):
        return result.graph
    return Graph(proto if result is None or isinstance(result, int) else result)  # a count, or "it changed"


def _fault(graph: Graph) -> str | None:
    model = as_model(graph)
    return "; ".join(model.problems) or checks.checker_message(model.proto, full=True)


def _check(check: Check | None, graph: Graph, when: str) -> None:
    try:
        if check and (result := check(graph)) is not None and not result:
            raise AssertionError(f"The check {when} returned {result!r}")
    except AssertionError as error:
        error.add_note(f"In the check {when}, whose operators are {dict(graph.op_counts)}")
        raise

"""Check that an optimisation or a transform does what it should, and keeps the outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnxlab.errors import OptionError
from onnxlab.graph import Graph, ModelLike, as_model
from onnxlab.graph.ops import checks, schemas
from onnxlab.patterns import Pattern, Rewrite, rewrite
from onnxlab.runners import Runtime
from onnxlab.runners.ort.session import optimized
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
    """Assert that a model computes the same at two optimisation levels, then `check` the optimised graph.

    `build` fills a `ModelBuilder`, or is a model. `transform` is applied on the target side, before ONNX
    Runtime's optimisers. Other options, such as `atol` and `rtol`, are those of `compare`. With several
    opsets each is checked. Returns the last optimised graph.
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
            _check(check, graph, "of the optimised graph")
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
    **options: Any,
) -> Graph:
    """Check a model, transform it for up to `steps` rounds or until nothing changes, and check it again.

    By default the result must also pass the full ONNX checker and compute the same. Other options are those
    of `compare`. Returns the transformed graph.
    """
    if steps < 1:
        raise OptionError(f"steps is {steps}, so nothing would be transformed. Give 1 or more.")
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
        assert_outputs_close(original, graph, **{"runtime_b": Runtime(), **feeding})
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
    return graph, {"inputs": builder.feeds, **options} if isinstance(builder, ModelBuilder) else options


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

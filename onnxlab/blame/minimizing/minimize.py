"""From blame's culprit to the smallest specimen that still shows its fault."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from onnx import ModelProto, checker, shape_inference

from onnxlab import progress
from onnxlab.blame import repro
from onnxlab.blame.case import Case
from onnxlab.blame.engines.isolating import Isolator, on_two_runtimes
from onnxlab.blame.engines.specimen import Fault, Specimen, on_both, result_of
from onnxlab.blame.investigation import Blame
from onnxlab.blame.layer import Layer
from onnxlab.blame.minimizing import sizes, values
from onnxlab.blame.minimizing.draft import Draft
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import as_model
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import computing
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.worker import Worker

Verdict = Callable[[Specimen], bool]  # whether `compare` calls it a mismatch

_MOST_CULPRITS = 3  # that are tried before the whole graph is cut


def minimal(blame: Blame, judged: Case, keep_weights: bool, mismatches: Verdict) -> Specimen:
    """`judged` has the runs of the verdict. The result holds none of the user's names."""
    for specimen in _starts(blame, judged):
        with borrow(judged.timeout) as worker:
            draft = Draft.of(specimen)
            if fault := draft.specimen().observe(worker):
                return _with_output_types(worker, _shrunk(worker, draft, fault, keep_weights, mismatches))
    raise RunError(
        "No part of the models shows the difference by itself, so there is nothing to minimize. "
        "It may be rounding that many layers amplify; see layers."
    )


def _starts(blame: Blame, judged: Case) -> Iterator[Specimen]:
    """The fewest nodes for each of the first culprits. One model makes a plainer report than two."""
    for layer in blame.culprits[:_MOST_CULPRITS]:
        yield from _in_one_model(layer, judged)
        with suppress(RunError):  # A cannot compute the layer's inputs.
            yield Specimen(*repro.cut_out(layer.fusion.layer if layer.fusion else layer))
    for letter, whole in _suspects(blame.case, judged, None):
        outputs = [name for port in judged.outputs if (name := getattr(port, letter))]
        yield from _isolated(whole, outputs, [], judged.timeout)


def _in_one_model(layer: Layer, judged: Case) -> Iterator[Specimen]:
    for letter, whole in _suspects(layer.case, judged, layer):
        side = layer.fusion.layer.piece.a if layer.fusion else getattr(layer.piece, letter)
        stops = [name for name in side.needs if name in side.model.main.producers]
        if layer.status.optimizer:  # It may also need the quantizers around the nodes that it fuses.
            stops = []
        yield from _isolated(whole, [side.result], stops, judged.timeout)


def _suspects(case: Case, judged: Case, layer: Layer | None) -> Iterator[tuple[str, Specimen]]:
    """One side's model on two runtimes that may disagree about it."""
    a, b = case.a._replace(runtime=judged.a.runtime), case.b._replace(runtime=judged.b.runtime)
    fused = layer.fusion.side if layer and layer.fusion and layer.status.optimizer else None
    if a.runtime != b.runtime and not fused:
        yield on_two_runtimes(a, b)
    for letter, run in (("b", b), ("a", a)):
        if run.is_optimized and (letter == fused or layer is None):
            yield letter, on_both(run.model, run.feed, Specimen(run.unoptimized(), run))


def _isolated(whole: Specimen, outputs: list[str], stops: list[str], timeout: float | None) -> list[Specimen]:
    with borrow(timeout) as worker:
        found = Isolator(worker, whole).isolate(outputs, stops)
    return [found.specimen] if found else []


def _shrunk(worker: Worker, draft: Draft, fault: Fault, keep_weights: bool, mismatches: Verdict) -> Draft:
    # A move may leave only a value that lies on a tie, and only the referee can tell that from a fault.
    may_tie = any(map(traits.decides, draft.specimen().a.model.nodes))
    was_valid = not _is_invalid(draft)

    def keeps_fault(candidate: Draft) -> bool:
        progress.report("Shrinking the repro")
        # An engine is free to do anything with a model that is not valid.
        if was_valid and _is_invalid(candidate):
            return False
        specimen = candidate.specimen()
        return fault.is_like(specimen.observe(worker, fault)) and (not may_tie or mismatches(specimen))

    settings = values.settings_of(draft)
    small = sizes.shrunk(draft, settings, keeps_fault)
    if keep_weights:
        return small
    small, left = values.made_up(small, settings, keeps_fault)
    # Shrinking may have slipped to a rarer fault, which needs one of the user's very values.
    if left and (whole := values.all_made_up(draft, settings, keeps_fault)):
        small, left = sizes.shrunk(whole, settings, keeps_fault), []
    draft = small
    needed = ["data" if name in draft.inputs else "weights" for name in left] + values.learnt_attributes(
        draft
    )
    if needed:
        what = " and ".join(list(dict.fromkeys(needed))[:3])
        raise OptionError(
            f"The fault does not show without your own {what}, so nothing was written. "
            "Pass keep_weights=True to put the part that it needs into the folder."
        )
    return draft


def _is_invalid(draft: Draft) -> bool:
    for side in range(len(draft.graphs)):
        try:
            shape_inference.infer_shapes(draft.whole(side), strict_mode=True)
        except (shape_inference.InferenceError, checker.ValidationError):
            return True
    return False


def _with_output_types(worker: Worker, draft: Draft) -> Specimen:
    """A valid model declares its outputs. Sizes that are open or in dispute stay open."""
    specimen = draft.specimen()
    results = [result_of(worker, run) for run in (specimen.a, specimen.b)]
    ran = [each for each in results if not isinstance(each, RunError)]

    def declared(side: int) -> ModelProto:
        proto = draft.whole(side)
        is_open = any(
            dim.dim_param for value in proto.graph.input for dim in value.type.tensor_type.shape.dim
        )
        for value in proto.graph.output:
            made = [each[value.name] for each in ran]
            value.type.CopyFrom(computing.value_type(made[-side]))
            if is_open or len(made) < 2 or len({getattr(each, "shape", None) for each in made}) > 1:
                for dim in value.type.tensor_type.shape.dim:
                    dim.Clear()
        return proto

    models = [as_model(declared(side)) for side in range(len(draft.graphs))]
    return Specimen(specimen.a._replace(model=models[0]), specimen.b._replace(model=models[-1]))

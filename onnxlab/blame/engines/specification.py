"""Say which side follows the ONNX specification, as onnx's own evaluator has it."""

from contextlib import suppress
from dataclasses import replace

from onnxlab import progress
from onnxlab.blame import repro
from onnxlab.blame.engines.specimen import Result, Specimen, result_of
from onnxlab.blame.investigation import Blame
from onnxlab.blame.layer import Layer
from onnxlab.errors import OnnxLabError, RunError
from onnxlab.runners import Run, Runtime
from onnxlab.runners.constants import up_to_date
from onnxlab.runners.pool import borrow

_MOST_CULPRITS = 10  # Each costs a run of A up to that layer.
_SECONDS = 20  # for one layer; the evaluator is written to be read, and is slow on a large one
_WORDS = {(True, True): "both", (True, False): "a", (False, True): "b", (False, False): "neither"}


def with_specification(blame: Blame) -> Blame:
    """`blame`, with `follows_spec` in its first culprits."""
    judged: dict[Layer, Layer] = {}
    for done, layer in enumerate(chosen := blame.culprits[:_MOST_CULPRITS]):
        progress.report("Asking onnx's evaluator", done, len(chosen))
        with suppress(OnnxLabError):  # Such a layer cannot be cut out.
            judged[layer] = replace(layer, follows_spec=layer.follows_spec or _of_layer(layer))
    return replace(
        blame,
        layers=[judged.get(layer, layer) for layer in blame.layers],
        culprits=[judged.get(layer, layer) for layer in blame.culprits],
    )


def follows_spec(specimen: Specimen, meant: Specimen | None = None) -> str:
    """Each side is held against what the evaluator makes of its model, or else of its model in `meant`."""
    try:
        return _ask(specimen, meant or specimen)
    except RunError:  # It takes too long, or the model cannot be brought to an opset that it knows.
        return ""


def _ask(specimen: Specimen, meant: Specimen) -> str:
    with borrow(_SECONDS) as worker:
        by_model = {
            model: result_of(worker, Run(up_to_date(model), Runtime(engine="reference"), meant.a.feed, {}))
            for model in dict.fromkeys((meant.a.model, meant.b.model))
        }
        wanted: list[Result] = [by_model[run.model] for run in (meant.a, meant.b)]
        if any(isinstance(each, RunError) for each in wanted):
            return ""
        a, b = (result_of(worker, run) for run in (specimen.a, specimen.b))
    return _WORDS[not specimen.fault(wanted[0], a), not specimen.fault(wanted[1], b)]


def _of_layer(layer: Layer) -> str:
    if not layer.fusion:
        return follows_spec(Specimen(*repro.cut_out(layer)))
    plain, fused = repro.cut_out(layer.fusion.layer)
    sides = (fused, plain) if layer.fusion.side == "a" else (plain, fused)
    return follows_spec(Specimen(*sides), meant=Specimen(plain, plain))

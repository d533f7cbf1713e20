"""`compare`, and its result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import pandas as pd

from onnxlab.blame.case import Case
from onnxlab.comparing import report, tables
from onnxlab.comparing.layers import Inquiry, LayerMembers
from onnxlab.comparing.summary import Summary
from onnxlab.errors import OptionError
from onnxlab.graph import Model, ModelLike, as_model
from onnxlab.graph.ports import Port
from onnxlab.inputs.ports import pair_ports
from onnxlab.inputs.user import Inputs
from onnxlab.runners import Runtime
from onnxlab.runners.process.worker import borrow
from onnxlab.verdict.judging import Judge
from onnxlab.verdict.notes import notes
from onnxlab.verdict.options import DEFAULT_BUDGET, DEFAULT_TIMEOUT, Metric, Options, Tolerance, Tolerances
from onnxlab.verdict.records import Evidence
from onnxlab.verdict.sampling import Sampler
from onnxlab.views import html
from onnxlab.wording import quoted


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
    metrics: Mapping[str, Metric] | None = None,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    max_rel_l2: Tolerance = None,
    min_cosine: Tolerance = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    runtime_a: Runtime | None = None,
    runtime_b: Runtime | None = None,
    memory_budget: int = DEFAULT_BUDGET,
) -> "Comparison":
    """Run two models on identical inputs, and judge `b` against the reference `a`.

    What to feed: `inputs` (a dict, whole or partial; an iterable of dicts; an .npz file; an ONNX test-data
    folder). The rest is generated from `seed`, for `samples` samples, with the sizes in `dims`, the
    (low, high) `ranges` with high excluded, and the `fill` "random", "zeros" or "ones".

    What to compare: `outputs` by A's names; `names` pairs A's inputs and outputs with B's; each of the
    `metrics` takes two arrays and returns a number.

    How to judge: an element passes when |a − b| ≤ `atol` + `rtol`·|a|. `max_rel_l2` replaces that test with a
    bound on the whole tensor, and `min_cosine` adds to either. Each is a number or a dict by output name.

    How to run: `timeout` seconds for each load and run; a `Runtime` for each side; `memory_budget` bytes of
    inner tensors at a time for `layers`.
    """
    options = Options(
        inputs=inputs,
        seed=seed,
        samples=samples,
        dims=dims or {},
        ranges=ranges or {},
        fill=fill,
        outputs=[outputs] if isinstance(outputs, str) else outputs,
        names=names or {},
        metrics=metrics or {},
        timeout=timeout,
        runtime_a=runtime_a or Runtime(),
        runtime_b=runtime_b,
        memory_budget=memory_budget,
    )
    if clashes := [name for name in options.metrics if name in tables.SAMPLES]:
        raise OptionError(f"The metric {clashes[0]!r} has the name of a column. Call it something else.")
    model_a, model_b = as_model(a), as_model(b)
    input_ports, output_ports = pair_ports(model_a, model_b, options.names)
    output_ports = _chosen(output_ports, options.outputs)
    tolerances = Tolerances(atol, rtol, max_rel_l2, min_cosine).check(_output_names(model_a, model_b))
    with borrow(timeout) as worker:
        sampler = Sampler(model_a, model_b, options, input_ports, output_ports, worker)
        evidence = sampler.run()
        if runtime_b is None and Judge(evidence, tolerances).verdict == "match":
            evidence = replace(evidence, deployed=list(sampler.run_deployed()))
    return Comparison(evidence, Inquiry(_case(evidence)), tolerances)


def _chosen(ports: list[Port], wanted: Sequence[str] | None) -> list[Port]:
    by_name = {port.b: port for port in ports} | {port.a: port for port in ports}
    for name in wanted or ():
        if name not in by_name:
            raise OptionError(
                f"outputs names {name!r}, which is no output. Use {quoted([port.name for port in ports])}; "
                "`layers` compares inner tensors."
            )
    return list(dict.fromkeys(by_name[name] for name in wanted)) if wanted else ports


def _case(evidence: Evidence) -> Case | None:
    """What blame is to explain; None if no run finished."""
    if evidence.worst is None:
        return None
    options = evidence.options
    return Case(
        *evidence.worst,
        evidence.inputs,
        evidence.outputs,
        options.names,
        options.timeout,
        options.memory_budget,
    )


def _output_names(a: Model, b: Model) -> list[str]:
    return list(dict.fromkeys([*a.main.outputs, *b.main.outputs]))


class Comparison(LayerMembers):
    """Whether two models compute the same. It is true only on a match. Made by `compare`."""

    __slots__ = ("_evidence", "_judge", "_tolerances")

    def __init__(self, evidence: Evidence, inquiry: Inquiry, tolerances: Tolerances) -> None:
        self._evidence, self._inquiry, self._tolerances = evidence, inquiry, tolerances
        self._judge = Judge(evidence, tolerances)

    def __bool__(self) -> bool:
        return self.verdict == "match"

    @property
    def verdict(self) -> str:
        """One of "match", "mismatch" and "inconclusive"."""
        return self._judge.verdict

    @property
    def reason(self) -> str:
        """The verdict's grounds, in one sentence."""
        return self._judge.reason()

    @property
    def outputs(self) -> pd.DataFrame:
        """A row per output, with the figures of its worst sample."""
        return tables.outputs(self._judge.outputs)

    @property
    def samples(self) -> pd.DataFrame:
        """A row per sample and output, with a column for each of the user's metrics."""
        return tables.samples(self._judge.findings, list(self._evidence.options.metrics))

    @property
    def inputs(self) -> pd.DataFrame:
        """What was fed: a row per sample and input."""
        return tables.inputs(self._evidence)

    @property
    def dims(self) -> dict[str, int]:
        """The size of each dynamic dimension in the first sample."""
        return dict(self._evidence.dimensions)

    @property
    def tolerances(self) -> pd.DataFrame:
        """A row per output, with the tolerances in force for its worst sample. Both are 0 for exact types."""
        return tables.tolerances(self._judge)

    @property
    def notes(self) -> list[str]:
        """Assumptions, and what was not compared. Notes on `layers` join once those are computed."""
        return [*notes(self._evidence, self.verdict), *self._inquiry.notes]

    def rejudge(self, **tolerances: Tolerance) -> "Comparison":
        """The same runs under other tolerances. Those not given stay; None restores a default."""
        known = [field.name for field in fields(Tolerances)]
        if unknown := [name for name in tolerances if name not in known]:
            raise OptionError(f"rejudge takes {quoted(known)}. To change {unknown[0]!r}, call compare again.")
        changed = replace(self._tolerances, **tolerances).check(
            _output_names(self._evidence.a, self._evidence.b)
        )
        return Comparison(self._evidence, self._inquiry, changed)

    def summarize(self) -> Summary:
        """What a report needs, as plain data. It runs no model."""
        layers, culprits = (self.layers, self.culprits) if self.has_layers else (None, None)
        return Summary(self.verdict, self.reason, self.outputs, self.inputs, self.notes, layers, culprits)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, also written to `path`. It has the layers if they were computed."""
        evidence = self._evidence
        return html.page(f"{evidence.a.name} against {evidence.b.name}", self._repr_html_(), path)

    def _repr_html_(self) -> str:
        return report.as_html(self, with_layers=self.has_layers)

    def __repr__(self) -> str:
        return report.as_text(self)

"""What became of each changed region: in the whole models, and alone."""

from collections.abc import Callable, Mapping
from functools import cached_property

import pandas as pd

from onnxlab.blame.investigation import Blame
from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.verdict import pipeline
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.records import Alone
from onnxlab.views.tables import frame

COVERAGE = {"region": "int64", "kind": "string", "status": "string", "alone": "string"}


class Coverage:
    """`blame` is called only where the outputs leave open which regions differ."""

    def __init__(self, judge: Judge, blame: Callable[[], Blame]) -> None:
        self._judge, self._evidence, self._blame = judge, judge.evidence, blame

    def table(self) -> pd.DataFrame:
        """The first use tests the regions that the verdict had no need to."""
        return self._table(self._alone)

    def known(self) -> pd.DataFrame:
        """As much of the table as takes no further test."""
        if "_alone" in vars(self) or self._evidence.alone:
            return self._table(vars(self).get("_alone", self._evidence.alone))
        return self._table({}).drop(columns="alone")

    def _table(self, alone: Mapping[int, Alone]) -> pd.DataFrame:
        changes = self._evidence.changes
        statuses = {region.number: "unreached" for region in changes.unreached(self._evidence.visited)}
        statuses |= dict.fromkeys(self._differing, "differs")
        rows = (
            (number, kind, statuses.get(number, "agrees"), alone.get(number, Alone("untested")).status)
            for number, kind, *_ in changes.regions
        )
        return frame(rows, COVERAGE)

    @cached_property
    def _suspects(self) -> set[int]:
        """The regions that ran, and that an output which differs depends on."""
        evidence = self._evidence
        failing = [finding.port for finding in self._judge.outputs if finding.status == "mismatch"]
        if failing and evidence.pair.options.postprocess:
            failing = evidence.pair.outputs
        if failing and any(sample.steps for sample in evidence.samples):  # The state led to them too.
            failing = [*failing, *filter(evidence.pair.interfaces.is_state, evidence.pair.all_outputs)]
        return {
            each.number for each in evidence.changes.leading_to(failing) if each.has_run(evidence.visited)
        }

    @cached_property
    def _differing(self) -> set[int]:
        blame = self._found if len(self._suspects) > 1 else None
        blamed = {layer.region for layer in blame.culprits} if blame else set()
        return self._suspects & blamed or self._suspects

    @cached_property
    def _found(self) -> Blame | None:
        try:
            return self._blame()
        except RunError:
            return None

    @cached_property
    def _alone(self) -> Mapping[int, Alone]:
        """Blame has run each culprit alone already, and knows which tensors correspond behind a fault."""
        blame = self._found if self._suspects else None
        culprits = (
            {layer.region for layer in blame.culprits if not layer.status.optimizer} if blame else set()
        )
        known = {**self._evidence.alone, **dict.fromkeys(self._suspects & culprits, Alone("differs"))}
        pairs = (layer.piece.pair for layer in (blame.measured if blame else ()))
        plain = (each for each in pairs if not (each.layout or each.quantization_a or each.quantization_b))
        return pipeline.remaining_regions(
            self._judge, known, {Port(each.name_a, each.name_b) for each in plain}
        )

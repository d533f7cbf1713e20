"""The pattern labs that "Open as pattern" puts below the explorer."""

from collections.abc import Callable, Mapping
from typing import Any

from onnxlab.comparing.subject import Identity
from onnxlab.patterns import Pattern
from onnxlab.widgets.common.elements import box
from onnxlab.widgets.common.variables import Variable
from onnxlab.widgets.explorer.viewer import Piece
from onnxlab.widgets.lab.lab import PatternLab

# The options that it took to run A, which a rewrite of A will need too.
_FEEDING = (
    "inputs",
    "seed",
    "samples",
    "dims",
    "ranges",
    "fill",
    "timeout",
    "runtime_a",
    "batch_size",
    "labels",
    "preprocess",
    "steps",
    "state",
    "tokenizer",
)


class Labs:
    """The newest comes first. An earlier one stays open if it holds work of the user's."""

    def __init__(
        self, variables: Mapping[str, str], synchronous: bool, on_settled: Callable[[], None]
    ) -> None:
        self._variables, self._synchronous, self._on_settled = variables, synchronous, on_settled
        self.widget = box("onnxlab-stack")

    @property
    def all(self) -> tuple[PatternLab, ...]:
        return self.widget.children

    def open(self, source: Identity, piece: Piece, options: Mapping[str, Any]) -> None:
        """`options` are those of the explorer's comparison."""
        text = Pattern.from_nodes(source.model, piece.nodes, scope=piece.scope).text
        feeding = self._feeding(options) if piece.side == "a" else {}
        lab = PatternLab(Variable(source.code, source.model), text, synchronous=self._synchronous, **feeding)
        lab.show_match(piece.nodes, piece.scope)
        lab.on_settled(self._on_settled)
        earlier = self.all
        self.widget.children = [lab, *(each for each in earlier if each.has_work)]
        for each in earlier:
            if not each.has_work:
                each.close()

    def _feeding(self, options: Mapping[str, Any]) -> dict[str, Any]:
        feeding = {name: value for name, value in options.items() if name in _FEEDING}
        if "runtime_a" in feeding:
            feeding["runtime_b"] = feeding["runtime_a"]
        if "inputs" in feeding and "inputs" in self._variables:
            feeding["inputs"] = Variable(self._variables["inputs"], feeding["inputs"])
        return feeding

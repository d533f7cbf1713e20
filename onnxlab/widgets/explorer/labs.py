"""The pattern labs that "Open as pattern" and "Open as rule" put below the explorer."""

from collections.abc import Mapping
from typing import Any

import ipywidgets as w

from onnxlab.comparing.subject import Identity
from onnxlab.errors import OptionError
from onnxlab.files import typed_path
from onnxlab.graph import Model, as_model
from onnxlab.patterns import Pattern
from onnxlab.widgets.common.elements import Text, box, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.variables import Variable, held_as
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
_FOR_ANY_MODEL = ("seed", "timeout", "runtime_a", "runtime_b")


class Labs:
    """The newest comes first. An earlier one stays open if it holds work of the user's."""

    def __init__(self, variables: Mapping[str, str], synchronous: bool, host: Host) -> None:
        self._variables, self._synchronous, self._host = variables, synchronous, host
        self._fed: tuple[Model, dict[str, Any]] | None = None  # a model, and the options that it runs with
        self._stack, self._trouble = box("onnxlab-stack"), Text()
        self._other = w.Text(description="model", placeholder="another model's path or variable")
        button = host.button("Try there", self._try_other, "Open the lab's text on that model", self._trouble)
        button.add_class("onnxlab-default")
        self.widget = box(
            "onnxlab-stack",
            box("onnxlab-boxes onnxlab-filter", self._other, button),
            self._trouble,
            self._stack,
        )
        show(self.widget, False)

    @property
    def all(self) -> tuple[PatternLab, ...]:
        return self._stack.children

    def open(self, source: Identity, piece: Piece, options: Mapping[str, Any]) -> None:
        """`options` are those of the explorer's comparison."""
        text = Pattern.from_nodes(source.model, piece.nodes, scope=piece.scope).text
        self._open(source, text, options if piece.side == "a" else {}).show_match(piece.nodes, piece.scope)

    def open_rule(self, source: Identity, rule: str, options: Mapping[str, Any]) -> None:
        self._open(source, rule, options)

    def _open(self, source: Identity, text: str, options: Mapping[str, Any]) -> PatternLab:
        assert source.model
        self._fed = source.model, self._feeding(options)
        return self._add(Variable(source.code, source.model), text, self._fed[1])

    def _try_other(self) -> None:
        """The user's data and sizes go along only to a model with the same inputs."""
        assert self._fed
        self._trouble.value = ""
        if not (typed := self._other.value.strip()):
            raise OptionError("Type a model's path, or the name of a variable that holds a model.")
        held = held_as(typed)
        model = as_model(held.value if held else typed_path(typed))
        first, feeding = self._fed
        is_alike = [(name, model.shape_of(name)) for name in model.fed_inputs] == [
            (name, first.shape_of(name)) for name in first.fed_inputs
        ]
        options = {name: value for name, value in feeding.items() if is_alike or name in _FOR_ANY_MODEL}
        self._add(Variable(held.code, model) if held else model, self.all[0].text, options)

    def _add(self, model: Any, text: str, options: Mapping[str, Any]) -> PatternLab:
        lab = PatternLab(model, text, synchronous=self._synchronous, **options)
        lab.on_settled(self._host.request)
        earlier = self.all
        self._stack.children = [lab, *(each for each in earlier if each.has_work)]
        show(self.widget, True)
        for each in earlier:
            if not each.has_work:
                each.close()
        return lab

    def _feeding(self, options: Mapping[str, Any]) -> dict[str, Any]:
        feeding = {name: value for name, value in options.items() if name in _FEEDING}
        if "runtime_a" in feeding:
            feeding["runtime_b"] = feeding["runtime_a"]
        if "inputs" in feeding and "inputs" in self._variables:
            feeding["inputs"] = Variable(self._variables["inputs"], feeding["inputs"])
        return feeding

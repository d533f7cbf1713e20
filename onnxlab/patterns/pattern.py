"""`Pattern`: the text of a subgraph to look for."""

import textwrap
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from onnxlab.errors import PatternError
from onnxlab.graph import ModelLike, as_model
from onnxlab.graph.names import NodeLike, find_nodes
from onnxlab.patterns import explain, parser, search, writer
from onnxlab.patterns.matches import Matches
from onnxlab.views.tables import frame

if TYPE_CHECKING:
    import pandas as pd


class Pattern:
    """A pattern in the chain form or the graph form. Given rules, it matches their left sides."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise PatternError(f"A pattern is text, not {type(text).__name__}. Try 'y = Relu(x)'.")
        self._text, self._rules = text, parser.parse(text)
        self._warnings = tuple(parser.unknown_operators(self._rules))
        for message in self._warnings:
            warnings.warn(message, stacklevel=2)

    @classmethod
    def from_nodes(
        cls, model: ModelLike, nodes: NodeLike | Iterable[NodeLike], *, scope: str | None = None
    ) -> "Pattern":
        """The pattern for connected nodes, given as `NodeProto`s, by name, or by an output's name."""
        loaded = as_model(model)
        return cls(writer.write(loaded, find_nodes(loaded, nodes, scope)))

    @property
    def text(self) -> str:
        return self._text

    @property
    def is_rule(self) -> bool:
        """Whether the text has right sides, so that `rewrite` can apply it."""
        return bool(self._rules[0].right)

    @property
    def warnings(self) -> tuple[str, ...]:
        """A message for each operator that ONNX does not define."""
        return self._warnings

    def find(self, model: ModelLike) -> Matches:
        """Every match, in the main graph, subgraphs and functions."""
        loaded = as_model(model)
        return Matches(loaded, search.find(loaded, self._rules), textwrap.dedent(self._text).strip())

    def explain(
        self, model: ModelLike, node: NodeLike | None = None, *, scope: str | None = None
    ) -> "pd.DataFrame":
        """The near misses, closest first, then how many candidates survive each line.

        With `node`, only why that node is not part of a match.
        """
        loaded = as_model(model)
        target = None if node is None else find_nodes(loaded, [node], scope)[0]
        return frame(explain.explain(loaded, self._rules, target), explain.COLUMNS)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Pattern({self._text!r})"

"""`Pattern`: the text of a subgraph to look for."""

import textwrap
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from onnxlab.errors import PatternError
from onnxlab.graph import ModelLike, as_model
from onnxlab.graph.names import NodeLike, find_nodes
from onnxlab.patterns import writer
from onnxlab.patterns.language import parser
from onnxlab.patterns.matches import Matches
from onnxlab.patterns.matching import explain, search
from onnxlab.views.tables import frame

if TYPE_CHECKING:
    import pandas as pd


class Pattern:
    """A subgraph to look for. Given rules, it matches their left sides.

    Args:
        text: A line for each node, such as `y = Mul(x, s)`, or onnx_matcher's chain form.

    Raises:
        PatternError: The text is malformed. The error has the `line` and `column`.

    Example:
        >>> silu = Pattern("s = Sigmoid(x)\\ny = Mul(x, s)")
        >>> silu.find("model.onnx").to_frame()
    """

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
        """Write the pattern for some connected nodes.

        Args:
            model: The model that has the nodes.
            nodes: Each as a `NodeProto`, by its name, or by an output's name.
            scope: The subgraph or function to look in.

        Raises:
            OptionError: A node is unknown, or the nodes are not connected.

        Example:
            >>> print(Pattern.from_nodes(model, ["/act/Sigmoid", "/act/Mul"]))
        """
        loaded = as_model(model)
        return cls(writer.write(loaded, find_nodes(loaded, nodes, scope)))

    @property
    def text(self) -> str:
        """The text, as it was given."""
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
        """Every match in `model`: in its main graph, its subgraphs and its functions.

        Pass a `Graph` to search one model many times, so that it is loaded once.

        Raises:
            ModelError: The model cannot be read.
            PatternError: The pattern fits in so many ways that the search runs out of steps.

        Example:
            >>> [match.values["y"] for match in silu.find(model)]
        """
        loaded = as_model(model)
        return Matches(loaded, search.find(loaded, self._rules), textwrap.dedent(self._text).strip())

    def explain(
        self, model: ModelLike, node: NodeLike | None = None, *, scope: str | None = None
    ) -> "pd.DataFrame":
        """The near misses, closest first, then how many candidates survive each line.

        Args:
            model: The model to search.
            node: Say only why this node is not part of a match.
            scope: The subgraph or function that `node` is in.

        Raises:
            OptionError: There is no such node.

        Example:
            >>> silu.explain(model).reason[0]
            'expected Mul, found Add at /act/Add'
        """
        loaded = as_model(model)
        target = None if node is None else find_nodes(loaded, [node], scope)[0]
        return frame(explain.explain(loaded, self._rules, target), explain.COLUMNS)

    def __reduce__(self) -> tuple[type["Pattern"], tuple[str]]:
        return Pattern, (self._text,)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Pattern({self._text!r})"

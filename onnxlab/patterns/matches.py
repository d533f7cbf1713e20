"""What `Pattern.find` returns."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from onnx import NodeProto

from onnxlab.errors import OptionError
from onnxlab.graph import Model, picture
from onnxlab.graph.names import detached
from onnxlab.graph.ops import constants
from onnxlab.patterns.language.syntax import MORE
from onnxlab.patterns.matching.search import Found
from onnxlab.views.report import Code, Part, Picture, Reported, Sentence, Table
from onnxlab.views.tables import frame
from onnxlab.wording import count, plain, suggest

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd
    from matplotlib.figure import Figure

COLUMNS = {"match": "int64", "node": "string", "ops": "object", "nodes": "object", "scope": "string"}


class Match:
    """One place where a pattern fits."""

    def __init__(self, model: Model, found: Found) -> None:
        self._model, self._found = model, found

    @property
    def nodes(self) -> list[NodeProto]:
        """Copies of the nodes, in line order. An optional node that is not there is left out."""
        return [detached(node) for node in self._found.nodes]

    @property
    def values(self) -> dict[str, str]:
        """The tensor that each variable stands for."""
        bound = self._found.bound
        return {name: tensor for name, tensor in bound.items() if not name.startswith(("$", MORE))}

    @property
    def captures(self) -> dict[str, Any]:
        """The value of each `$capture`, by its name without the `$`."""
        bound = self._found.bound
        return {name[1:]: deepcopy(value) for name, value in bound.items() if name.startswith("$")}

    @property
    def scope(self) -> str:
        """The subgraph or function that the match is in; empty for the main graph."""
        return self._found.nodes[0].scope.path

    def constant(self, variable: str) -> Any:
        """The value of the constant that `variable` stands for, as an array.

        Raises:
            OptionError: The pattern has no such variable.
            ModelError: Its tensor is not constant.

        Example:
            >>> match.constant("w").shape
            (64, 3, 7, 7)
        """
        if variable not in (known := self.values):
            raise OptionError(f"The match has no variable {variable!r}.{suggest(variable, known)}")
        return deepcopy(constants.value(self._model, known[variable], self._found.nodes[0].scope))

    def __repr__(self) -> str:
        nodes = ", ".join(f"{node.op} {node.id!r}" for node in self._found.nodes)
        return f"<Match {plain(nodes)}>"


class Matches(Reported, Sequence[Match]):
    """All the matches of a pattern, in the graph's order."""

    def __init__(self, model: Model, found: list[Found], pattern: str) -> None:
        self._model, self._found, self._pattern = model, found, pattern

    @cached_property
    def _items(self) -> list[Match]:
        return [Match(self._model, found) for found in self._found]

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Match]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> Match: ...
    @overload
    def __getitem__(self, index: slice) -> list[Match]: ...
    def __getitem__(self, index: int | slice) -> Match | list[Match]:
        return self._items[index]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each match: its number, its last line's node, all its operators and nodes, its scope."""
        rows = (
            (index, nodes[-1].id, tuple(n.op for n in nodes), tuple(n.id for n in nodes), nodes[0].scope.path)
            for index, nodes in enumerate(found.nodes for found in self._found)
        )
        return frame(rows, COLUMNS)

    def to_networkx(self, i: int = 0) -> "nx.DiGraph":
        """Match `i`, with its neighbours as context. Raises `OptionError` if there is no such match."""
        return picture.neighbourhood(self._model, self._found[checked_index(i, len(self))].nodes)

    def draw(self, i: int = 0) -> "Figure":
        """Draw match `i` and its neighbours. Raises `OptionError` if there is no such match.

        Example:
            >>> silu.find(model).draw(0).savefig("match.png")
        """
        from onnxlab.views.drawing.graph_figure import draw

        return draw(self.to_networkx(i), f"Match {i} in {self._model.name}")

    def _describe(self, full: bool) -> Iterator[Part]:
        found = f"{count(len(self), 'match', 'matches')} in {self._model.name}"
        if not self:
            yield Sentence(found, "the pattern's explain() lists the near misses.", "warn")
            yield Code(self._pattern)
            return
        yield Sentence(found, tone="good")
        yield Code(self._pattern)
        yield Table(without_empty_scope(self.to_frame().drop(columns="nodes")), 10, len(self))
        yield Picture(self.draw, "The first match and its neighbours")

    def _title(self) -> str:
        return f"Matches in {self._model.name}"


def without_empty_scope(table: "pd.DataFrame") -> "pd.DataFrame":
    return table if (table["scope"] != "").any() else table.drop(columns="scope")


def checked_index(index: int, total: int) -> int:
    if not -total <= index < total:
        raise OptionError(f"There is no match {index}: {count(total, 'was', 'were')} found, counted from 0.")
    return index

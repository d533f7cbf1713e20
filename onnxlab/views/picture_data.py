"""The attributes on the nodes and edges of a graph that the views draw."""

from typing import Literal, Required, TypedDict

# "block" is a box that opens on the map, and "series" one that stands for several like blocks.
Kind = Literal["node", "input", "output", "constant", "collapsed", "block", "series"]


class NodeData(TypedDict, total=False):
    """One box. A pair of nodes is one box on both sides, whose plain fields are A's."""

    op: Required[str]  # the label
    name: Required[str]
    kind: Required[Kind]
    side: Required[str]  # a, b or both
    status: Required[str]  # a key of `palette.STATUSES`
    op_b: str
    name_b: str
    note: str  # a short second line
    heat: float  # from 0 to 1, on a map that is coloured by a figure
    region: int
    block: str
    scope: str  # with the two outputs, this identifies a node in tables
    output_a: str | None
    output_b: str | None
    weight: int  # its row in `Diff.weights`


class EdgeData(TypedDict, total=False):
    """One arrow, which carries a tensor."""

    side: Required[str]
    status: Required[str]
    tensor: Required[str]
    tensor_b: str
    shape: str  # such as "N×8×16"
    shape_b: str

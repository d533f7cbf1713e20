"""What a diff comes to, as plain data for reports and widgets."""

from dataclasses import dataclass
from typing import NamedTuple


class Tally(NamedTuple):
    """How many parts of one kind match, and how many each model has."""

    matched: int
    total_a: int
    total_b: int


@dataclass(frozen=True)
class Outline:
    """The verdict of a diff, with all that a headline says about it."""

    name_a: str
    name_b: str
    identical: bool
    same_graph: bool
    score: float
    nodes: Tally
    weights: Tally
    remarks: tuple[str, ...]  # what rules out `same_graph` and shows in no node's status
    changed_blocks: str  # such as "layers 1 and 4"; empty when no block can be named

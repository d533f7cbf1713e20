"""Inputs that may fill an output which the ordinary samples leave empty, as noise does a detector's."""

from onnxlab.verdict.search.edge_cases import ORDINARY, Attempt, each, filled, scaled, shifted
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import images, sizes


def attempts(space: InputSpace) -> list[Attempt]:
    """Those that look most like data come first."""
    numbers = space.free_ports("float", "integer")
    found = [*images.edge(space).attempts, *[ORDINARY] * (8 * space.is_cheap)]
    for size in (4, 30, 1000):
        found += each(numbers, "there are large values in {0}", scaled(size))
        found += each(numbers, "the values in {0} lie off zero", shifted(size // 4), shifted(-size // 4))
    found += each(numbers, "{0} {1} all zero", filled(0))
    return found + [
        attempt for edge in sizes.edges(space) for attempt in edge.attempts if attempt.is_just_large
    ]

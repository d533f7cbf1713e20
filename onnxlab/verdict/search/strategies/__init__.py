"""The edge cases, with a file for each family. A new one that any data may have goes into its family's file.

`targeted` gathers those that the graphs point to, from what `operands`, `guards` and `trees` see in a node.
"""

from collections.abc import Iterator

from onnxlab.verdict.changes import Changes
from onnxlab.verdict.search.edge_cases import ORDINARY, EdgeCase
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import doubtful, images, indices, masks, sizes, switches, values
from onnxlab.verdict.search.strategies.targeted import Targeting

_DRAWS_IF_SUSPECT = 24


def for_models(space: InputSpace, changes: Changes, is_suspect: bool = False) -> list[EdgeCase]:
    """What a graph provides for is real, even if it would be doubtful otherwise.

    A pair `is_suspect` if its outputs pass, but are further apart than the last bits.
    """
    targeted = targeted_edges(space, changes)
    names = {edge.name for edge in targeted}
    draws = _DRAWS_IF_SUSPECT if is_suspect else int(space.is_cheap)
    more = EdgeCase("more samples", "a fault may show on one sample in ten", [ORDINARY] * draws)
    return [
        *targeted,
        more,
        *_real(space),
        *(edge for edge in doubtful.edges(space) if edge.name not in names),
    ]


def for_excerpt(space: InputSpace, changes: Changes) -> list[EdgeCase]:
    """A changed region on its own inputs, where a warning would have no one to go to."""
    # Cut off from what makes its shape, an exporter's habit of setting allowzero would look like a provision.
    targeted = (edge for edge in targeted_edges(space, changes) if edge.name != "empty tensor")
    return [*targeted, values.redrawn(space), *_real(space), switches.mirrored(space)]


def targeted_edges(space: InputSpace, changes: Changes) -> list[EdgeCase]:
    return list(Targeting(space, changes).edges())


def _real(space: InputSpace) -> Iterator[EdgeCase]:
    """In the order in which one is least likely to stumble on what another is for."""
    yield switches.conditions(space)
    yield from values.edges(space)
    yield images.edge(space)
    yield from indices.edges(space)
    yield from masks.edges(space)
    yield from sizes.edges(space)
    yield switches.absent_inputs(space)

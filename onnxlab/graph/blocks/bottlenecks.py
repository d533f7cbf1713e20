"""Number the parts of a graph whose names say nothing, by cutting it where it is narrow.

The trunk is the longest path through the graph. A place on it is narrow when no branch passes by, so a
residual block stays whole. Tensors that never come from the trunk, such as a mask, are no branches.
"""

from itertools import accumulate

from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.scope import Node, Scope

# A branch that passes more than this share of the trunk, as in a U-Net, would leave nowhere to cut.
_LONG_BRANCH_SHARE, _LONG_BRANCH_NODES = 0.25, 60
# A graph without layers is cut into even parts.
_MOST_EVEN_PARTS, _SMALLEST_EVEN_PART = 20, 8


def numbered_parts(scope: Scope) -> dict[Node, str]:
    """The part of each node on the trunk: `part.0`, `part.1` and so on. Empty if there is only one part."""
    depths = _depths(scope)
    trunk = _trunk(scope, depths)
    stretches = _stretches(scope, trunk, depths)
    numbers = _by_layer(stretches, depths) or _evenly(stretches, len(trunk))
    if not any(numbers):
        return {}
    return {node: f"part.{n}" for n, stretch in zip(numbers, stretches, strict=True) for node in stretch}


def _depths(scope: Scope) -> dict[str, int]:
    """The longest way from an input to each tensor that carries data, as opposed to weights or sizes."""
    depths = {name: 0 for name in scope.inputs if name not in scope.initializers}
    for node in scope.order:
        known = [depths[name] for name in node.reads if name in depths]
        if known and node.op not in traits.SHAPE_ONLY:
            for name in filter(None, node.outputs):
                depths.setdefault(name, max(known) + 1)
    return depths


def _trunk(scope: Scope, depths: dict[str, int]) -> list[Node]:
    trunk: list[Node] = []
    name = max(depths, key=depths.__getitem__, default="")
    for depth in reversed(range(depths.get(name, 0))):
        trunk.append(scope.producers[name])
        name = next((read for read in trunk[-1].reads if depths.get(read) == depth), "")
        if name not in scope.producers:
            break
    return trunk[::-1]


def _stretches(scope: Scope, trunk: list[Node], depths: dict[str, int]) -> list[list[Node]]:
    """The trunk, cut at every narrow place."""
    position = {node: place for place, node in enumerate(trunk)}
    longest = max(_LONG_BRANCH_NODES, _LONG_BRANCH_SHARE * len(trunk))
    # For each tensor, the first place on the trunk that lies after the start of its branch.
    leaves_before = {name: 0 for node in trunk[:1] for name in node.reads if name in depths}
    passing = [0] * (len(trunk) + 1)  # how many more branches pass before each place than before the last
    for node in scope.order:
        starts = [leaves_before[name] for name in node.reads if name in leaves_before]
        if (place := position.get(node)) is not None:
            for start in starts:
                if 0 < place - start <= longest:
                    passing[start + 1] += 1
                    passing[place + 1] -= 1
            leaves_before |= dict.fromkeys(node.outputs, place + 1)
        elif starts and node.id in depths:
            leaves_before |= dict.fromkeys(node.outputs, min(starts))
    stretches: list[list[Node]] = []
    for node, branches in zip(trunk, accumulate(passing), strict=False):
        if not (branches and stretches):
            stretches.append([])
        stretches[-1].append(node)
    return stretches


def _by_layer(stretches: list[list[Node]], depths: dict[str, int]) -> list[int] | None:
    """A part begins with each stretch that holds a layer. Its norm and activation stay with it."""
    layers = [any(_is_layer(node, depths) for node in stretch) for stretch in stretches]
    return [max(seen - 1, 0) for seen in accumulate(layers)] if sum(layers) > 1 else None


def _is_layer(node: Node, depths: dict[str, int]) -> bool:
    weighted = any(name not in depths for name in node.inputs[:2])
    return weighted and traits.has(node.op, Trait.WEIGHTED)


def _evenly(stretches: list[list[Node]], length: int) -> list[int]:
    size = max(_SMALLEST_EVEN_PART, length / _MOST_EVEN_PARTS)
    numbers, number, filled = [], 0, 0
    for stretch in stretches:
        if filled >= size:
            number, filled = number + 1, 0
        numbers.append(number)
        filled += len(stretch)
    return numbers

"""Make the random operators of two models draw the same numbers."""

from collections.abc import Mapping

import numpy as np
from onnx import helper, inliner

from onnxlab.alignment import align
from onnxlab.graph import Model, Node
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.ops import schemas
from onnxlab.graph.storage import weights
from onnxlab.verdict.pair import Pair, Side


class Seeder:
    """The models of a pair as they are run, with the seeds of one draw in their random operators."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.draws = any(side.is_onnx and random_nodes(side.model) for side in pair.sides)
        self._last: tuple[int, tuple[Model, Model]] | None = None

    def model(self, side: Side, draw: int) -> Model:
        if not self.draws:
            return side.model
        if self._last is None or self._last[0] != draw:
            a, b = (with_separate_draws(each.model) for each in self._pair.sides)
            self._last = draw, seeded(a, b, self._pair.names, self._pair.options.seed, draw)
        return self._last[1][side.letter == "B"]


@once_per_model
def random_nodes(model: Model) -> list[Node]:
    nodes = (node for scope in model.scopes for node in scope.order)
    return [node for node in nodes if node.op in schemas.RANDOM and not node.domain and _draws(model, node)]


def _draws(model: Model, node: Node) -> bool:
    if node.op != "Dropout" or len(node.inputs) < 3:
        return node.op != "Dropout"
    training = model.constant(node.inputs[2], node.scope)
    return training is None or bool(weights.unread(training)) or bool(weights.to_array(training).any())


def with_separate_draws(model: Model) -> Model:
    """Inline functions that draw: one seed in a function would give all its calls the same numbers."""
    in_main = set(model.main.walk())
    if all(node.scope in in_main for node in random_nodes(model)) or model.problems:
        return model
    return model.derive(inliner.inline_local_functions(model.proto))


def seeded(a: Model, b: Model, names: Mapping[str, str], seed: int, sample: int) -> tuple[Model, Model]:
    """Both models with one seed for each pair of random nodes. A seed that a model sets itself stays."""
    in_a, in_b = random_nodes(a), random_nodes(b)
    if not in_a and not in_b:
        return a, b
    paired = align(a, b, names).partner
    groups = [[node, paired[node]] for node in in_a if paired.get(node) in in_b]
    taken = {node for group in groups for node in group}
    left_a, left_b = ([node for node in nodes if node not in taken] for nodes in (in_a, in_b))
    groups += [left_a[n : n + 1] + left_b[n : n + 1] for n in range(max(len(left_a), len(left_b)))]
    # Below 2²⁴, as the attribute is a float32; and all different, or two draws would be one.
    draws = np.random.default_rng([seed, sample]).choice(1 << 24, len(groups), replace=False)
    seeds: dict[Node, float] = {}
    for group, draw in zip(groups, draws.tolist(), strict=True):
        shared = next((node.attributes["seed"] for node in group if "seed" in node.attributes), draw)
        seeds |= {node: shared for node in group if "seed" not in node.attributes}
    return _with_seeds(a, seeds), _with_seeds(b, seeds)


def _with_seeds(model: Model, seeds: dict[Node, float]) -> Model:
    copy = model.derive(model.copy_proto())
    for scope, twin in zip(model.scopes, copy.scopes, strict=True):
        for node in (node for node in scope.nodes if node in seeds):
            seed = int(seeds[node]) if node.op == "Dropout" else float(seeds[node])
            twin.proto.node[node.index].attribute.append(helper.make_attribute("seed", seed))
    return copy

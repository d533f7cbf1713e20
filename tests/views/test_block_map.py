from itertools import pairwise

import networkx as nx
import pytest

from onnxlab.views.block_map import BlockMap, Figures


def chain(blocks, changed=()):
    """A node for each of the blocks' paths, one after another."""
    graph = nx.DiGraph()
    for number, block in enumerate(blocks):
        status = "changed" if block in changed else "same"
        graph.add_node(str(number), op="Relu", name="", kind="node", side="both", status=status, block=block)
    graph.add_edges_from(pairwise(graph), side="both", status="same", tensor="t", shape="2")
    return BlockMap(graph, "model")


def stack(layers):
    return ["stem"] * 2 + [f"body/layer.{n}/{part}" for n in range(layers) for part in "aabb"] + ["head"] * 2


def labels(blocks, figures=None):
    return [part.label.removeprefix("body/") for part in blocks.parts(blocks.whole, figures)]


def test_repeats_fold_and_the_odd_one_stays_apart():
    assert labels(chain(stack(12))) == ["stem", "layer ×12", "head"]
    odd = chain(stack(12), changed=["body/layer.4/b"])
    assert labels(odd) == ["stem", "layer ×4", "layer.4", "layer ×7", "head"]


def test_a_figure_that_stands_out_keeps_its_block_apart():
    errors = {str(key): 1.0 for key in range(2, 50)} | {"3": 100.0}
    assert labels(chain(stack(12)), Figures([errors], max, str)) == ["stem", "layer.0", "layer ×11", "head"]


@pytest.mark.parametrize(
    "paths",
    [
        stack(300),
        [""] * 5000,
        [f"m{'x' * n}" for n in range(200) for _ in "ab"],
        ["a/b/c"] * 3,
        ["a", "b"] * 30,
    ],
    ids=["series", "flat", "unlike", "nested", "interleaved"],
)
def test_every_level_is_small_and_every_node_is_on_one(paths):
    blocks, found = chain(paths), []
    pending = [blocks.whole]
    while pending:
        level = pending.pop()
        parts = blocks.parts(level)
        assert len(parts) <= 40 and sorted(key for part in parts for key in part.keys) == sorted(level.keys)
        assert nx.is_directed_acyclic_graph(blocks.picture(parts))
        pending += [part for part in parts if part.opens]
        found += [part.keys[0] for part in parts if not part.opens]
    assert sorted(found) == sorted(blocks.graph)
    assert ("2",) in [part.keys for part in blocks.parts(blocks.way_to_node("2")[-1])]


def test_a_block_of_loose_nodes_stays_whole_and_its_modules_keep_their_names():
    attention = [*["attn"] * 60, "attn/q_proj", *["attn"] * 60, "attn/o_proj"]
    blocks = chain(["norm"] * 2 + attention + ["mlp"] * 2)
    assert labels(blocks) == ["norm", "attn", "mlp"]
    parts = blocks.parts(blocks.way_to_node("62")[-1])
    assert [part.label for part in parts] == ["60 nodes", "Relu", "60 nodes", "Relu"]
    for figures in (None, Figures([{}], max, str)):
        assert blocks.picture(parts, figures).nodes["1"]["note"] == "q_proj"

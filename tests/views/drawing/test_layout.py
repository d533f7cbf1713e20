import random
from itertools import combinations

import networkx as nx
import pytest

from onnxlab.views.drawing.layout import layout

WIDTH, HEIGHT = 60, 24


def graph(*paths):
    result = nx.DiGraph()
    for path in paths:
        nx.add_path(result, path.split())
    return result


def chain(length):
    return graph(" ".join(map(str, range(length))))


def place(*graphs):
    return layout(graphs, [dict.fromkeys(each, (WIDTH, HEIGHT)) for each in graphs])


def random_graph(seed):
    rng = random.Random(seed)
    result = nx.DiGraph()
    result.add_nodes_from(map(str, range(size := rng.randint(1, 120))))
    for node in range(1, size):
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            result.add_edge(str(max(0, node - rng.choice([1, 1, 1, 2, 3, 9]))), str(node))
    return result


@pytest.mark.parametrize("seed", range(40))
def test_boxes_never_overlap_and_edges_join_them(seed):
    source = random_graph(seed)
    [(centres, curves)] = place(source)
    assert place(source) == [(centres, curves)]
    for (x0, y0), (x1, y1) in combinations(centres.values(), 2):
        assert abs(x0 - x1) > WIDTH or abs(y0 - y1) > HEIGHT
    assert set(curves) == set(source.edges)
    for (start, end), curve in curves.items():
        assert len(curve) % 3 == 1
        assert curve[0] == (pytest.approx(centres[start][0], abs=WIDTH / 2), centres[start][1] + HEIGHT / 2)
        assert curve[-1] == (pytest.approx(centres[end][0], abs=WIDTH / 2), centres[end][1] - HEIGHT / 2)


def test_a_chain_is_straight_and_its_skip_connection_goes_round():
    [(centres, curves)] = place(graph("x a b c y", "a c", "w b"))
    assert len({centres[node][0] for node in "xabcy"}) == 1
    assert max(abs(x - centres["b"][0]) for x, _ in curves["a", "c"]) > WIDTH / 2


def test_a_weight_and_its_dequantizer_sit_just_above_their_consumer():
    [(centres, _)] = place(graph("x a b c conv", "w dq conv"))
    assert (centres["w"][1], centres["dq"][1]) == (centres["b"][1], centres["c"][1])


def test_needless_crossings_are_undone():
    [(centres, _)] = place(graph("a x", "b y", "c x"))
    assert not centres["a"][0] < centres["b"][0] < centres["c"][0]


def test_paired_nodes_are_level():
    a, b = place(graph("x p q r y"), graph("x fused y"))
    assert [a.centres[node][1] for node in "xy"] == [b.centres[node][1] for node in "xy"]


def test_each_side_runs_downwards_when_they_disagree_on_the_order():
    for centres, curves in place(graph("x p q y"), graph("x q p y")):
        assert all(centres[start][1] < centres[end][1] for start, end in curves)


def test_cycles_and_loops_are_drawn():
    source = graph("x a b c a", "b b")
    assert set(place(source)[0].curves) == set(source.edges)


def test_a_tall_graph_wraps_into_columns():
    xs, ys = zip(*place(chain(80))[0].centres.values(), strict=True)
    assert len(set(xs)) > 3
    assert max(xs) < 1100
    assert max(ys) < 1100


def test_many_long_edges_cost_linear_space():
    source = chain(1500)
    source.add_edges_from((str(node), "1499") for node in range(1498))
    [(_, curves)] = place(source)
    assert len(curves) == len(source.edges)
    assert sum(map(len, curves.values())) < 100 * len(curves)

"""A terminal's escape sequences in a model's names stay text."""

import pytest
from support import parse

from onnxlab import OnnxLabError, compare, profile

ESCAPE = "\x1b[2J"


def model(op):
    found = parse(f"g (float[N,4] x) => (float[N,4] y) {{ y = {op}(x) }}")
    graph = found.graph
    graph.name = graph.node[0].name = f"name{ESCAPE}"
    for end in (graph.input[0], graph.output[0]):
        end.name += ESCAPE
        end.type.tensor_type.shape.dim[0].dim_param += ESCAPE
    graph.node[0].input[0], graph.node[0].output[0] = graph.input[0].name, graph.output[0].name
    return found


@pytest.mark.parametrize("call", [compare, profile])
def test_a_reason_spells_them_out(call):
    reason = call(model("Relu"), model("Abs")).reason
    assert "\x1b" not in reason and r"N\x1b[2J=" in reason


@pytest.mark.parametrize(("op", "inputs"), [("Unknown", None), ("Abs", {"stranger": 1})])
def test_an_error_spells_them_out(op, inputs):
    with pytest.raises(OnnxLabError, match=r"\\x1b") as raised:
        compare(model("Relu"), model(op), inputs=inputs)
    assert "\x1b" not in str(raised.value)

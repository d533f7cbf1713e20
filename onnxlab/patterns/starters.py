"""Patterns and rules to start from."""

from contextlib import suppress

from onnxlab import rules
from onnxlab.errors import PatternError
from onnxlab.graph import Model
from onnxlab.patterns.language import parser
from onnxlab.patterns.rewriting import passes

LIBRARY: dict[str, str] = {name: getattr(rules, name) for name in rules.__all__}

STARTERS: dict[str, str] = {
    "SiLU": """\
s = Sigmoid(x)
y = Mul(x, s)""",
    "GELU": """\
d = Div(x, 1.4142135)
e = Erf(d)
a = Add(e, 1)
m = Mul(x, a)
y = Mul(m, 0.5)""",
    "Layer norm": """\
mean = ReduceMean(x, ...)
d = Sub(x, mean)
p = Pow(d, 2)
variance = ReduceMean(p, ...)
v = Add(variance, $epsilon)
s = Sqrt(v)
n = Div(d, s)
m = Mul(n, scale)
y = Add(m, bias)""",
    "Conv with BatchNormalization": """\
c = Conv(x, w, ...)
y = BatchNormalization(c, scale, bias, mean, variance)
where const(w), single_use(c)""",
    "Q/DQ pair": """\
q = QuantizeLinear(x, ...)
y = DequantizeLinear(q, ...)""",
    "Attention": """\
scores = MatMul/com.microsoft.FusedMatMul(q, k)
scaled = Div/Mul?(scores, ?)
masked = Add?(scaled, mask)
weights = Softmax(masked)
y = MatMul/com.microsoft.FusedMatMul(weights, v)""",
}


def applicable(model: Model) -> dict[str, int]:
    """How many matches each rule of the `LIBRARY` can replace, for those that have any."""
    counts = {}
    for name, text in LIBRARY.items():
        with suppress(PatternError):  # A search that runs out of steps offers nothing.
            counts[name] = passes.count_replaceable(model, parser.parse(text))
    return {name: count for name, count in counts.items() if count}

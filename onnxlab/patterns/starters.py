"""Patterns to start from."""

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
scores = MatMul(q, k)
scaled = Div/Mul?(scores, ?)
masked = Add?(scaled, mask)
weights = Softmax(masked)
y = MatMul(weights, v)""",
}

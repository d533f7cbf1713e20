"""Models that several test files need."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support import parse


def weights_everywhere():
    """Large weights in every place and form that ONNX has for them."""
    model = parse("""<ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[2000] x, bool c) => (float[2000] y) {
            k = Constant<value = float {0}>()
            f = my.Shift(x)
            t = If(c) <then_branch = a () => (float[2000] p) { p = Add(f, inner) },
                else_branch = b () => (float[2000] q) { q = Neg(f) }>
            y = Sum(t, k, raw, typed, sparse) }
        <domain: "my", opset_import: ["": 21]>
        Shift (i) => (o) { n = Constant<value = float {0}>() o = Add(i, n) }""")
    values = np.random.default_rng(0).random(2000, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(values, "raw"))
    model.graph.initializer.append(helper.make_tensor("typed", TensorProto.FLOAT, [2000], values * 2))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(values * 3))
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(values * 4))
    model.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(values * 5, "inner"))
    indices = numpy_helper.from_array(np.arange(1500))
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(values[:1500], "sparse"), indices, [2000])
    model.graph.sparse_initializer.append(sparse)
    return model

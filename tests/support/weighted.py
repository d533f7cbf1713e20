"""Small graphs in ONNX text, with seeded weights that would be too long to spell out."""

import numpy as np
from onnx import numpy_helper

from support import parse


def with_weights(text, shapes, scaled=None):
    """A model with a random weight for each of `shapes`. Those in `scaled` are multiplied by that factor."""
    model = parse(text)
    for seed, (name, shape) in enumerate(shapes.items()):
        terms = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
        values = np.random.default_rng(seed).standard_normal(shape) / np.sqrt(terms)
        factor = (scaled or {}).get(name, 1)
        model.graph.initializer.append(numpy_helper.from_array((values * factor).astype(np.float32), name))
    return model


def cnn(scaled=None):
    """Four convolutions, `conv0` to `conv3`, with a residual sum and 12 channels, which no block holds."""
    text = """g (float[N,3,16,16] x) => (float[N,32,16,16] y) {
        [conv0] c0 = Conv<pads=[1,1,1,1]>(x, w0) [relu0] r0 = Relu(c0)
        [conv1] c1 = Conv<pads=[1,1,1,1]>(r0, w1) [relu1] r1 = Relu(c1)
        [conv2] c2 = Conv<pads=[1,1,1,1]>(r1, w2) [sum] s = Add(c2, r0) [relu2] r2 = Relu(s)
        [conv3] y = Conv(r2, w3) }"""
    shapes = {"w0": (32, 3, 3, 3), "w1": (12, 32, 3, 3), "w2": (32, 12, 3, 3), "w3": (32, 32, 1, 1)}
    return with_weights(text, shapes, scaled)

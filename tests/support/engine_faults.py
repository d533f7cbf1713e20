"""Real faults of other engines, each hidden in the middle of a network with scrambled names."""

from importlib.util import find_spec

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxlab import examples

CHANNELS, SIDE = 8, 12
_BLOCKS = 18  # of three nodes, on either side of the fault


def needs(package):
    """Skip the test without a package. It is not imported, since OpenVINO would report that."""
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")


def on_onnx_runtime(path):
    """ONNX Runtime as a user's own engine."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda feed: session.run(None, feed)


class _Network:
    def __init__(self):
        self.nodes, self.weights, self._random = [], [], np.random.default_rng(0)

    def node(self, op, *inputs, **attributes):
        """An input is a tensor's name, or the value of a weight."""
        names = [each if isinstance(each, str) else self._stored(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def learnt(self, *shape):
        return (self._random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def blocks(self, x):
        for _ in range(_BLOCKS):
            mixed = self.node("Conv", x, self.learnt(CHANNELS, CHANNELS, 3, 3) / 4, pads=[1] * 4)
            x = self.node("Add", x, self.node("Tanh", mixed))
        return x

    def _stored(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name


def _max_pool(net, x):
    pooled = net.node("MaxPool", x, kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1)
    return net.node("Reshape", pooled, [1, CHANNELS, SIDE // 2, SIDE // 2])


def _resize(net, x):
    return net.node("Resize", x, "", "", [7, 9], axes=[2, 3], keep_aspect_ratio_policy="not_larger")


def _antialias(net, x):
    no_region = np.float32([])  # Polygraphy cannot cut a graph at an omitted input.
    return net.node("Resize", x, no_region, np.float32([1, 1, 0.6, 0.6]), mode="linear", antialias=1)


def _recurrent(op, gates):
    def build(net, x):
        rows = net.node("Reshape", x, [CHANNELS, SIDE, SIDE])
        weights = (net.learnt(1, gates * SIDE, SIDE) * 4 for _ in "WR")
        states = net.node(op, rows, *weights, hidden_size=SIDE, direction="reverse")
        return net.node("Reshape", states, [1, CHANNELS, SIDE, SIDE])

    return build


def _center_crop(net, x):
    return net.node("CenterCropPad", x, [6, 6], axes=[2, 3])


# By name: the engine, the operator at fault, and the nodes that hold it.
FAULTS = {
    "max_pool": ("openvino", "MaxPool", _max_pool),
    "resize": ("openvino", "Resize", _resize),
    "antialias": ("openvino", "Resize", _antialias),
    "gru": ("tract", "GRU", _recurrent("GRU", 3)),
    "lstm": ("tract", "LSTM", _recurrent("LSTM", 4)),
    "center_crop": ("tract", "CenterCropPad", _center_crop),
}


def hidden(build, batch=1):
    """A network of over 100 nodes, with what `build(network, tensor)` makes in its middle."""
    net = _Network()
    y = net.blocks(build(net, net.blocks("image")))
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("image", [batch, CHANNELS, SIDE, SIDE]), (y, [None] * 4))
    )
    graph = helper.make_graph(net.nodes, "secret", *ends, net.weights)
    return examples.scrambled(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
    )

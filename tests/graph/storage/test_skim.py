"""The skimmer against `onnx.load` on damaged files: the same model, or both refuse."""

import os
import random

import onnx
import pytest
from google.protobuf.message import DecodeError
from support.models import weights_everywhere

from onnxlab import Graph, ModelError
from onnxlab.graph import walk
from onnxlab.graph.storage import weights

ROUNDS = int(os.environ.get("ONNXLAB_FUZZ_ROUNDS", 150))


def damaged(data, framing, draw):
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        at = min(draw.choice(framing), len(data) - 1)
        kind = draw.random()
        if kind < 0.7:
            data[at] = draw.choice([draw.randrange(256), data[at] ^ 1 << draw.randrange(8)])
        elif kind < 0.8:
            data[at:at] = draw.randbytes(draw.randint(1, 4))
        elif kind < 0.9:
            data += data[draw.choice([0, at]) :]  # repeated fields merge
        else:
            del data[at + 1 :]
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
def test_the_skimmer_agrees_with_onnx(tmp_path, seed):
    model, draw, path = weights_everywhere(), random.Random(seed), tmp_path / "m.onnx"
    data = skeleton = model.SerializeToString()
    for tensor, _ in walk.tensors(model):
        payload = weights.to_array(tensor).tobytes()
        skeleton = skeleton.replace(payload, b"\xff" * len(payload))
    framing = [at for at, byte in enumerate(skeleton) if byte != 0xFF]
    loaded = 0
    for _ in range(ROUNDS):
        path.write_bytes(damaged(data, framing, draw))
        try:
            expected = onnx.load(path, load_external_data=False)
        except DecodeError:
            expected = onnx.ModelProto()
        if not expected.HasField("graph"):
            with pytest.raises(ModelError):
                Graph(path)
        else:
            loaded += 1
            assert Graph(path).to_onnx().SerializeToString() == expected.SerializeToString()
    assert 0 < loaded < ROUNDS

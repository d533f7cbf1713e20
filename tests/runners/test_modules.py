"""A torch module runs as its exporter saw it, and is left as it was."""

import copy

import numpy as np
import pytest
from support import parse

from onnxlab import compare

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")

SAME = parse("g (float[2,4] x) => (float[2,4] y) { y = Identity(x) }")


class Restless(nn.Module):
    """It writes to itself in every way, also in evaluation mode."""

    def __init__(self, fails):
        super().__init__()
        quantization = torch.ao.quantization
        self.fake, self.fused = quantization.FakeQuantize(), quantization.FusedMovingAvgObsFakeQuantize()
        self.resized = quantization.default_per_channel_weight_fake_quant()
        self.table = nn.Embedding.from_pretrained(torch.full((2, 4), 3.0), freeze=False, max_norm=1)
        self.scale = nn.Parameter(torch.ones(4))
        self.register_buffer("rebound", torch.zeros(1))
        self.register_buffer("unset", None)
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("expanded", torch.ones(1).expand(4))
        self.length, self.fails = 0, fails

    def forward(self, x):
        y = self.resized(self.fused(self.fake(x))) + self.table(torch.arange(2))
        self.rebound, self.unset, self.length = self.rebound + 1, x, self.length + 1
        self.scale.data = self.scale.data * 2
        self.register_buffer("cache", x)
        if self.fails:
            raise KeyboardInterrupt
        return y


@pytest.mark.parametrize("fails", [False, True])
def test_a_module_is_left_as_it_was(fails):
    module = Restless(fails).eval()
    state, tensors = copy.deepcopy(module.state_dict()), module.state_dict(keep_vars=True)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            compare(module, SAME)
    else:
        result = compare(module, SAME, samples=2)
        result.tensors(result.layers.name_a[0])
        compare(SAME, module, samples=1)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert all(value is tensors[name] for name, value in module.state_dict(keep_vars=True).items())
    assert module.length == 0 and module.unset is None and torch.backends.mha.get_fastpath_enabled()


def test_plain_attributes_that_change_in_place_are_put_back():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.history, self.cache = torch.zeros(1), [torch.zeros(1)], {"old": 0}

        def forward(self, x):
            y = x + self.calls + self.history[0] + len(self.history) - len(self.cache)
            self.calls += 1
            self.history[0] += 1
            self.history.append(x)
            self.cache[len(self.cache)] = self.cache[-len(self.cache)] = x
            return y

    module = Remembering().eval()
    assert compare(module, SAME, samples=3)
    assert (module.calls, module.history, module.cache) == (0, [0], {"old": 0})


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.register_buffer("steps", torch.zeros(1))
        self.drop = nn.Dropout()

    def forward(self, x):
        y = self.drop(x) + self.calls + self.steps
        self.calls.add_(1)
        self.steps = self.steps + 1
        return y


@pytest.mark.parametrize(
    "form",
    [
        lambda module: module,
        torch.jit.script,
        lambda module: torch.compile(module, backend="eager"),
        lambda module: nn.Sequential(torch.export.export(nn.Flatten(), (torch.ones(2, 4),)).module(), module),
    ],
    ids=["eager", "scripted", "compiled", "exported"],
)
def test_no_run_sees_what_an_earlier_one_wrote(form):
    module = form(Counting())
    assert compare(module, SAME, samples=3)
    assert not any(each.any() for each in module.buffers()) and all(
        each.training for each in module.modules()
    )


def test_a_frozen_module_has_no_mode():
    assert compare(torch.jit.freeze(torch.jit.script(nn.Sequential(nn.Dropout()).eval())), SAME, samples=1)


def test_a_module_that_overrides_train_is_asked_to_evaluate():
    class Merging(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.frozen, self.shift = nn.Parameter(torch.tensor(0.1)), nn.Dropout().eval(), 1

        def train(self, mode=True):
            self.weight.data += -0.9 if mode else 0.9
            self.shift = int(mode)
            return super().train(mode)

        def forward(self, x):
            return x * self.weight + self.shift

    module = Merging()
    assert compare(module, SAME)
    assert (module.training, module.frozen.training, module.shift) == (True, False, 1)
    assert module.weight == torch.tensor(0.1)


@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_padded_encoder_matches_its_export(requires_grad, tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)

    torch.manual_seed(0)
    module, x, padding = Encoder().eval(), torch.randn(2, 5, 8), np.arange(5) >= np.array([[5], [3]])
    path = tmp_path / "encoder.onnx"
    torch.onnx.export(module, (x, torch.tensor(padding)), path, input_names=["x", "padding"], dynamo=False)
    result = compare(module.requires_grad_(requires_grad), path, inputs={"x": x, "padding": padding})
    assert result and result.culprits.empty

"""A torch module against its export."""

import copy

import numpy as np
import onnx
import pytest

from onnxlab import OptionError, compare, examples

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = (
            nn.Conv2d(8, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
        )
        self.mix, self.shift = nn.Conv2d(8, 8, 1), 0.5

    def forward(self, x):
        y = self.mix(self.act(self.norm(self.conv(x))))
        y += torch.sin(x + self.shift)
        return self.act(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Conv2d(3, 8, 1), nn.Sequential(Block(), Block())
        self.twice, self.squash, self.head = nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 16)

    def forward(self, x):
        x = self.blocks(self.stem(x)).flatten(2).transpose(1, 2)
        return self.head(self.twice(self.squash(self.twice(x))))


def exported(module, folder, dynamo):
    path = folder / "net.onnx"
    torch.onnx.export(
        module, (torch.ones(2, 3, 6, 6),), path, input_names=["x"], dynamo=dynamo, verbose=False
    )
    return onnx.load(path)


def spoil(module, path):
    if path == "squash":
        module.squash = nn.Softsign()
    elif path == "blocks.1":
        module.blocks[1].shift = 2.0
    else:
        module.get_submodule(path).weight.data *= -1.3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("path", "dynamo"),
    [
        *(
            (path, False)
            for path in ("stem", "blocks.0.conv", "blocks.1", "blocks.1.mix", "twice", "squash", "head")
        ),
        ("blocks.1.conv", True),
    ],
)
def test_the_submodule_with_the_wrong_export_is_named(path, dynamo, tmp_path):
    module = Net().eval()
    spoil(wrong := copy.deepcopy(module), path)
    model = exported(wrong, tmp_path, dynamo)
    culprits = compare(module, model if dynamo else examples.scrambled(model)).culprits
    assert culprits.name_a.tolist() == [path]
    assert culprits.block[0] == path.replace(".conv", "/conv").replace(".mix", "/mix")


@pytest.mark.filterwarnings("ignore")
def test_a_right_export_has_layers_and_leaves_the_module_as_it_was(tmp_path):
    module = Net().eval()
    result = compare(module, exported(module, tmp_path, False))
    assert result and result.culprits.empty
    assert {"stem", "blocks.0.conv", "blocks.1.mix", "squash", "head"} <= set(result.layers.name_a)
    assert result.layers.name_a.tolist().count("twice") == 2
    np.testing.assert_allclose(*result.tensors("blocks.0.mix"), atol=1e-5)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())
    with pytest.raises(OptionError, match="two ONNX graphs"):
        result.impact()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("node", "op", "path"),
    [("/0/self_attn/Softmax", "Hardmax", "0.self_attn"), ("/0/Add_1", "Sub", "0")],
)
def test_a_fault_in_or_before_an_attention_of_dozens_of_nodes(node, op, path, tmp_path):
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True) for _ in range(2))
    module, file = nn.Sequential(*layers, nn.Linear(16, 4)).eval(), tmp_path / "net.onnx"
    torch.onnx.export(module, (torch.ones(2, 5, 16),), file, input_names=["x"], dynamo=False)
    model = onnx.load(file)
    next(each for each in model.graph.node if each.name == node).op_type = op
    assert compare(module, model).culprits.name_a.tolist() == [path]

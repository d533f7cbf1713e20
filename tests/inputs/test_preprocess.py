import numpy as np
import PIL.Image
import pytest
from support import parse

from onnxlab import OptionError, compare, profile

TEXT = """g (float[N,3,4,6] image) => (y) <float[3] k = {{{}, 0, 0}}, int64[2] axes = {{2, 3}}>
    {{ m = ReduceMean<keepdims = 0>(image, axes) y = Add(m, k) }}"""
A, B = parse(TEXT.format(0)), parse(TEXT.format(0.2))
COLOURS = {"1.PNG": (255, 0, 0), "2.png": (100, 120, 0), "10.Bmp": (0, 0, 255), "more/a.png": (0, 255, 0)}


@pytest.fixture
def folder(tmp_path):
    for hidden in ("more", ".ipynb_checkpoints"):
        (tmp_path / hidden).mkdir()
    for name, colour in COLOURS.items():
        PIL.Image.new("RGB", (6, 4), colour).save(tmp_path / name)
    for name in (".DS_Store", "._1.PNG", ".ipynb_checkpoints/1.png", "labels.csv"):
        (tmp_path / name).write_text("no image")
    return tmp_path


def load(path):
    return np.float32(PIL.Image.open(path)).transpose(2, 0, 1) / 255


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_each_file_keeps_its_name(folder, batch_size):
    result = compare(A, B, inputs=folder, preprocess=load, batch_size=batch_size, require="top1 >= 0.9")
    assert ", ".join(result.samples.file) == ", ".join(COLOURS)
    assert len(result.samples) == (2 if batch_size == 3 else 4)
    assert result.flipped[["row", "file"]].to_numpy().tolist() == [[1, "2.png"]]
    assert "'2.png'" in result.reason and "'labels.csv'" in result.notes[0]


def test_any_items_go_through_preprocess_with_their_labels(folder):
    def labelled(item):
        return {"image": load(folder / item[0])[None], "label": item[1]}

    items = iter(zip(COLOURS, [0, 1, 2, 1], strict=True))
    result = compare(A, B, inputs=items, preprocess=labelled, labels="label", batch_size=2)
    assert result.scores["mean"].tolist() == [1, 0.75] and "file" not in result.samples
    assert profile(A, B, inputs=folder, preprocess=load, runs=1).reason


def test_the_file_that_fails_is_named(folder):
    (folder / "3.jpg").write_text("no image")
    with pytest.raises(OptionError, match=r"preprocess failed on '3.jpg'"):
        compare(A, B, inputs=folder, preprocess=load)
    PIL.Image.new("RGB", (5, 5)).save(folder / "3.jpg")
    with pytest.raises(OptionError, match=r"got the shape.*'3.jpg'"):
        compare(A, B, inputs=folder, preprocess=load)
    with pytest.raises(OptionError, match=r"returned NoneType for '1.PNG'"):
        compare(A, B, inputs=folder, preprocess=lambda path: None)


def test_without_preprocess_the_error_shows_one_that_works(folder):
    with pytest.raises(OptionError, match="preprocess=") as caught:
        compare(A, B, inputs=folder)
    lines, names = str(caught.value).split("\n\n")[1], {"PIL": PIL, "numpy": np}
    exec(lines, names)
    assert len(lines.splitlines()) == 3 and compare(A, A, inputs=folder, preprocess=names["preprocess"])

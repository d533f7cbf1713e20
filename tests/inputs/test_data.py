import io

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from support import parse

from onnxlab import OptionError, compare

ONE = parse("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
TWO = parse("""g (float[N,3] input_values, int64[N,3] attention_mask) => (float[N,3] y)
    { m = Cast<to = 1>(attention_mask) y = Mul(input_values, m) }""")
ROWS = np.arange(30, dtype=np.float32).reshape(10, 3)
MASK = np.ones((10, 3), np.int64)
NAMED = {"input_values": ROWS, "attention_mask": MASK}


def fed(model, inputs, name="x", **options):
    """All the rows that one input was fed, and how many were in each sample."""
    result = compare(model, model, inputs=inputs, **options)
    batches = [result.feed(number)[name] for number in result.samples["sample"]]
    return np.concatenate(batches).tolist(), [len(batch) for batch in batches]


def test_batch_size_cuts_arrays_into_samples():
    assert fed(TWO, NAMED, "input_values", batch_size=4) == (ROWS.tolist(), [4, 4, 2])
    assert fed(TWO, [NAMED, NAMED], "input_values", batch_size=8)[1] == [8, 2, 8, 2]
    assert fed(TWO, NAMED, "input_values", batch_size=1, samples=2)[1] == [1, 1]


def test_what_has_no_rows_is_repeated():
    model = parse("g (float[N,3] x, float gain, float[3] bias) => (y) { m = Mul(x, gain) y = Add(m, bias) }")
    result = compare(model, model, inputs={"x": ROWS, "gain": 2, "bias": [1, 2, 3]}, batch_size=5)
    assert result.feed(1)["bias"].tolist() == [1, 2, 3] and result.feed(1)["gain"] == 2


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("order", ["C", "F"])
def test_one_input_needs_no_name(tmp_path, batch_size, order):
    rows = np.asarray(ROWS, order=order)
    np.save(tmp_path / "rows.npy", rows)
    np.savez(tmp_path / "rows.npz", rows)
    np.savez_compressed(tmp_path / "small.npz", rows)
    for inputs in (rows, *tmp_path.iterdir(), pd.DataFrame(rows), np.load(tmp_path / "rows.npz")):
        assert fed(ONE, inputs, batch_size=batch_size) == (ROWS.tolist(), [4, 4, 2] if batch_size else [10])
    assert fed(ONE, iter([ROWS[:4], ROWS[4:]]))[1] == [4, 6]


def test_a_folder_is_read_in_the_order_of_its_numbers(tmp_path):
    for number in range(10):
        np.savez(
            tmp_path / f"{number + 5}.npz",
            **{name: rows[number : number + 1] for name, rows in NAMED.items()},
        )
    (tmp_path / "._5.npz").write_text("what macOS leaves")
    assert fed(TWO, tmp_path, "input_values") == (ROWS.tolist(), [1] * 10)


def test_a_folder_may_hold_a_file_for_each_sample_or_for_each_input(tmp_path):
    for name, rows in NAMED.items():
        np.save(tmp_path / name, rows)
    assert fed(TWO, tmp_path, "input_values", batch_size=5) == (ROWS.tolist(), [5, 5])
    assert fed(ONE, tmp_path)[1] == [10, 10]


def test_a_data_frame_has_a_column_for_each_input():
    model = parse("""g (float[N,1] age, string[N,1] town, int64[N] kids) => (y, z, w)
        { y = Neg(age) z = Identity(town) w = Neg(kids) }""")
    table = pd.DataFrame(
        {"town": ["a", "b", "c"], "age": pd.array([30, None, 5]), "kids": [0, 1, 2], "id": 7}
    )
    result = compare(model, model, inputs=table.set_axis([9, 8, 7]), batch_size=2)
    feed = result.feed(0)
    assert feed["town"].tolist() == [["a"], ["b"]] and feed["kids"].tolist() == [0, 1]
    assert feed["age"][0] == 30 and np.isnan(feed["age"][1]) and any("'id'" in note for note in result.notes)


def test_a_data_loader_gives_dicts_or_tuples():
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    rows = torch.from_numpy(ROWS).requires_grad_()
    pairs = data.DataLoader(data.TensorDataset(rows.bfloat16(), torch.full((10,), 2)), batch_size=4)
    assert fed(ONE, pairs) == (ROWS.tolist(), [4, 4, 2])
    assert compare(ONE, ONE, inputs=pairs, labels="label").scores["mean"].tolist() == [1, 1]
    dicts = data.DataLoader([{"input_values": row, "attention_mask": MASK[0]} for row in ROWS], batch_size=5)
    assert fed(TWO, dicts, "input_values") == (ROWS.tolist(), [5, 5])


def test_a_hugging_face_data_set_and_a_tokenizers_output():
    datasets, transformers = pytest.importorskip("datasets"), pytest.importorskip("transformers")
    lists = {name: rows.tolist() for name, rows in NAMED.items()}
    data = datasets.Dataset.from_dict({**lists, "text": ["words"] * 10, "label": [2] * 10})
    for form in (data, data.with_format("numpy"), data.to_iterable_dataset()):
        assert fed(TWO, form, "input_values", batch_size=4, labels="label") == (ROWS.tolist(), [4, 4, 2])
    assert fed(TWO, data, "input_values")[1] == [1] * 10
    encoded = transformers.BatchEncoding({**lists, "token_type_ids": MASK.tolist()})
    assert fed(TWO, encoded, "input_values", batch_size=5) == (ROWS.tolist(), [5, 5])


def test_a_bfloat16_file_loads(tmp_path):
    np.savez(tmp_path / "x.npz", x=ROWS.astype(ml_dtypes.bfloat16))
    narrow = parse("g (bfloat16[N,3] x) => (y) { y = Cast<to = 1>(x) }")
    for model in (narrow, ONE):
        assert fed(model, tmp_path / "x.npz", batch_size=5)[0] == ROWS.tolist()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("batch_size", [None, 100])
def test_a_damaged_file_gets_our_own_error(tmp_path, save, batch_size):
    save(buffer := io.BytesIO(), np.random.default_rng(0).random((500, 3)))
    whole, path = buffer.getvalue(), tmp_path / "x.npz"
    damaged = [b"", whole[:40], whole[:-100], whole[:12] + bytes(90) + whole[102:]]
    for content in damaged + ([whole[:999] + bytes(99) + whole[1098:]] if save is not np.save else []):
        path.write_bytes(content)
        with pytest.raises(OptionError, match="Cannot read inputs from"):
            compare(ONE, ONE, inputs=path, batch_size=batch_size)


FIXED = parse("g (float[1,3] x) => (y) { y = Relu(x) }")
HALF = parse("g (float16[N,3] x) => (y) { y = Relu(x) }")


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (HALF, HALF, {"inputs": ROWS * 1e5}, "expects float16.*got 100000.*ends at 65504"),
        (ONE, HALF, {"inputs": ROWS * 1e5}, "B's input 'x' expects float16"),
        (TWO, TWO, {"inputs": ROWS}, "without a name"),
        (
            TWO,
            TWO,
            {"inputs": {"input_values": ROWS, "atention_mask": MASK}},
            "Did you mean 'attention_mask'",
        ),
        (TWO, TWO, {"inputs": {"input_values": ROWS, "mask": MASK}}, "Did you mean 'attention_mask'"),
        (
            TWO,
            TWO,
            {"inputs": {**NAMED, "input_values": ROWS[:3]}, "batch_size": 2},
            "has 3 rows.*has 10 rows",
        ),
        (ONE, ONE, {"inputs": {"x": [[1, 2, 3], [1]]}}, "unequal length"),
        (FIXED, FIXED, {"inputs": ROWS}, "got the shape 10×3. Give batch_size=1"),
        (ONE, ONE, {"batch_size": 2}, "there are none"),
        (ONE, ONE, {"inputs": ROWS, "batch_size": 0}, "batch_size is 0"),
        (ONE, ONE, {"inputs": ROWS[:0], "batch_size": 2}, "no sample"),
        (ONE, ONE, {"inputs": {"x": ROWS}, "labels": "y"}, "labels names 'y', but the data has 'x'"),
        (ONE, ONE, {"inputs": {"x": ROWS, "y": [1]}, "labels": "y"}, "one label for each row"),
    ],
)
def test_data_that_does_not_fit_is_refused(a, b, options, message):
    with pytest.raises(OptionError, match=message):
        compare(a, b, **options)

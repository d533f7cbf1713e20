import onnx
from support import parse

from onnxlab.widgets.variants import VariantsView


def test_a_click_on_a_row_opens_that_pair_without_running_it_again(tmp_path):
    for op in ("Relu", "Abs"):
        onnx.save(parse(f"g (float[N,3] x) => (y) {{ y = {op}(x) }}"), tmp_path / f"{op}.onnx")
    relu, others = tmp_path / "Relu.onnx", [tmp_path / name for name in ("Relu.onnx", "Abs.onnx", "no.onnx")]
    view = VariantsView(relu, others, synchronous=True, samples=2)
    assert view.explorer is None and "1 of 3 variants matches" in view.snapshot()
    view._table._receive({"row": 1})
    assert view.explorer.comparison is view.variants["Abs.onnx"] and "Mismatch" in view.snapshot()
    view._table._receive({"row": 2})
    assert view.explorer is None and "Not opened" in view._about_row.value
    view.close()

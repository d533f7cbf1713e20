import re
import threading

import ipywidgets as w
import pytest
from widgets.handling import boxes, click_box, control, of_type, open_tab, rows, send, text, the_map, words

import onnxlab
from onnxlab import examples, explore
from onnxlab.widgets.common.picture import Drawing


@pytest.fixture(scope="module")
def pair():
    model = examples.transformer()
    return model, examples.quantized(model)


def test_a_repair_from_its_target_to_two_saved_models(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    view = explore(*pair, samples=2)
    target = view.comparison.outputs.rel_l2.max() / 2
    open_tab(view, "Repair")
    control(view, "target").value = str(target)
    control(view, "Repair").click()
    assert "meets the target" in next(each for each in of_type(view, Drawing) if each.fixed).value
    assert "✓ Repaired" in text(view) and f"max_rel_l2={target}" in words(view.snapshot())
    control(view, "Save").click()
    assert onnxlab.compare(pair[0], "main_graph_repaired.onnx", samples=2, max_rel_l2=target)

    send(next(each for each in of_type(view, Drawing) if each.fixed), key="0", side="both")
    assert "Mismatch With 0 pieces changed" in text(view)
    control(view, "path").value = "first.onnx"
    control(view, "Save").click()
    assert "does not meet the target" in text(view) and onnxlab.compare(pair[1], "first.onnx", samples=1)


def test_a_wrong_target_is_refused(pair):
    view = explore(*pair, samples=1)
    open_tab(view, "Repair")
    control(view, "target").value = "better"
    control(view, "Repair").click()
    assert "Not repaired" in text(view) and "better" in text(view) and not control(view, "Repair").disabled


def test_a_stopped_repair_keeps_the_best_so_far(pair):
    view = explore(*pair, samples=1, synchronous=False)
    open_tab(view, "Repair")
    growing, stopped = threading.Event(), threading.Event()
    chart = next(each for each in of_type(view, w.Tab)[0].children[-2].children if isinstance(each, Drawing))
    chart.observe(lambda change: change.new and (growing.set(), stopped.wait(60)), "value")
    control(view, "Repair").click()
    assert growing.wait(60)
    control(view, "Stop here").click()
    stopped.set()
    assert view.comparison is not None and "best so far" in text(view) and "changed:" in text(view)
    view.close()


def test_speed_keeps_to_the_block_that_was_opened_before(pair):
    view = explore(*pair, samples=1)
    click_box(the_map(view), "layer ×2")
    table = open_tab(view, "Speed")
    assert rows(table) and all(row.startswith("encoder") for row in rows(table))
    assert re.search(r"file_bytes .* \d{3},\d{3} ", text(view))


def test_speed_by_block_in_the_table_and_on_the_map(pair):
    view = explore(*pair, samples=1)
    table = open_tab(view, "Speed")
    assert "median_ms" in text(view) and "onnxlab.profile(" in words(view.snapshot())
    control(view, "colour").value = "time"
    assert any(" ms → " in label for label in boxes(the_map(view)).values())
    row, block = next((n, row.split()[0]) for n, row in enumerate(rows(table)) if row.startswith("encoder"))
    send(table, row=row)
    assert block.endswith(the_map(view).caption) and all(row.startswith(block) for row in rows(table))

"""Double clicks, small screens, busy and dead kernels."""

import re

import onnx
import pytest
from playwright.sync_api import expect
from support import parse

from browser.driver import KERNEL_IS_IDLE, PATIENCE, button, drag, live, node, saved, slider, type_into

FAULTY = "view = %onnxdiff $small $faulty"
SLOW = "gate.clear()\nview = onnxlab.explore(small, faulty, metrics={'slow': slow})\nview"


@pytest.fixture
def lab(lab):
    lab.page.set_viewport_size({"width": 1366, "height": 768})
    return lab


def banner(view):
    return view.locator(".onnxlab-result").first


def test_a_typed_value_is_taken_or_refused(lab):
    output = lab.run(FAULTY)
    view = live(output)
    type_into(view.get_by_label("batch"), "2")
    expect(saved(output)).to_contain_text("dims={'batch': 2}")
    type_into(view.get_by_label("batch"), "-1")
    expect(view).to_contain_text("batch cannot be '-1'")
    expect(view.get_by_label("batch")).to_have_value("2")
    for name, text in (("max_rel_l2", "0.01"), ("seed", "1234")):
        type_into(slider(view, name).locator(".widget-readout"), text)
        expect(saved(output)).to_contain_text(f"{name}={text}")
    expect(slider(view, "seed").locator(".widget-readout")).to_have_text("1234")
    view.get_by_label("batch").press("ArrowUp")
    expect(saved(output)).to_contain_text("dims={'batch': 3}")
    expect(view.get_by_label("batch")).to_have_value("3")


def test_a_click_brings_its_node_on_screen_with_the_other_side(lab):
    steps = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(40))
    onnx.save(parse(f"g (float[2] t0) => (float[2] t40) {{ {steps} }}"), lab.folder / "long.onnx")
    onnx.save(parse("g (float[2] t0) => (float[2] t40) { t40 = Cos(t0) }"), lab.folder / "fused.onnx")
    view = live(lab.run("%onnxdiff long.onnx fused.onnx"))
    view.get_by_role("tab", name="Nodes").click()
    view.locator(".onnxlab-filter:visible input[type=text]").fill("t2")
    table = view.locator(".widget-tab .onnxlab-table:visible")
    expect(table).to_contain_text("of 11")
    table.locator("tr").last.press("Enter")
    expect(view.locator(".onnxlab-details")).to_contain_text("t26")
    for shown in (
        view.locator(".onnxlab-canvas .selected"),
        view.locator(".onnxlab-map .selected"),
        node(view, "Cos"),
    ):
        expect(shown).to_be_in_viewport(ratio=0.9)
    expect(table.locator("tr").last).to_be_focused()

    node(view, "Cos").click()
    lab.page.keyboard.type("dd")
    lab.page.mouse.move(5, 5)
    lab.page.keyboard.type("dd")
    expect(view.locator(".onnxlab-details")).to_contain_text("Cos")
    view.locator(".onnxlab-head").click()
    lab.page.keyboard.type("dd")
    assert lab.ask("1") and lab.page.locator(".onnxlab").count() == 1


@pytest.mark.parametrize("theme", ["Dark", "Light"])
def test_the_map_and_the_tables_in_a_narrow_window(lab, theme):
    lab.page.set_viewport_size({"width": 900, "height": 1200})
    lab.theme(theme)
    view = live(lab.run("%onnxdiff $a $b"))
    assert view.locator(".lm-TabBar-tabLabel").evaluate_all(
        "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    )
    view.get_by_role("tab", name="Nodes").click()
    scroller = view.locator(".widget-tab .onnxlab-table:visible > div > div")
    scroller.locator("th", has_text="name_b").click()
    expect(scroller.locator("th[aria-sort]")).to_be_in_viewport()

    crumbs = view.locator(".onnxlab-map .onnxlab-caption")
    node(view, "encoder/layer ×2", ".onnxlab-map").dblclick()
    expect(crumbs).to_have_text("modelencoder/layer ×2")
    node(view, "encoder/layer.1", ".onnxlab-map").click()
    expect(view).to_contain_text("only what is in encoder/layer.1")
    expect(scroller).not_to_contain_text("/embeddings/")
    view.get_by_label("find").fill("word_embeddings")
    view.locator(".onnxlab-viewer tr", has_text="Gather").first.click()
    expect(button(view, "Show all")).to_be_hidden()  # The map has left the block, so the tables do too.
    button(view, "Overview").click()
    expect(crumbs).to_have_text("model")
    view.get_by_label("colour").select_option("own error")
    expect(view.locator(".onnxlab-map .node", has_text="layer")).to_contain_text([re.compile(r"0\.\d+$")])
    assert view.evaluate("view => view.scrollWidth <= view.clientWidth")


def test_double_clicks_apply_once_and_replace_nothing(lab):
    (target := lab.folder / "main_graph_rewritten.onnx").write_text("precious")
    view = live(lab.run("%%onnxmatch $small\ny = Sigmoid(x)\n=>\nn = Neg(x)\ny = Sigmoid(n)"))
    button(view, "Apply").dblclick(delay=60)
    expect(view).to_contain_text("Overall")
    button(view, "Save").dblclick()
    expect(view.get_by_text("Press Replace")).to_be_in_viewport()
    assert lab.ask("1") and target.read_text() == "precious"
    button(view, "Replace").dblclick()
    expect(view).to_contain_text("with 1 rule applied.")
    assert sum(node.op_type == "Neg" for node in onnx.load(target).graph.node) == 13


def test_the_pattern_box_completes_underlines_and_undoes(lab):
    view = live(lab.run("p = onnxlab.PatternLab(small)\np"))
    box, offers, keys = view.locator("textarea"), view.locator("li[role=option]"), lab.page.keyboard
    box.press_sequentially("gate = S")
    expect(offers.first).to_have_text("Sigmoid13")
    keys.press("Tab")
    keys.type("(x)\ny = Concat<a")
    expect(offers).to_have_text(["axisattribute"])
    keys.press("Enter")
    keys.type("=1>(g")
    offers.filter(has_text="gate").click()
    expect(box).to_have_value(typed := "gate = Sigmoid(x)\ny = Concat<axis=1>(gate")
    expect(view.locator(".onnxlab-assistant [data-kind=operator]")).to_have_text(["Sigmoid", "Concat"])
    expect(view.locator(".onnxlab-assistant pre > div").nth(1).locator(".onnxlab-wrong")).to_have_count(1)
    keys.press("Control+z")
    expect(box).not_to_have_value(typed)
    lab.wait_until(f"p.text == {box.input_value()!r}")
    keys.press("Control+Shift+z")
    expect(box).to_have_value(typed)
    lab.wait_until(f"p.text == {typed!r}")

    view.get_by_label("starter").select_option(index=1)
    expect(box).not_to_have_value(typed)
    box.press("Control+z")
    expect(box).to_have_value(typed)


def test_a_slow_run_survives_stop_and_can_be_cancelled(lab):
    view = live(lab.run(SLOW))
    slider(view, "seed").locator(".noUi-handle").press(
        "ArrowRight"
    )  # A drag's last move could follow Cancel.
    expect(button(view, "Cancel")).to_be_visible()
    expect(banner(view)).to_have_css("opacity", "0.4")
    view.get_by_role("tab", name="Weights").click()
    expect(view.locator(".widget-tab .onnxlab-table:visible")).to_contain_text("changed")
    button(view, "Cancel").click()
    button(view, "Resume").click()
    expect(button(view, "Cancel")).to_be_visible()

    waiting = lab.run("print('waiting', flush=True)\nview.comparison", wait=False)
    expect(waiting).to_contain_text("waiting")
    lab.kernel("interrupt")
    expect(waiting).to_contain_text("KeyboardInterrupt")
    assert lab.ask("gate.set() or view.comparison.verdict") == "mismatch"
    view.scroll_into_view_if_needed()
    expect(banner(view)).to_have_css("opacity", "1")
    expect(view).not_to_contain_text("Error")


def test_from_a_sample_to_a_repaired_file_and_its_speed(lab):
    view = live(lab.run("onnxlab.explore(small, faulty, samples=6)"))
    view.get_by_role("tab", name="Outputs").click()
    view.locator(".onnxlab-chart:visible .node[data-key='4']").click()
    expect(view).to_contain_text("culprits on sample 4")
    button(view, "Plot its values").click()
    expect(view.locator("img[alt^='The values']")).to_be_visible()
    view.get_by_role("tab", name="Repair").click()
    button(view, "Repair").click()
    expect(view).to_contain_text("Restoring 1 piece")
    button(view, "Save").click()
    expect(view).to_contain_text("Saved as main_graph_repaired.onnx.")
    view.get_by_role("tab", name="Speed").click()
    expect(view).to_contain_text("median_ms")


def test_a_rejected_option_leaves_the_console_clean(lab):
    expect(lab.run("%onnxdiff $small $faulty --dim nothing=1")).to_contain_text("UsageError")
    live(lab.run(FAULTY))
    assert not lab.errors


def test_notebook_7_gives_a_view_its_height(lab):
    lab.page.evaluate(
        "text => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(text)", FAULTY
    )
    lab.save()
    with lab.page.context.browser.new_context() as context:
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.goto(lab.url.replace("/lab?", f"/notebooks/{lab.path.name}?"))
        page.wait_for_function(KERNEL_IS_IDLE)
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => {})")
        area = page.locator(".jp-Cell-outputArea", has=page.locator(".onnxlab"))
        view = live(area)
        area.evaluate("area => area.closest('.jp-Cell').classList.add('jp-mod-outputsScrolled')")
        assert area.bounding_box()["height"] >= view.bounding_box()["height"] > 700
        drag(view, "max_rel_l2", 1)
        expect(view).to_contain_text("✓ Match")


@pytest.mark.parametrize("end", ["restart", "shutdown"])
def test_the_snapshot_takes_over_from_a_kernel_that_is_gone(lab, end):
    output = lab.run(FAULTY)
    view = live(output)
    if end == "restart":
        lab.kernel("restart")
    else:
        lab.command("kernelmenu:shutdown")
    expect(saved(output)).to_be_visible()
    expect(view).to_be_hidden()
    expect(output.locator(".jupyter-widgets-disconnected:visible")).to_have_count(0)

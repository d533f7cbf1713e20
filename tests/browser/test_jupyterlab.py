"""The views as a person uses them: in real JupyterLab, with mouse and keyboard."""

import re
import shutil

import nbformat
import onnx
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect
from support import parse

import onnxlab
from browser.driver import PATIENCE, button, drag, live, node, saved, slider

RULE = "s = Sigmoid(x)\ny = Mul(x, s)\n=>\ny = Relu(x)"
FAULTY = "x = %onnxdiff $small $faulty"


def test_minilm_from_the_magic_to_a_flipped_verdict(minilm, lab):
    for form, name in (("float", "model.onnx"), ("quantized", "model_quantized.onnx")):
        shutil.copy(minilm(form), lab.folder / name)
    output = lab.run("%onnxdiff model.onnx model_quantized.onnx")
    view = live(output)
    for part in ("Difference detected", "Mismatch", "total_a", "last_hidden_state", "MatMul → Dynamic"):
        expect(view).to_contain_text(part)
    expect(node(view, "MatMulInteger")).to_be_visible()
    expect(saved(output)).to_be_hidden()

    figures = view.locator(".onnxlab-outputs tr", has_text="last_hidden_state")
    before = figures.text_content()
    drag(view, "seed", 0.4)
    expect(figures).not_to_have_text(before)
    drag(view, "atol", 1)
    expect(view).to_contain_text("✓ Match")
    expect(view).not_to_contain_text("Mismatch")


def test_each_control_changes_its_own_view_alone(lab):
    view, other = live(lab.run(FAULTY)), lab.run("y = %onnxdiff $small $faulty --atol 0.003")
    untouched = live(other).locator(".onnxlab-result, .onnxlab-controls")
    first = untouched.all_text_contents()
    for name in ("atol", "rtol", "max_rel_l2"):
        drag(view, name, 1)
        expect(view).to_contain_text("✓ Match")
        button(view, "Reset").click()
        expect(view).to_contain_text("✗ Mismatch")
    slider(view, "seed").locator(".noUi-handle").press("ArrowRight")
    view.get_by_label("batch").fill("5")
    view.get_by_label("batch").press("Enter")
    expect(view).to_contain_text("batch=5")
    view.get_by_label("optimization").select_option("basic")
    view.get_by_label("fill").select_option("ones")
    call = "seed=1, dims={'batch': 5}, fill='ones', runtime_b=onnxlab.Runtime(optimization='basic'))"
    expect(saved(lab.cell(1))).to_contain_text(call)
    assert untouched.all_text_contents() == first
    assert "atol=0.003 " in lab.ask("y.comparison.reason")  # the slider has no notch there

    lab.run("x.close()")
    expect(saved(lab.cell(1))).to_be_visible()
    expect(saved(other)).to_be_hidden()


def test_tables_and_the_graph(lab):
    view = live(lab.run("onnxlab.explore(a, b)"))
    canvas = view.locator(".onnxlab-canvas").first
    caption, svg = canvas.locator(".onnxlab-caption"), canvas.locator("svg")
    button(view, "Overview").click()
    expect(caption).to_be_hidden()
    button(view, "Next ›").click()
    expect(caption).to_contain_text("Region 0:")

    button(canvas, "Zoom in").click()
    zoomed = svg.bounding_box()
    node(view, "Cast").hover()
    lab.page.mouse.down()
    lab.page.mouse.move(zoomed["x"] + zoomed["width"] / 2, zoomed["y"] + zoomed["height"] / 2, steps=3)
    lab.page.mouse.up()
    assert svg.bounding_box()["x"] != zoomed["x"] and svg.bounding_box()["width"] == pytest.approx(
        zoomed["width"]
    )
    button(canvas, "Fit the whole picture").click()
    assert svg.bounding_box()["width"] < zoomed["width"]
    expect(view.locator(".onnxlab-details")).to_be_hidden()  # a drag is no click
    node(view, "MatMulInteger").click()
    expect(view.locator(".onnxlab-details")).to_contain_text(
        re.compile("culprit.*operatorMatMulMatMulInteger")
    )

    view.get_by_role("tab", name="Culprits").click()
    expect(view.get_by_alt_text("Error by depth")).to_be_visible()
    table = view.locator(".widget-tab .onnxlab-table:visible")
    table.locator("tr").nth(2).click()
    expect(view.locator(".onnxlab-details")).to_contain_text(table.locator("td").nth(0).inner_text()[:8])
    expect(table.locator("tr").nth(2)).to_have_attribute("aria-selected", "true")

    view.get_by_role("tab", name="Nodes").click()
    button(table, "Next page").click()
    expect(table).to_contain_text("9–16 of")
    table.locator("th", has_text="op_b").click()
    expect(table.locator("tr").nth(1)).to_contain_text("Add")
    view.locator(".onnxlab-filter:visible input").fill("softmax")
    expect(table.locator("tr")).to_have_count(3)

    button(view, "Open as pattern").click()
    expect(view.locator("textarea")).to_have_value(re.compile(r"MatMul\("))
    expect(view.locator(".onnxlab")).to_contain_text(re.compile(r"\d+ matches"))


def test_a_pattern_from_typing_to_a_saved_model(lab):
    view = live(lab.run("p = onnxlab.PatternLab(small)\np"))
    editor = view.locator("textarea")
    editor.press_sequentially("s = Sigmoid(x)\ny = Mul(x, s)")
    expect(view).to_contain_text("11 matches")
    lab.page.keyboard.type("\n=>\ny = Relu(")
    expect(view).to_contain_text("Pattern error")
    expect(view).to_contain_text("11 matches")
    lab.page.keyboard.type("x)")
    expect(view).to_contain_text("✗ Mismatch")
    expect(editor).to_be_focused()
    expect(editor).to_have_value(RULE)
    expect(node(view, "Relu")).to_be_visible()
    drag(view, "atol", 1)
    drag(view, "rtol", 1)
    expect(view).to_contain_text("✓ Match")

    count = "sum(node.op_type == 'Relu' for node in p.graph.nodes)"
    button(view, "Apply").click()
    expect(view).to_contain_text("1 rule applied")
    assert lab.ask(count) == 11
    button(view, "Save").click()
    expect(view).to_contain_text("Saved as")
    expected = onnxlab.rewrite(onnxlab.examples.yolo(), RULE).graph
    assert onnxlab.diff(lab.folder / "main_graph_rewritten.onnx", expected).same_graph
    button(view, "Undo").click()
    expect(view).to_contain_text("Undone")
    assert lab.ask(f"len(p.matches), {count}") == (11, 0)

    view.get_by_label("find").fill("maxpool")
    view.locator("tr", has_text="MaxPool").first.click()
    expect(view).to_contain_text("1 node selected")
    node(view, "Concat").click()
    expect(view).to_contain_text("2 nodes selected")
    button(view, "Use as pattern").click()
    expect(editor).to_have_value(re.compile(r"MaxPool<.*\n.*Concat<"))
    view.get_by_label("starter").select_option("Attention")
    expect(view).to_contain_text("0 matches")


def test_the_last_state_reaches_every_reader(lab):
    view = live(lab.run(FAULTY))
    drag(view, "max_rel_l2", 1)
    editor = live(lab.run("%%onnxmatch $small\ny = Conv(...)")).locator("textarea")
    editor.fill(RULE)
    expect(saved(lab.cell(1))).to_contain_text("max_rel_l2=100")
    expect(saved(lab.cell(2))).to_contain_text("Mismatch")
    notebook = lab.save()

    def check(page):
        snapshots = page.locator(".onnxlab-snapshot:visible")
        expect(snapshots).to_contain_text(["✓ Match", "11 matches"])
        for index in range(2):
            assert (
                snapshots.nth(index)
                .locator("img")
                .first.evaluate("img => img.decode().then(() => img.width)")
            )
            expect(snapshots.nth(index).locator("table").first).to_be_visible()
        assert not re.search("model not found|Loading widget", page.locator("body").inner_text())

    # After a reload the views are live again, but the snapshots no longer follow them.
    lab.forget_runs()
    button(view, "Reset").click()
    warning = view.locator(".onnxlab-warning")
    expect(warning).to_contain_text("would keep an older state")
    expect(warning).to_be_visible()
    expect(saved(lab.run(warning.locator("code").inner_text()))).to_contain_text("Mismatch")

    lab.open(lab.path)  # on a fresh kernel
    expect(lab.page.get_by_text("model not found").first).to_be_attached()
    check(lab.page)

    notebook.cells[0].source = "# someone else's copy, so not trusted"
    nbformat.write(notebook, untrusted := lab.folder / "untrusted.ipynb")
    lab.open(untrusted)
    check(lab.page)
    expect(lab.page.locator(".onnxlab-snapshot style")).to_have_count(0)

    (exported := lab.folder / "exported.html").write_text(
        HTMLExporter().from_notebook_node(notebook)[0], "utf-8"
    )
    with lab.page.context.browser.new_context(offline=True) as offline:
        offline.set_default_timeout(PATIENCE)
        (page := offline.new_page()).route(re.compile("^http"), lambda route: route.abort())
        page.goto(exported.as_uri())
        check(page)


def test_names_stay_text_in_a_narrow_dark_window(lab):
    names = ["<img src=x onerror=window.hit=1>", r"$\foo{$", "$x$"]
    for file, op in (("a.onnx", "Neg"), ("b.onnx", "Abs")):
        model = parse(f"g (float[n] x) => (float[n] y) {{ t = {op}(x) y = Exp(t) }}")
        first, second = model.graph.node
        first.name = first.output[0] = second.input[0] = names[0]
        second.name = second.output[0] = model.graph.output[0].name = names[1]
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = names[2]
        onnx.save(model, lab.folder / file)
    lab.page.set_viewport_size({"width": 900, "height": 1400})
    lab.theme("Dark")
    view = live(lab.run("%onnxdiff a.onnx b.onnx --layers"))
    button(view, "Open as pattern").click()
    expect(view).to_contain_text("1 match")
    expect(saved(lab.cell(1))).to_contain_text("1 match")
    for name in names:
        expect(view).to_contain_text(name)
    expect(view.locator(".onnxlab-free label").first).to_have_text(names[2])
    assert view.evaluate("view => view.scrollWidth <= view.clientWidth")
    assert (
        node(view, "Neg").locator("text").last.evaluate("text => getComputedStyle(text).fill")
        == "rgb(255, 255, 255)"
    )

    lab.save()
    lab.open(lab.path)
    for name in names:
        expect(saved(lab.cell(1))).to_contain_text(name)
    expect(lab.page.locator("mjx-container, img[src=x]")).to_have_count(0)
    assert lab.page.evaluate("window.hit") is None

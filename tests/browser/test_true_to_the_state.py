"""What a view shows belongs to the state that it is in, and every control leads somewhere."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from browser.driver import button, live, node, saved, slider, type_into

MODELS = """import numpy as np, onnx.parser
def tiny(body, shape="n,4"):
    head = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(f"{head} g (float[{shape}] x) => (y) {{ {body} }}")
relu, flipped = tiny("t = Exp(x) y = Relu(t)"), tiny("t = Exp(x) y = Neg(t)")
sample = [{"x": np.random.default_rng(n).normal(size=(n + 1, 4)).astype("f")} for n in range(8)]
def held(a, b):
    return slow(a, b) if hold.is_set() else 0
hold = threading.Event()
gate.clear()
"""


@pytest.fixture
def lab(lab):
    lab.page.set_viewport_size({"width": 1280, "height": 720})
    lab.run(MODELS)
    return lab


def open_tab(view, name):
    view.get_by_role("tab", name=name, exact=True).click()


def test_no_verdict_of_the_lab_outlives_its_state(lab):
    output = lab.run("p = onnxlab.PatternLab(relu, metrics={'held': held}, samples=1)\np")
    view = live(output)
    box = view.locator("textarea")
    box.press_sequentially("y = Relu(x)\n=>\ny = x\n")
    expect(box).to_have_value("y = Relu(x)\n=>\ny = x\n")
    button(view, "Apply").click()
    expect(saved(output)).to_contain_text(re.compile("Overall.*✓ Match"))

    lab.ask("hold.set() or 1")
    box.fill("y = Exp(x)\n=>\ny = Sin(x)")
    expect(view).to_contain_text("Preview")
    button(view, "Apply").click()
    expect(button(view, "Cancel")).to_be_in_viewport()
    button(view, "Cancel").click()
    expect(button(view, "Resume")).to_be_in_viewport()
    lab.ask("p._saver.news.observe(lambda change: news.append(change.new), 'value') or (news := [])")
    view.get_by_label("path").press("Enter")
    for shown in (view, saved(output)):
        expect(shown).to_contain_text("with 2 rules applied. It was saved without a verdict.")
        expect(shown).not_to_contain_text("✓ Match")
    assert lab.ask("any('Saving' in each for each in news)")
    lab.ask("hold.clear() or 1")
    button(view, "Resume").click()
    expect(saved(output)).to_contain_text(re.compile("Overall.*✗ Mismatch"))

    view.get_by_label("starter").select_option("rules.gelu")
    expect(view).to_contain_text("of the closest of")
    assert view.locator(".onnxlab-bench .onnxlab-text pre").inner_text().count("\n") < 12
    gutter = "line => getComputedStyle(line, '::before').content"
    assert view.locator(".onnxlab-assistant pre > div").first.evaluate(gutter) == "counter(line)"


def test_an_error_is_on_screen_and_advice_names_the_controls(lab):
    chain = "tiny('a = Sin(x) b = Cos(a) y = Exp(b)')"
    view = live(lab.run(f"onnxlab.PatternLab({chain}, 'y = Exp(x)\\n=>\\ny = Sin(x)', samples=1)"))
    node(view, "Cos", ".onnxlab-map").click()
    for op, caption in (("Sin", "1 node"), ("Exp", "2 nodes"), ("Cos", "3 nodes")):
        expect(view).to_contain_text(f"{caption} selected")
        node(view, op, ".onnxlab-canvas").click()
    expect(view).to_contain_text("2 nodes selected")  # They are not connected.
    button(view, "Use as pattern").click()
    expect(view.locator(".onnxlab-top").get_by_text("Error")).to_be_in_viewport()

    fussy = "tiny('s = Constant<value_ints = [977, 4]>() y = Reshape(x, s)')"
    output = lab.run(f"onnxlab.explore({fussy}, {fussy})")
    expect(live(output)).to_contain_text("set sizes in their boxes")
    expect(saved(output)).to_contain_text("set sizes with dims=")


def test_the_explorer_follows_the_sample_and_its_data(lab):
    output = lab.run("view = onnxlab.explore(relu, flipped, inputs=sample, require='top1 >= 0.9')\nview")
    view = live(output)
    for idle in (slider(view, "seed"), slider(view, "atol"), view.locator(".widget-dropdown").first):
        expect(idle).to_have_class(re.compile("onnxlab-idle"))
    expect(view.get_by_label("optimization")).to_have_value("all, A too")
    worst = lab.ask("f'{view.comparison.samples.max_abs.max():.3g}'")
    expect(view.locator(".onnxlab-outputs")).to_contain_text(worst)
    open_tab(view, "Outputs")
    flips = view.locator(".widget-tab .onnxlab-table:visible").first
    button(flips, "Next page").click()
    expect(flips).to_contain_text("7–12 of 36")

    flips.locator("tr").nth(1).click()
    expect(view).to_contain_text("culprits on sample 3")
    expect(view.locator(".onnxlab-canvas")).to_contain_text("4×4")
    expect(saved(output)).to_contain_text("sample_ = onnxlab.compare(relu, flipped, inputs=comparison.feed(3")
    expect(saved(output)).not_to_contain_text(re.compile("least alike|on sample 0|[Cc]lick"))
    code = saved(output).locator("pre").last.text_content()
    expect(lab.run(f"{code}\nprint('kept', len(sample))")).to_contain_text("kept 8")
    button(view, "Reset").click()
    expect(view).to_contain_text("the least alike")
    expect(button(view, "Worst sample")).to_be_hidden()

    for number, focused in enumerate((node(view, "Neg"), view.locator(".widget-tab tr:visible").last)):
        lab.page.evaluate("n => jupyterapp.shell.currentWidget.model.setMetadata('mark', n)", number)
        focused.click()
        lab.page.keyboard.press("Control+s")
        lab.page.wait_for_function("!jupyterapp.shell.currentWidget.model.dirty")
        assert nbformat.read(lab.path, as_version=4).metadata["mark"] == number


def test_typed_values_and_the_verdicts_that_follow(lab):
    output = lab.run("view = onnxlab.explore(relu, tiny('y = Exp(x)'), samples=1)\nview")
    view = live(output)
    size = view.get_by_label("n", exact=True)
    type_into(size, "2.5")
    expect(view).to_contain_text("n cannot be '2.5'")
    for _ in range(6):
        size.press("ArrowUp")
    expect(saved(output)).to_contain_text("dims={'n': 8}")
    expect(size).to_have_value("8")
    type_into(atol := slider(view, "atol").locator(".widget-readout"), "0")
    expect(saved(output)).to_contain_text("atol=0")
    expect(atol).to_have_text("0")

    branch = "g () => (float[1] z) <float[1] w = {%s}> { z = Neg(w) }"
    choice = f"c = Constant<value = bool {{1}}>() y = If<then_branch = {branch}, else_branch = {branch}>(c)"
    view = live(lab.run(f"onnxlab.explore(tiny({choice % (1, 2)!r}), tiny({choice % (1, 3)!r}), run=False)"))
    open_tab(view, "Weights")
    expect(view.locator(".widget-tab .onnxlab-table:visible")).to_contain_text(
        re.compile("scope.*else_branch")
    )

    view = live(lab.run("onnxlab.explore(relu, tiny('y = Exp(x)', '2,4'))"))
    expect(view).to_contain_text(re.compile("! Match .*one model fixes"))

    view = live(lab.run("onnxlab.explore(relu, tiny('t = Exp(x) y = Transpose(t)'), layers=True)"))
    view.get_by_label("colour").select_option("own error")
    expect(view.locator(".onnxlab-map")).to_contain_text("differs outright")


def test_a_repair_outlasts_the_controls_and_can_always_start_again(lab):
    options = "metrics={'held': held}, samples=1, max_rel_l2=1e-3, runtime_b=onnxlab.Runtime('basic')"
    output = lab.run(f"view = onnxlab.explore(relu, flipped, {options})\nview")
    view, seed = live(output), slider(output, "seed").locator(".noUi-handle")
    lab.ask("hold.set() or 1")
    seed.press("ArrowRight")
    button(view, "Cancel").click()
    expect(saved(output)).to_contain_text("Unfinished")
    open_tab(view, "Repair")
    button(view, "Repair").click()
    button(view, "Stop here").click()
    expect(view).to_contain_text("Nothing had been tried yet")

    view.get_by_label("quantize anew").uncheck()
    type_into(view.get_by_label("target"), "cosine >= 0.99")
    expect(button(view, "Stop here")).to_be_visible()
    seed.press("ArrowRight")
    expect(button(view, "Cancel")).to_be_visible()
    lab.ask("hold.clear() or gate.set() or 1")
    expect(view).to_contain_text("Repaired Restoring 1 piece")
    expect(view).to_contain_text("Earlier settings")
    expect(view.locator(".onnxlab-chart:visible")).to_contain_text("cosine on the searched samples")
    call = re.compile(r"repair\(relu, flipped, seed=1((?!max_rel_l2).)*requantize=False\)")
    expect(saved(output)).to_contain_text(call)

    open_tab(view, "Speed")
    expect(view).to_contain_text("B ran at optimization “basic”")
    expect(view.get_by_text("A is not optimized.")).to_be_visible()

"""The checklist of one model, in real JupyterLab."""

from playwright.sync_api import expect

SETUP = """import onnx.parser
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
    g (float[batch,4] x) => (float[batch,4] y) <float gain = {300}>
    { [scale] h = Mul(x, gain) [square] s = Mul(h, h) [mix] y = Softmax<axis = 0>(s) }''')
"""


def test_a_click_on_a_finding_opens_its_comparison(lab):
    lab.run(SETUP)
    view = lab.run("x = %onnxdiff $model").locator(".onnxlab").first
    expect(view).to_contain_text("Fails batch")
    view.locator("tr", has_text="fails").first.click()
    expect(view).to_contain_text("✗ Mismatch")
    assert lab.ask("x.explorer.comparison is x.check['batch']")
    expect(view).to_contain_text("Next: Outputs")  # B is a function, so Culprits has nothing to show.
    expect(view.get_by_label("engine")).to_be_hidden()
    expect(lab.page.locator(".onnxlab-snapshot").last).to_contain_text("seed=0)['batch']")

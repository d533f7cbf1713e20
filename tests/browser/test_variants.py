"""Several variants, and a segmenter's picture, in real JupyterLab."""

from playwright.sync_api import expect

SETUP = """import numpy as np, onnx.parser
def segmenter(gain):
    return onnx.parser.parse_model(f'''<ir_version: 10, opset_import: ["": 21]>
        g (float[N,3,H,W] x) => (y) <float[3,3,1,1] w = {{{gain}, 0, 0, 0, 1, 0, 0, 0, 1}}>
        {{ y = Conv(x, w) }}''')
exact, near, far = segmenter(1), segmenter(1.01), segmenter(2)
images = np.random.default_rng(0).uniform(size=(6, 3, 8, 8)).repeat(4, 2).repeat(4, 3)
"""


def test_a_click_on_a_variant_opens_its_pair(lab):
    lab.run(SETUP)
    flags = '--inputs $images --batch-size 1 --require "iou >= 0.9"'
    view = lab.run(f"x = %onnxdiff $exact $near $far {flags}").locator(".onnxlab").first
    expect(view).to_contain_text("1 of 2 variants matches")
    view.locator("tr", has_text="far").first.click()
    expect(view).to_contain_text("✗ Mismatch")
    view.get_by_text("Outputs", exact=True).first.click()
    expect(view.get_by_alt_text("What both models made of the worst image")).to_be_visible()
    assert lab.ask("x.explorer.comparison is x.variants['far']")

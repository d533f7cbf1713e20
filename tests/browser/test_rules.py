"""From the Rules tab to a checked rewrite of another model, in real JupyterLab."""

from playwright.sync_api import expect

SETUP = """import onnxlab
from onnxlab import examples
a, other = examples.transformer(), examples.transformer(seed=1, layers=3)
b = onnxlab.rewrite(a, "y = Pow(x, 2)\\n=>\\ny = Mul(x, x)").graph
"""


def test_a_learnt_rule_opens_on_another_model(lab):
    lab.run(SETUP)
    view = lab.run("x = onnxlab.explore(a, b); x").locator(".onnxlab").first
    view.get_by_role("tab", name="Rules").click()
    expect(view).to_contain_text("y = Mul(x, x)")
    view.get_by_role("button", name="Open as rule").click()
    view.get_by_placeholder("another model's path or variable").fill("other")
    view.get_by_role("button", name="Try there").click()
    lab.wait_until("len(x.lab.matches) == 7")
    assert lab.ask("bool(x.lab.comparison)")

"""The explorer and the lab in Firefox, which Playwright cannot drive unless it is its own build."""

import shutil

import nbformat
import pytest
from selenium import webdriver
from selenium.common.exceptions import (
    StaleElementReferenceException,
    TimeoutException,
)
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from support import unavailable

from browser.driver import DEAF, KERNEL_IS_IDLE, PATIENCE

CELL = """%load_ext onnxlab
from onnxlab import examples
a = examples.transformer()
b = examples.quantized(a)
%onnxdiff $a $b"""

# WebDriver presses where an element was a moment ago. This lets a press through only if it is still there.
AIM = """
window.aim?.abort();
Object.assign(window, { aim: new AbortController(), hit: undefined });
const target = arguments[0];
target.scrollIntoView({ block: "nearest" });
for (const type of ["pointerdown", "mousedown", "pointerup", "mouseup", "click"]) {
  addEventListener(type, (event) => {
    window.hit ??= target.contains(event.target);
    if (!window.hit) event.preventDefault(), event.stopImmediatePropagation();
  }, { capture: true, signal: window.aim.signal });
}"""


@pytest.fixture
def firefox(jupyter):
    program, driver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not (program and driver):
        unavailable("Firefox or geckodriver is not on the PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    for argument in ("--headless", "--width=1300", "--height=2400"):
        options.add_argument(argument)
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(CELL)], metadata={"kernelspec": kernel}
        )
        nbformat.write(notebook, jupyter.folder / "one.ipynb")
        browser.get(jupyter.url.replace("/lab?", "/lab/workspaces/firefox/tree/one.ipynb?"))
        yield browser


def test_the_explorer_and_the_lab(firefox):
    passing = [StaleElementReferenceException]
    wait = WebDriverWait(firefox, PATIENCE / 1000, 0.1, ignored_exceptions=passing).until

    def find(selector, text=""):
        def first(_):
            found = firefox.find_elements(By.CSS_SELECTOR, selector)
            return next(
                (e for e in found if text in e.get_property("textContent") and e.is_displayed()), None
            )

        try:
            return wait(first)
        except TimeoutException:
            pytest.fail(f"no {selector} with {text!r} in:\n{firefox.find_element(By.TAG_NAME, 'body').text}")

    def click(selector, text=""):
        """With the pointer, since WebDriver's own click cannot find its way to a part of an SVG."""

        def lands(_):
            firefox.execute_script(AIM, element := find(selector, text))
            ActionChains(firefox, duration=0).click(element).perform()
            return firefox.execute_script("return window.hit")

        wait(lands)

    def wait_for_scripts():
        wait(lambda _: not any(each.is_displayed() for each in firefox.find_elements(By.CSS_SELECTOR, DEAF)))

    def type_over(*keys):
        ActionChains(firefox).key_down(Keys.CONTROL).send_keys("a").key_up(Keys.CONTROL).send_keys(
            *keys
        ).perform()

    wait(lambda _: firefox.execute_script(f"return {KERNEL_IS_IDLE}"))
    firefox.execute_script(
        "jupyterapp.shell.collapseLeft(); jupyterapp.commands.execute('notebook:run-all-cells')"
    )
    find(".onnxlab[tabindex]", "Mismatch")
    find(".onnxlab-map .node")
    wait_for_scripts()
    wait(lambda _: not firefox.find_element(By.CSS_SELECTOR, ".onnxlab-snapshot").is_displayed())

    click(".onnxlab-control-5 .widget-readout")
    type_over("0.9", Keys.ENTER)
    find(".onnxlab-result", "✓ Match")
    click(".onnxlab-map .node", "layer ×2")
    find(".onnxlab-map .onnxlab-caption button", "model")
    click(".onnxlab-canvas .node", "MatMulInteger")
    find(".onnxlab-details", "MatMulInteger")
    find(".onnxlab-details", "culprit")

    click("button", "Open as pattern")
    find(".onnxlab .onnxlab", "matches")
    box = find(".onnxlab-editor[data-assisted] textarea")
    click(".onnxlab .onnxlab .onnxlab-head")  # Typing after a click that missed must not reach Jupyter.
    ActionChains(firefox).send_keys("rdd").perform()
    click(".onnxlab textarea")
    type_over("y = Er")
    find("li[role=option]", "Erf")
    box.send_keys(Keys.TAB, "(x)\n=>\ny = Tanh(x)")
    find(".onnxlab .onnxlab", "2 matches would be replaced")
    wait(lambda _: find("button", "Apply").is_enabled())
    click("button", "Apply")
    find(".onnxlab .onnxlab", "Overall")
    assert box.get_property("value") == "y = Erf(x)\n=>\ny = Tanh(x)"

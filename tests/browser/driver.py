"""Real JupyterLab on loopback, in real Chromium. The browser tests and the screenshot script share this."""

import ast
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = int(
    os.getenv("BROWSER_PATIENCE", "120000")
)  # milliseconds; every wait is for a condition, so only a failure takes this long
_SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}
_UNUSED = ["@jupyterlab/debugger-extension", "@jupyterlab/lsp-extension"]  # They slow every kernel's start.
_NOTEBOOK = "jupyterapp.shell.currentWidget"
KERNEL_IS_IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
DEAF = ":is(.onnxlab-controls, .onnxlab-editor):not([data-assisted])"  # parts whose scripts have yet to start


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Server(NamedTuple):
    """A JupyterLab that is running."""

    url: str
    folder: Path  # of its notebooks


@contextmanager
def lab_at(jupyter, **page_options):
    """A `Lab` on that server."""
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium())
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 1400}} | page_options)
        page.set_default_timeout(PATIENCE)
        lab = Lab(page, jupyter.folder, jupyter.url)
        page.goto(jupyter.url)
        lab.wait_until_ready()
        yield lab
        browser.close()


@contextmanager
def server(home):
    """A `Server` on loopback, which keeps its files in `home` and reads no settings of the user's."""
    folders = {"JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"}
    (home / "work").mkdir(exist_ok=True)
    for plugin, settings in _SETTINGS.items():
        package, name = plugin.split(":")
        file = home / "JUPYTER_CONFIG_DIR/lab/user-settings" / package / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    (config := home / "JUPYTER_CONFIG_DIR/labconfig").mkdir()
    (config / "page_config.json").write_text(json.dumps({"disabledExtensions": dict.fromkeys(_UNUSED, True)}))
    token = secrets.token_hex()
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        f"--IdentityProvider.token=t{token}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    environment = os.environ | {name: str(home / name) for name in folders}
    with open(home / "server.log", "w") as log:
        process = subprocess.Popen(command, cwd=home / "work", env=environment, stdout=log, stderr=log)
    try:
        yield Server(f"http://127.0.0.1:{_port(home, process)}/lab?token=t{token}", home / "work")
    finally:
        process.terminate()
        process.wait(60)


def _port(home, server):
    deadline = time.monotonic() + PATIENCE / 1000
    while server.poll() is None and time.monotonic() < deadline:
        for file in (home / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return json.loads(text)["port"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'server.log').read_text()}")


class Lab:
    """One page, which shows one notebook at a time."""

    def __init__(self, page, folder, url):
        self.page, self.folder, self.url, self.path = page, folder, url, None
        self.errors = []
        self._numbers = count()
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())

    def wait_until_ready(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, a]) => jupyterapp.commands.execute(name, a).then(() => {})", [name, arguments]
        )

    def new(self):
        """Close what is open, and start an empty notebook on a new kernel."""
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(metadata={"kernelspec": kernel})
        nbformat.write(notebook, path := self.folder / f"notebook{next(self._numbers)}.ipynb")
        self.open(path)

    def open(self, path):
        """Close what is open, shut its kernel down, and open a notebook on a new one."""
        if self.path:
            self.page.evaluate(f"{_NOTEBOOK}.sessionContext.shutdown().then(() => {_NOTEBOOK}.dispose())")
        self.path = path
        self.command("docmanager:open", path=path.name)
        self.wait_for_kernel()

    def has_kernel(self):
        return self.page.evaluate(f"Boolean({_NOTEBOOK}?.sessionContext?.session?.kernel)")

    def wait_for_kernel(self):
        self.page.wait_for_function(KERNEL_IS_IDLE)

    def clear(self):
        """Leave one empty cell, and keep the kernel, which is slow to start."""
        self.page.evaluate(
            f"""() => {{
                const notebook = {_NOTEBOOK}.model.sharedModel;
                notebook.insertCell(0, {{ cell_type: "code", source: "" }});
                notebook.deleteCellRange(1, notebook.cells.length);
            }}"""
        )

    def forget_runs(self):
        """Cut the outputs off from the runs that made them, as reloading the page does.

        After a real reload on a busy machine, JupyterLab does not always bring its widgets back.
        """
        self.page.evaluate(f"{_NOTEBOOK}.content.widgets.forEach(cell => cell.outputArea.future?.dispose())")

    def kernel(self, action):
        """Such as interrupt or restart."""
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.session.kernel.{action}()")

    def run(self, source, wait=True):
        """Run a new last cell, by default to its end, and return its outputs."""
        index = self.page.evaluate(
            """([source, wait]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const index = notebook.widgets.length;
                // Without this tag, the kernel drops what it is asked just after an error.
                const metadata = { tags: ["raises-exception"] };
                notebook.model.sharedModel.insertCell(index, { cell_type: "code", source, metadata });
                notebook.activeCellIndex = index;
                notebook.deselectAll();
                const running = jupyterapp.commands.execute("notebook:run-cell");
                return wait ? running.then(() => index) : index;
            }""",
            [source, wait],
        )
        return self.cell(index).locator(".jp-OutputArea")

    def ask(self, expression):
        """The value of an expression in the kernel, as a literal. The page stays as it is."""
        answer = self.page.evaluate(
            f"""value => {_NOTEBOOK}.sessionContext.session.kernel
                .requestExecute({{ code: "", silent: true, user_expressions: {{ value }} }})
                .done.then(reply => reply.content.user_expressions.value)""",
            expression,
        )
        assert answer["status"] == "ok", answer
        return ast.literal_eval(answer["data"]["text/plain"])

    def wait_until(self, expression):
        """Wait for an expression to hold in the kernel, which may hear of a widget's change late."""
        deadline = time.monotonic() + PATIENCE / 1000
        while not self.ask(f"bool({expression})"):
            assert time.monotonic() < deadline, f"{expression} never came to hold"
            time.sleep(0.05)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def save(self):
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")
        return nbformat.read(self.path, as_version=4)

    def theme(self, name):
        if self.page.locator("body").get_attribute("data-jp-theme-name") == f"JupyterLab {name}":
            return
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")


def live(output):
    """The view in a cell's output, once it has drawn itself and its scripts listen."""
    view = output.locator(".onnxlab").first
    expect(view.locator(".node:visible").first).to_be_visible()
    expect(view).to_have_attribute("tabindex", "-1")
    expect(view.locator(DEAF).filter(visible=True)).to_have_count(0)
    return view


def saved(output):
    return output.locator(".onnxlab-snapshot")


def button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def node(view, op, pane=".onnxlab-panes > :not(.onnxlab-map)"):
    label = view.page.locator("text", has_text=re.compile(f"^{op}$"))
    return view.locator(f"{pane} .node").filter(has=label).first


def slider(view, name):
    return view.locator(".widget-slider").filter(has=view.page.get_by_text(name, exact=True)).first


def type_into(field, text):
    field.click()
    field.press("Control+a")
    field.press_sequentially(text)
    field.press("Enter")


def drag(view, name, fraction):
    """Drag a slider's handle to that share of its track, in the classes of ipywidgets 8 or 7."""
    control = slider(view, name)
    handle, track = (
        control.locator(".noUi-handle, .ui-slider-handle"),
        control.locator(".noUi-base, .ui-slider"),
    )
    handle.hover()
    box = track.bounding_box()
    # The track's very ends and corners can belong to the box around it.
    target = {"x": 2 + fraction * (box["width"] - 5), "y": box["height"] / 2}
    # `drag_to` presses only if the handle is under the pointer then; a late result may have moved it.
    handle.drag_to(track, target_position=target)

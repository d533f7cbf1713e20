"""A server, a browser and a kernel are slow to start, so the tests share them."""

import pytest
from support import unavailable

from browser.driver import chromium, lab_at, server

SETUP = """%load_ext onnxlab
import threading, onnxlab
from onnxlab import examples
a, small = examples.transformer(), examples.yolo()
b, faulty = examples.quantized(a), examples.faulty(small)
gate = threading.Event()
def slow(a, b):
    while threading.current_thread().name == "onnxlab" and not gate.wait(0.02):
        onnxlab.progress.tick()
    return 0
"""


@pytest.fixture(scope="package")
def jupyter(tmp_path_factory):
    with server(tmp_path_factory.mktemp("jupyter")) as running:
        yield running


@pytest.fixture(scope="package")
def shared(jupyter):
    if not chromium():
        unavailable("Chromium is not on the PATH")
    with lab_at(jupyter) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    """An empty notebook in a tall, light window, on a kernel that has run `SETUP`."""
    shared.page.set_viewport_size({"width": 1280, "height": 1400})
    shared.theme("Light")
    if not shared.has_kernel():
        shared.new()
    if shared.ask("'slow' in globals()"):
        shared.ask("[view.close() for view in list(onnxlab.widgets.views.values())]")
    else:
        shared.run(SETUP)
    shared.clear()
    shared.errors.clear()
    for file in shared.folder.glob("*.onnx"):
        file.unlink()
    return shared

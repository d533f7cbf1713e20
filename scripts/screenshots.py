"""Take the pictures in docs/images, in real JupyterLab. Needs Chromium, and downloads MiniLM and SmolLM2."""

import os
import shutil
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import expect

from onnxlab.views.figure import paletted

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from browser.driver import lab_at, live, server  # noqa: E402
from support.real_models import minilm  # noqa: E402
from support.real_pairs import DECODER, smollm2  # noqa: E402

GELU = """\
d = Div(x, 1.4142135)
e = Erf(d)
a = Add(e, 1)
m = Mul(x, a)
y = Mul(m, 0.5)
=>
y = com.microsoft.Gelu(x)"""


UNCLUTTERED = """
.jp-Collapser, .jp-cell-toolbar { visibility: hidden }
.jp-Cell { outline: none !important; box-shadow: none !important }"""


def shoot(lab, name, source, with_source=False, colour=None):
    output = lab.run(source)
    view = live(output)
    if colour:
        view.get_by_label("colour").select_option(colour)
        expect(view.locator(".onnxlab-map")).not_to_contain_text("differ")
    expect(output.locator(".onnxlab-snapshot")).to_be_hidden()
    subject = lab.page.locator(".jp-CodeCell").last if with_source else output.locator(".onnxlab")
    save(subject, name)


def shoot_steps(lab):
    for name, form in (("smollm2.onnx", "float"), ("smollm2_q4.onnx", "int4")):
        shutil.copy(smollm2(form), lab.folder / name)
    prompts = '--prompt "The capital of France is" --prompt "def fibonacci(n):"'
    flags = f"--steps 32 --tokenizer {DECODER} {prompts} --require kl<0.05"
    view = live(lab.run(f"%onnxdiff smollm2.onnx smollm2_q4.onnx {flags}"))
    view.locator(".onnxlab-tokens [data-key='a2']").click()
    expect(view).to_contain_text("Culprits at step")
    save(view.locator(".widget-tab"), "steps")


def save(subject, name):
    image = Image.open(BytesIO(subject.screenshot(animations="disabled", style=UNCLUTTERED)))
    paletted(image.convert("RGBA")).save(path := ROOT / f"docs/images/{name}.png", optimize=True)
    print(f"{path.name}: {path.stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The notebooks start runtimes of their own.
    page = {"viewport": {"width": 1240, "height": 2400}, "device_scale_factor": 1.5}
    with TemporaryDirectory() as home, server(Path(home)) as jupyter, lab_at(jupyter, **page) as lab:
        shutil.copy(minilm("float"), lab.folder / "model.onnx")
        shutil.copy(minilm("quantized"), lab.folder / "model_quantized.onnx")
        lab.new()
        lab.run("%load_ext onnxlab")
        shoot(lab, "explorer", "%onnxdiff model.onnx model_quantized.onnx", with_source=True)
        shoot(lab, "pattern-lab", f"%%onnxmatch model.onnx\n{GELU}")
        shoot_steps(lab)
        lab.theme("Dark")
        shoot(lab, "culprits", "%onnxdiff model.onnx model_quantized.onnx --layers", colour="own error")

"""Take the pictures in docs/images, in real JupyterLab. Needs Chromium, and downloads MiniLM."""

import shutil
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import expect

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from browser.driver import jupyterlab  # noqa: E402
from support.real_models import minilm  # noqa: E402

GELU = """\
d = Div(x, 1.4142135)
e = Erf(d)
a = Add(e, 1)
m = Mul(x, a)
y = Mul(m, 0.5)
=>
y = com.microsoft.Gelu(x)"""


def shoot(name, cell):
    """The cell with its output, in few enough colours to be small."""
    cell.page.mouse.move(0, 0)
    cell.page.evaluate("document.activeElement.blur()")
    image = Image.open(BytesIO(cell.screenshot(animations="disabled", style=_UNCLUTTERED))).convert("RGB")
    path = ROOT / "docs/images" / f"{name}.png"
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(
        path, optimize=True
    )
    print(f"{path.name}: {path.stat().st_size / 1e3:.0f} kB")


_UNCLUTTERED = ".jp-Collapser, .jp-cell-toolbar { visibility: hidden !important; }"


def main(lab):
    shutil.copy(minilm("float"), lab.folder / "model.onnx")
    shutil.copy(minilm("quantized"), lab.folder / "model_quantized.onnx")
    lab.new()
    lab.run("%load_ext onnxlab")

    for name, source, theme in [
        ("explorer", "%onnxdiff model.onnx model_quantized.onnx", "Light"),
        ("pattern-lab", f"%%onnxmatch model.onnx\n{GELU}", "Light"),
        ("culprits", "%onnxdiff model.onnx model_quantized.onnx --layers", "Dark"),
    ]:
        lab.theme(theme)
        cell = lab.run(source).locator("xpath=ancestor::*[contains(@class, 'jp-CodeCell')]")
        expect(cell.locator(".node").first).to_be_visible()
        expect(cell.locator(".onnxlab-snapshot")).to_be_hidden()
        shoot(name, cell)


if __name__ == "__main__":
    page = {"viewport": {"width": 1240, "height": 2000}, "device_scale_factor": 1.5}
    with TemporaryDirectory() as home, jupyterlab(Path(home), **page) as lab:
        main(lab)

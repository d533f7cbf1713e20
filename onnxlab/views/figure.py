"""Figures that belong to no pyplot window, so that any thread may make one."""

from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from PIL import Image

from onnxlab.views.palette import PAPER
from onnxlab.wording import plain

DPI = 96  # so that a figure's pixel is a CSS pixel
FONT = "DejaVu Sans"  # comes with matplotlib
# Keywords that keep text as it is, whatever it holds and whatever the user's rcParams say.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False, "family": FONT}

_SHARPNESS, _FLAT_COLOURS = 1.75, 24
_DARKEST = 0x7C  # a grey that can be read on white and on black
_MOST_PIXELS, _LONGEST_SIDE, _MOST_BYTES = 4_000_000, 16_000, 140_000


class _NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    has_photo = False

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """IPython uses this only while `%matplotlib inline` is off."""
        return png(self), {"width": round(self.get_figwidth() * DPI)}


def new_figure(width: float, height: float, has_photo: bool = False) -> Figure:
    """An empty figure of that many inches, which shows itself in a notebook."""
    figure = _NotebookFigure((width, height), DPI, facecolor=PAPER)
    figure.has_photo = has_photo
    figure.set_layout_engine("none")  # whatever the user's rcParams say
    return figure


def png(figure: Figure) -> bytes:
    """The figure as a small PNG. It is sharper than the screen unless that would bloat a notebook."""
    width, height = map(float, figure.get_size_inches())
    dpi = min(DPI * _SHARPNESS, (_MOST_PIXELS / width / height) ** 0.5, _LONGEST_SIDE / max(width, height))
    has_photo = getattr(figure, "has_photo", False)
    while len(data := _encoded(figure, dpi, has_photo)) > _MOST_BYTES:
        dpi *= 0.9 * (_MOST_BYTES / len(data)) ** (0.5 if has_photo else 1)
    return data


def drawable(text: object) -> str:
    """`plain(text)`, with the characters that the font lacks spelled out as well."""
    text = plain(text)
    if text.isascii():
        return text
    font = get_font(findfont(FontProperties(family=[FONT])))
    return "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)


def _encoded(figure: Figure, dpi: float, has_photo: bool) -> bytes:
    full, small = BytesIO(), BytesIO()
    figure.savefig(full, format="png", dpi=dpi, facecolor=PAPER, pil_kwargs={"compress_level": 0})
    image = paletted(Image.open(full).convert("RGBA"))
    if not has_photo:  # A photo's own white and black must stay.
        _clear_paper(image)
    image.save(small, "png", dpi=(dpi, dpi))
    return small.getvalue()


def _clear_paper(image: Image.Image) -> None:
    """Turn white into transparency and black into a middle grey, so that one picture suits both themes.

    A style sheet could invert it instead, but an untrusted notebook loses those.
    """
    ink = 255 - np.reshape(image.getpalette() or [], (-1, 3)).astype(float)
    strongest = np.maximum(ink.max(axis=1), 1)
    greyness = ink.min(axis=1) / strongest
    fullest = 255 - _DARKEST * np.minimum(greyness / 0.8, 1)  # the ink of this hue at full opacity
    alpha = np.minimum(ink.max(axis=1) / fullest, 1)
    colours = 255 - ink * (fullest / strongest)[:, None]
    image.putpalette(colours.round().astype(np.uint8).tobytes())
    image.info["transparency"] = (alpha * 255).round().astype(np.uint8).tobytes()


def paletted(image: Image.Image) -> Image.Image:
    """The image in few colours. Pillow's own methods shift the large flat areas, and white turns cream."""
    pixels = np.asarray(image).view("<u4")[..., 0] & 0xFFFFFF
    codes, counts = np.unique(pixels, return_counts=True)
    codes = codes[np.argsort(-counts, kind="stable")]
    colours = (codes[:, None] >> [0, 8, 16]).astype(np.uint8)
    _, unlike = np.unique(colours >> 5, axis=0, return_index=True)  # the commonest of each group of like ones
    palette = colours[np.union1d(unlike, np.arange(min(len(colours), _FLAT_COLOURS)))[:256]]
    nearest = np.zeros(1 << 24, np.uint8)
    distances = (palette**2.0).sum(axis=1) - 2.0 * colours @ palette.T
    nearest[codes] = distances.argmin(axis=1)
    result = Image.fromarray(nearest[pixels])
    result.putpalette(palette.tobytes())
    return result

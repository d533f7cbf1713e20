"""Images that look more like photographs than noise does.

A trained network has channels that only shapes, colours and textures wake. In ResNet-50, noise leaves a fifth
of the channels asleep that photographs wake, and these pictures leave 2 or 3 in 100.
"""

from functools import partial

import numpy as np

from onnxlab.verdict.search.edge_cases import EdgeCase, each
from onnxlab.verdict.search.input_space import InputSpace

_CHANNELS = (1, 3, 4)
_SMALLEST, _SIDE = 16, 224  # pixels
_CONTRASTS = (1, 1, 1, 2, 2, 3, 3, 4)  # one for each picture
_PATCHES = 50
_FREQUENCIES = (5, 30, 100)  # of the stripes, in radians across the picture


def edge(space: InputSpace) -> EdgeCase:
    images = [port for port in space.ports("float") if _is_image(space.shape(port))]
    small = [name for name in space.dims("image") if space.sizes[name] < _SIDE and not space.is_cheap]
    painters = (partial(_painted, contrast) for contrast in _CONTRASTS)
    when = "{0} has shapes and stripes, as a photograph does"
    attempts = each(images, when, *painters, is_whole=True, beside=dict.fromkeys(small, _SIDE))
    return EdgeCase("pictures", "they wake channels that noise does not", attempts, is_extreme=True)


def _is_image(shape: tuple[int, ...]) -> bool:
    if len(shape) != 4:
        return False
    channels, *sides = shape[1:] if shape[1] in _CHANNELS else shape[:0:-1]
    return channels in _CHANNELS and min(sides) >= _SMALLEST


def _painted(contrast: float, array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Striped ellipses on top of each other, from one that covers all down to small ones."""
    result = np.zeros(array.shape, np.float32)
    for image in result if array.shape[1] in _CHANNELS else result.transpose(0, 3, 1, 2):
        for radius in np.geomspace(4, 0.03, _PATCHES):
            _add_ellipse(image, radius, random)
    return array.mean() + contrast * array.std() * result


def _add_ellipse(image: np.ndarray, radius: float, random: np.random.Generator) -> None:
    centre, stretch = random.random(2), random.uniform(0.5, 2)
    down, across = random.standard_normal(2) * random.choice(_FREQUENCIES)
    strength = random.random()
    # The channels of a photograph are brighter and darker together, more than they differ.
    colours = 0.8 * random.standard_normal((2, 1)) + 0.6 * random.standard_normal((2, len(image)))
    y, x = np.linspace(0, 1, image.shape[1]), np.linspace(0, 1, image.shape[2])
    reach = radius**2 - ((y - centre[0]) * stretch) ** 2
    inside = ((x - centre[1]) / stretch) ** 2 < reach[:, None]
    rows = slice(*np.searchsorted(y, [centre[0] - radius / stretch, centre[0] + radius / stretch]))
    stripes = np.sin((down * y[rows, None]).astype(np.float32) + (across * x).astype(np.float32))
    for channel, base, tint in zip(image, *colours.tolist(), strict=True):
        np.copyto(channel[rows], base + tint * strength * stripes, where=inside[rows])

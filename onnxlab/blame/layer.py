"""What is known about one paired tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxlab.metrics import Gap


@dataclass(eq=False)
class Layer:
    """A paired tensor, and the piece of B that makes it from earlier paired tensors."""

    name_a: str
    name_b: str
    op: str
    region: int | None
    inputs: list["Layer"] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)  # the piece's unpaired float16 tensors
    dtype_b: int = 0  # the element type to feed it in; 0 where B cannot be cut
    size: int = 0  # bytes
    eps: float = 0  # of the narrowest float type in either side's piece
    gap: Gap | None = None  # accumulated
    own: Gap | None = None
    steps: float = math.nan
    failure: str = ""
    own_failure: str = ""  # of B's piece on A's values
    overflow: str = ""  # an inner tensor that is not finite
    unfit: bool = False  # A's value is too large for B's type
    cancelled: bool = False  # B makes up for the difference later, so it is no place to cut
    status: str = ""
    detail: str = ""


def cuts(layers: Sequence[Layer]) -> dict[str, tuple[str, int]]:
    """What B's pieces for these layers are fed: A's name and B's element type, by B's name."""
    return {source.name_b: (source.name_a, source.dtype_b) for layer in layers for source in layer.inputs}

"""What running two models showed, kept so that any tolerance can judge it later."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxlab import metrics
from onnxlab.graph import Model, Node
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.graph.storage import weights
from onnxlab.runners import Run
from onnxlab.verdict.options import Options


class Spool:
    """The outputs that differ, for `rejudge`. Past 64 MiB they move to a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(64 << 20)  # noqa: SIM115 (it lives as long as the spool)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, a: np.ndarray, b: np.ndarray) -> int:
        with self._lock:
            position = self._file.seek(0, 2)
            pickle.dump((a, b), self._file, pickle.HIGHEST_PROTOCOL)
        return position

    def get(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            self._file.seek(position)
            return pickle.load(self._file)


class Reading(NamedTuple):
    """One output in one sample."""

    gap: metrics.Gap
    typical: float = 0.0  # the reference's median magnitude
    only_nan: bool = False  # on both sides
    blank: bool = False  # the reference holds nothing but zeros, NaN and infinities
    spooled: int | None = None
    metrics: tuple[float, ...] = ()


class Fed(NamedTuple):
    """One input in one sample, as the `inputs` table shows it."""

    sample: int
    name: str
    dtype: str
    shape: tuple[int, ...] | None
    range: tuple[Any, Any] | None  # the least and the greatest value
    why: str  # where its values came from


class Sample(NamedTuple):
    """What both models made of one set of inputs. It holds no array, so it is cheap to keep and to pickle."""

    number: int
    readings: dict[Port, Reading]
    errors: dict[str, str]  # by side, "A" or "B"
    timed_out: bool = False
    sizes: str = ""  # of the dynamic dimensions, in words
    fed: tuple[Fed, ...] = ()


@dataclass(frozen=True)
class Evidence:
    """Everything that the runs of one comparison showed."""

    a: Model
    b: Model
    options: Options
    inputs: list[Port]
    outputs: list[Port]
    samples: Sequence[Sample]
    dimensions: Mapping[str, int]  # the dynamic ones, as in the first sample
    notes: Sequence[str]
    caveats: Sequence[str]  # the notes that the verdict's sentence must carry
    worst: tuple[int, Run, Run] | None  # the sample that blame looks into
    spool: Spool
    deployed: Sequence[Sample] = ()  # with B fully optimised

    @property
    def fed(self) -> list[Fed]:
        return [fed for sample in self.samples for fed in sample.fed]

    @cached_property
    def narrow_floats(self) -> list[str]:
        """The float types of 16 bits or fewer that either model computes in."""
        found = {dtype for model in (self.a, self.b) for node in _live(model) for dtype in _types(node)}
        return sorted(name for name in map(types.dtype_name, found) if _is_narrow(name))


def _live(model: Model) -> list[Node]:
    """The nodes that an output depends on. A dead Cast must not loosen the tolerance."""
    needed, live = set(model.main.outputs), []
    for node in reversed(model.main.order):
        if needed.intersection(node.outputs):
            needed.update(node.reads)
            live += [
                node,
                *(inner for body in node.bodies.values() for s in body.walk() for inner in s.nodes),
            ]
    return live + [node for top in model.functions.values() for scope in top.walk() for node in scope.nodes]


def _types(node: Node) -> list[int]:
    found = [entry.i for entry in node.proto.attribute if entry.name in ("to", "dtype", "output_dtype")]
    for name in node.inputs:
        if home := node.scope.home(name):
            if (weight := home.weights.get(name)) is not None:
                found.append(weights.element_type(weight))
            elif name not in home.producers:
                found.append(types.element_type(home.declared.get(name)))
    return found


def _is_narrow(dtype: str) -> bool:
    return "float" in dtype and dtype not in ("float32", "float64")

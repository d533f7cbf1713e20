"""Labels for edges: the sizes that were fed, in place of names and question marks."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np

from onnxlab import progress
from onnxlab.comparing.shapes import measured_shapes
from onnxlab.errors import OptionError
from onnxlab.graph.ops.types import shape_text
from onnxlab.inputs.ports import pair_ports
from onnxlab.runners import Runtime
from onnxlab.runners.settings import as_runtime
from onnxlab.verdict.options import DEFAULT_TIMEOUT
from onnxlab.widgets.common.runs import Result, Runs

_ALL_FIXED = re.compile(r"scalar|[\d×]+")
_MOST_KNOWN = 16
_Shapes = dict[str, dict[str, tuple[int, ...]]]  # by side and tensor


class FedShapes:
    """Measured only once a picture has an edge that needs it, and once for each set of input sizes."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._shapes: _Shapes = {"a": {}, "b": {}}
        self._known: dict[object, _Shapes] = {}  # by the inputs' shapes
        self._of: object = None  # the run and the sample
        self._wanted = False

    def label(self, graph: nx.DiGraph) -> None:
        for source, target, edge in graph.edges(data=True):
            if graph.nodes[source].get("scope") or graph.nodes[target].get("scope"):
                continue  # A tensor inside a body may have the name of one outside.
            own_side = "b" if edge["side"] == "b" else "a"
            for side, suffix in ((own_side, ""), ("b", "_b")):
                name, label = edge.get(f"tensor{suffix}", ""), edge.get(f"shape{suffix}", "")
                if (shape := self._shapes[side].get(name)) is not None:
                    edge[f"shape{suffix}"] = shape_text(shape)
                elif name and graph.nodes[source]["kind"] != "constant" and not _ALL_FIXED.fullmatch(label):
                    self._wanted = True

    def update(self, result: Result, sample: int | None) -> bool:
        """Whether the labels have changed. They are those of the sample, or else of the worst."""
        if not self._wanted or (comparison := result.comparison) is None:
            return False
        options, earlier = self._runs.options(result.chosen), self._shapes
        sample = comparison.worst_sample if sample is None else sample
        if self._of == (result.run, sample):
            return False
        try:
            feed = comparison.feed(sample, inputs=options.get("inputs"))
        except OptionError:  # The data has changed since.
            return False
        sizes = tuple(getattr(value, "shape", None) for value in feed.values())
        if sizes not in self._known:
            self._known = dict(list(self._known.items())[-_MOST_KNOWN:])
            self._known[sizes] = _measured(result, feed, options)
        self._of, self._shapes = (result.run, sample), self._known[sizes]
        return self._shapes is not earlier


def _measured(result: Result, feed_a: Mapping[str, Any], options: Mapping[str, Any]) -> _Shapes:
    """It takes one run of each model."""
    ports = pair_ports(result.a, result.b, options.get("names") or {})[0]
    feed_b = {port.b: feed_a[port.name] for port in ports if port.b and port.name in feed_a}
    shapes, timeout = {}, options.get("timeout", DEFAULT_TIMEOUT)
    for side, model, feed in (("a", result.a, feed_a), ("b", result.b, feed_b)):
        progress.report("Measuring the tensors' shapes")
        runtime = replace(as_runtime(options.get(f"runtime_{side}")) or Runtime(), optimization="none")
        fed = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        shapes[side] = fed | measured_shapes(model, feed, runtime, timeout)
    return shapes

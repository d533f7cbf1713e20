"""Labels for edges: the sizes that were fed, in place of names and question marks."""

import re
from dataclasses import replace

import networkx as nx
import numpy as np

from onnxlab import progress
from onnxlab.comparing.shapes import measured_shapes
from onnxlab.errors import OptionError
from onnxlab.graph.ops.types import shape_text
from onnxlab.inputs.ports import pair_ports
from onnxlab.runners import Runtime
from onnxlab.verdict.options import DEFAULT_TIMEOUT
from onnxlab.widgets.common.runs import Result, Runs

_ALL_FIXED = re.compile(r"scalar|[\d×]+")


class FedShapes:
    """Measured only once a picture has an edge that needs it, and again only when the sizes are changed."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._shapes: dict[str, dict[str, tuple[int, ...]]] = {"a": {}, "b": {}}
        self._of: object = None  # the first sample's sizes when they were measured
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

    def update(self, result: Result) -> bool:
        """Whether the labels have changed. It takes one run of each model, on the first sample."""
        if not self._wanted or (comparison := result.comparison) is None:
            return False
        if (sizes := comparison.dims) == self._of:
            return False
        options = self._runs.options(result.chosen)
        try:
            feed_a = comparison.feed(0, inputs=options.get("inputs"))
        except OptionError:  # The data has changed since.
            return False
        ports = pair_ports(result.a, result.b, options.get("names") or {})[0]
        feeds = {
            "a": feed_a,
            "b": {port.b: feed_a[port.name] for port in ports if port.b and port.name in feed_a},
        }
        for side, model in (("a", result.a), ("b", result.b)):
            progress.report("Measuring the tensors' shapes")
            runtime = replace(options.get(f"runtime_{side}") or Runtime(), optimization="none")
            fed = {name: value.shape for name, value in feeds[side].items() if isinstance(value, np.ndarray)}
            self._shapes[side] = fed | measured_shapes(
                model, feeds[side], runtime, options.get("timeout", DEFAULT_TIMEOUT)
            )
        self._of = sizes
        return True

"""Time models where they run, so that no transfer is counted. These functions run in the worker."""

import json
import statistics
import time
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxlab.runners.ort import engine, loading
from onnxlab.runners.settings import Runtime

_SUFFIX = "_kernel_time"


def seconds(turns: Sequence[tuple[Hashable, Mapping[str, Any]]]) -> list[float]:
    """How long each of these open sessions takes for one run, one after the other."""
    found = []
    for key, feed in turns:
        start = time.perf_counter()
        engine.run_for_nothing(key, feed)
        found.append(time.perf_counter() - start)
    return found


def node_seconds(
    source: loading.SerializedModel, runtime: Runtime, feed: Mapping[str, Any], runs: int, target: str
) -> dict[str, float]:
    """The median time of each node that runs, by its name. The graph that runs is written to `target`."""
    options = loading.saving_optimized(loading.options(source, runtime), target)
    options.enable_profiling, options.profile_file_prefix = True, f"{target}.profile"
    opened = engine.Open(source, runtime, options)
    for _ in range(runs + 1):
        opened.run(feed)
    events = json.loads(Path(opened.session.end_profiling()).read_text("utf-8", "replace"), strict=False)
    times: dict[str, list[float]] = {}
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX):
            times.setdefault(event["name"].removesuffix(_SUFFIX), []).append(event["dur"] / 1e6)
    # The first run warms up.
    return {name: statistics.median(each[1:] or each) for name, each in times.items()}

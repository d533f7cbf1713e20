"""A comparison on a data set: its overhead, its memory and disk, and how it scales on Dask."""

import os
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from harness import Row, best_of, in_turns, run_script
from support import parse, real_models, real_pairs

from onnxlab import Runtime, compare

SAMPLES = 2_000
INPUTS = 2_000

# The process measures itself and its worker. Two tokens a sample keep 20,000 samples within a few minutes.
FOOTPRINT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import bench_data
print(json.dumps(bench_data.footprint(int(sys.argv[2]))))
"""


def pair():
    return real_models.minilm(), real_models.minilm("quantized")


def sentences(count):
    data = real_pairs.tokens(real_pairs.sentences(count))
    return data | {"token_type_ids": np.zeros_like(data["input_ids"])}


def bare_loop(data):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Two sessions take turns, and by default the idle one's threads would spin and slow the loop down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(path, options) for path in pair()]
    for feed in real_pairs.batches(data, 1):
        for session in sessions:
            session.run(None, feed)


def overhead():
    data = sentences(SAMPLES)
    compare(*pair(), inputs=data, batch_size=1, samples=1)
    bare, ours = in_turns(2, lambda: bare_loop(data), lambda: compare(*pair(), inputs=data, batch_size=1))
    measured = f"{ours:.1f} s, {ours / bare:.2f}× a bare loop"
    yield Row(
        f"{SAMPLES:,} sentences through MiniLM and its int8 form", measured, "1.25×", ours <= 1.25 * bare
    )


def footprint(count):
    """The peak bytes of memory and of open temporary files, and the bytes of the tables."""
    random, peaks, done = np.random.default_rng(0), [0, 0], threading.Event()
    ones = np.ones((1, 2), np.int64)
    stream = (
        {"input_ids": random.integers(1000, 9000, (1, 2)), "attention_mask": ones, "token_type_ids": 0 * ones}
        for _ in range(count)
    )

    def watch():
        while not done.wait(0.2):
            with suppress(psutil.Error, OSError):
                family = [psutil.Process(), *psutil.Process().children()]
                peaks[0] = max(peaks[0], sum(each.memory_info().rss for each in family))
                files = [link for each in family for link in Path(f"/proc/{each.pid}/fd").glob("*")]
                temporary = [link for link in files if os.readlink(link).startswith(tempfile.gettempdir())]
                peaks[1] = max(peaks[1], sum(link.stat().st_size for link in temporary))

    (watcher := threading.Thread(target=watch)).start()
    result = compare(*pair(), inputs=stream)
    done.set()
    watcher.join()
    return *peaks, sum(int(table.memory_usage(deep=True).sum()) for table in (result.samples, result.inputs))


def growth():
    few, many = (
        run_script(sys.executable, FOOTPRINT, Path(__file__).parent, n) for n in (SAMPLES, 10 * SAMPLES)
    )
    (memory, disk, tables), (more_memory, more_disk, more_tables) = few, many
    ratio = (more_memory - more_tables) / (memory - tables)
    measured = (
        f"{memory / 2**20:.0f} to {more_memory / 2**20:.0f} MiB, {ratio:.2f}× apart from the tables; "
        f"{disk:,} to {more_disk:,} bytes on disk"
    )
    work = f"Peak memory from {SAMPLES:,} to {10 * SAMPLES:,} samples"
    yield Row(work, measured, "1.1×", ratio <= 1.1 and more_disk <= 1.1 * disk)


def scaling():
    from distributed import Client, LocalCluster

    def seconds(workers):
        options = {"n_workers": workers, "threads_per_worker": 1, "dashboard_address": None}
        with LocalCluster(**options) as cluster, Client(cluster) as client:
            # A first short run has the workers import onnxlab.
            compare(*pair(), inputs=data, batch_size=1, samples=20, client=client)
            return best_of(1, lambda: compare(*pair(), inputs=data, batch_size=4, client=client))

    data = sentences(SAMPLES)
    times = np.median([[seconds(1), seconds(2)] for _ in range(3)], axis=0)
    measured = f"{times[0]:.1f} s to {times[1]:.1f} s, {times[0] / times[1]:.2f}×"
    yield Row(
        "From one Dask worker to two, with one thread each", measured, "1.6×", times[0] >= 1.6 * times[1]
    )


def many_inputs():
    def seconds(count):
        names = [f"x{number}" for number in range(count)]
        declared = ", ".join(f"float[N,1] {name}" for name in names)
        model = parse(f"g ({declared}) => (y) {{ y = Concat<axis = 1>({', '.join(names)}) }}")
        return best_of(2, lambda: compare(model, model, runtime_b=Runtime()))

    few, many = seconds(INPUTS // 4), seconds(INPUTS)
    measured = f"{many:.2f} s, {many / few:.1f}× the time for a quarter of them"
    yield Row(f"Compare models with {INPUTS:,} inputs", measured, "linear", many < 6 * few)


def run():
    for part in (overhead, growth, scaling, many_inputs):
        yield from part()

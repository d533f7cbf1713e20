"""Run the benchmarks: all of them, or the areas named on the command line."""

import multiprocessing
import os
import platform
import sys
from importlib import import_module
from pathlib import Path

import psutil

AREAS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def report(area):
    for row in import_module(f"bench_{area}").run():
        print(f"| {row.work} | {row.measured} | {row.target} | {'yes' if row.met else 'no'} |", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Benchmarks and peers start runtimes of their own.
    memory = psutil.virtual_memory().total / 2**30
    print(
        f"{platform.machine()}, {psutil.cpu_count()} cores, {memory:.0f} GiB, Python {sys.version.split()[0]}"
    )
    print("\n| Work | Measured | Target | Met |\n|---|---|---|---|", flush=True)
    for area in sys.argv[1:] or AREAS:
        # An area that imports torch would leave the next one with long garbage collections.
        process = multiprocessing.get_context("spawn").Process(target=report, args=(area,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The benchmarks of {area} failed.")

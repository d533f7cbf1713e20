"""How often the search catches a fault, whether it cries wolf, and what it costs.

Run this file itself to also see every fault that survived and every warning.
"""

import os
import pickle
import sys
import tempfile
import tomllib
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import onnx
import search_trials
from harness import ROOT, Row, in_turns, peer_python, run_script
from support import parse, real_models

from onnxlab import RunError, compare, examples
from onnxlab.graph import as_model
from onnxlab.runners.pool import WarmSessions
from onnxlab.runners.serializing import prepare

FAULTS_PER_MODEL = 48
SEEDS = 5
EDGE_SEEDS = 20
THOROUGH_SAMPLES = 15

# Polygraphy's default check: one random sample, and its default tolerances.
POLYGRAPHY = """
import json, pickle, sys
import onnxruntime
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

G_LOGGER.module_severity = G_LOGGER.CRITICAL

def runner(name, model, folder):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder or ".")
    return OnnxrtRunner(lambda: onnxruntime.InferenceSession(model, options), name=name)

def results(name, source):
    try:
        return Comparator.run([runner(name, *source)])
    except Exception:
        return None

original, *changed = pickle.load(open(sys.argv[1], "rb"))
reference, caught = results("a", original), []
for source in changed if reference else ():
    if found := results("b", source):
        found.append(reference[0])
    caught.append(not (found and Comparator.compare_accuracy(found)))
print(json.dumps(caught if reference else None))
"""


def polygraphy_catches(model, changed):
    """For each changed model, whether the check fails; None if it cannot even run the original."""
    with tempfile.TemporaryDirectory() as folder:
        sources = [tuple(prepare(each.proto).source) for each in (model, *changed)]
        (path := Path(folder, "models.pickle")).write_bytes(pickle.dumps(sources))
        return run_script(peer_python(), POLYGRAPHY, path)


def fate(model, faulty, data, what, log):
    """Whether a fault is caught by the ordinary samples, by the search, or not at all."""
    result = compare(model, faulty)
    if not result:
        return "search" if len(result.edges) else "ordinary"
    # A fault changes an output if real data, or many more samples, lift it above the tolerance.
    thorough = compare(model, faulty, inputs=data) and compare(
        model, faulty, samples=THOROUGH_SAMPLES, seed=1, search=True
    )
    log(f"{'inert' if thorough else 'MISSED'}: {what}; rel_l2 {thorough.samples.rel_l2.max():.2g}")
    return "inert" if thorough else "missed"


def planted_faults(log):
    fates, by_peer, tried_by_peer = Counter(), 0, 0
    for name, (path, data) in search_trials.faulty_models().items():
        model, effective, seen = as_model(path), [], set()
        with closing(WarmSessions()) as warm, warm.kept():
            for seed in range(FAULTS_PER_MODEL * 3):
                faulty, what = search_trials.planted(model, seed) or (None, None)
                if what is None or what in seen or len(seen) == FAULTS_PER_MODEL:
                    continue
                try:
                    fates[found := fate(model, faulty, data, f"{name}, {what}", log)] += 1
                except RunError:  # It does not even load.
                    continue
                seen.add(what)
                effective += [faulty] if found != "inert" else []
        if (caught := polygraphy_catches(model, effective)) is not None:
            by_peer, tried_by_peer = by_peer + sum(caught), tried_by_peer + len(caught)
        log(f"{name}: {dict(fates)} so far; Polygraphy {by_peer} of {tried_by_peer}")
    total, caught = fates.total() - fates["inert"], fates["ordinary"] + fates["search"]
    yield Row(
        f"{fates.total()} faults in 5 real models, of which {total} change an output",
        f"{caught} caught; {fates['ordinary']} without the search; Polygraphy {by_peer} of {tried_by_peer}",
        "99%",
        caught >= 0.99 * total,
    )


def false_alarms(log):
    pairs = alarms = warned = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, a, b in search_trials.correct_pairs(folder):
            a, b = as_model(a), as_model(b)
            with closing(WarmSessions()) as warm, warm.kept():
                results = [compare(a, b, seed=seed) for seed in range(SEEDS)]
            pairs, alarms = pairs + 1, alarms + sum(not result for result in results)
            warnings = {edge for each in results for edge in each.edges.query("status == 'warning'").edge}
            warned += bool(warnings)
            log(f"{name}: warnings {sorted(warnings)} {[each.reason for each in results if not each]}")
    measured = f"{alarms} mismatches; {warned} pairs with a warning"
    yield Row(f"{pairs} correct pairs, {SEEDS} seeds each", measured, "no mismatch", not alarms)


def edge_cases(log):
    cases = tomllib.loads((ROOT / "tests/verdict/edges.toml").read_text())
    right, plain, by_peer = Counter(), 0, 0
    for name, case in cases.items():
        a, b = as_model(parse(case["a"])), as_model(parse(case["b"]))
        right[name] = sum(compare(a, b, seed=seed).verdict == case["verdict"] for seed in range(EDGE_SEEDS))
        plain += compare(a, b, search=False).verdict == case["verdict"]
        by_peer += polygraphy_catches(a, [b]) == [case["verdict"] == "mismatch"]
    always = sum(count == EDGE_SEEDS for count in right.values())
    measured = f"{always} right on every seed; {plain} without the search; Polygraphy {by_peer}"
    yield Row(f"{len(cases)} edge cases, {EDGE_SEEDS} seeds each", measured, "all", always == len(cases))


def cost(log):
    """The yardstick is a model against itself, which takes the same loads and runs, and nothing else."""
    model = real_models.minilm()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(examples.scrambled(onnx.load(model)), renamed := Path(folder, "renamed.onnx"))
        for work, other, limit in (
            ("onnxslim form", real_models.minilm("slim"), 2),
            ("renamed copy", renamed, 1.1),
        ):
            plain, seconds = in_turns(7, partial(compare, model, model), partial(compare, model, other))
            measured = f"{seconds:.2f} s, {seconds / plain:.2f}× the loads and three samples alone"
            yield Row(f"MiniLM against its {work}", measured, f"{limit}×", seconds <= limit * plain)


PARTS = (edge_cases, false_alarms, planted_faults, cost)


def run():
    for part in PARTS:
        yield from part(lambda _: None)


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The trials and peers start runtimes of their own.
    for part in PARTS:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            for row in part(lambda line: print(line, flush=True)):
                print(row, flush=True)

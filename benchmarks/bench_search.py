"""How often the search catches a fault, whether it cries wolf, and what it costs.

Run this file itself to also see every fault that survived and every warning.
"""

import os
import pickle
import sys
import tempfile
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import onnxruntime
import search_trials
from harness import Row, in_turns, peer_python, run_script
from support import real_models, real_pairs
from support.cases import CASES, models, right_verdicts

from onnxlab import RunError, compare
from onnxlab.graph import as_model
from onnxlab.runners.pool import WarmSessions
from onnxlab.runners.serializing import prepare
from onnxlab.verdict.execution.executor import LocalExecutor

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
    measured = f"{alarms} not a match; {warned} pairs with a warning"
    yield Row(f"{pairs} correct pairs, {SEEDS} seeds each", measured, "none", not alarms)


def edge_cases(log):
    always = plain = by_peer = 0
    for name in CASES:
        (a, b), right = map(as_model, models(name)), right_verdicts(name)
        wrong = [seed for seed in range(EDGE_SEEDS) if compare(a, b, seed=seed).verdict not in right]
        always += not wrong
        plain += compare(a, b, search=False).verdict in right
        by_peer += polygraphy_catches(a, [b]) == ["mismatch" in right]
        if wrong:
            log(f"{name}: wrong on the seeds {wrong}")
    measured = f"{always} right on every seed; {plain} without the search; Polygraphy {by_peer}"
    yield Row(f"{len(CASES)} edge cases, {EDGE_SEEDS} seeds each", measured, "all", always == len(CASES))


def samples_of(a, b):
    """The feeds that a default comparison runs through plain sessions: its ordinary ones and the search's."""
    feeds, size = [], as_model(a).size

    def recording(executor, task, execute=LocalExecutor.execute):
        if executor._pair.a.model.size == size:  # It is no excerpt.
            feeds.append(task.feed)
        return execute(executor, task)

    with patch.object(LocalExecutor, "execute", recording):
        result = compare(a, b)
    ordinary = [result.feed(number) for number in result.samples["sample"].unique()]
    return ordinary + [feed.a for feed in feeds]


def bare_runs(pair, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    for model in pair:
        session = onnxruntime.InferenceSession(model, options)
        for feed in feeds:
            with suppress(Exception):  # The search also tries inputs that a model rejects.
                session.run(None, feed)


def cost(log):
    pairs = {
        "MiniLM against its onnxslim form": (real_models.minilm(), real_models.minilm("slim")),
        "ResNet-50 against its blocked layout": (real_pairs.resnet("export"), real_pairs.resnet("blocked")),
        "DistilBERT from both exporters": (real_pairs.distilbert(), real_pairs.distilbert("dynamo")),
    }
    for work, pair in pairs.items():
        feeds = samples_of(*pair)
        bare, seconds = in_turns(3, partial(bare_runs, pair, feeds), partial(compare, *pair))
        measured = (
            f"{seconds / bare:.2f}× the loads and bare runs of its {len(feeds)} samples ({seconds:.2f} s)"
        )
        yield Row(work, measured, "1.5×", seconds <= 1.5 * bare)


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

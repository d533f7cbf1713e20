"""`repeatable` and `optimizers`: the same samples under other settings of the runtime."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from onnxlab.checking.examinee import Examinee, Values
from onnxlab.checking.finding import Experiment, Finding, Skipped, holding, name_of
from onnxlab.checking.refeeding import ALL, Call, Way, examine
from onnxlab.errors import RunError
from onnxlab.graph.analysis import flow
from onnxlab.runners import ModelRunner, OutOfMemory, Timeout
from onnxlab.runners.settings import LEVELS
from onnxlab.verdict.execution.seeding import random_nodes


class Again(Way):
    name = "a second run"

    def calls(self, feed: Values, runner: ModelRunner) -> Iterator[Call]:
        yield Call(feed, lambda size, other: [(ALL, ALL)] if size == other else [])


def repeatable(examinee: Examinee) -> Finding:
    model, runtime = examinee.model, examinee.runtime
    felt = flow.upstream(model, ((model.main, name) for name in model.main.outputs))
    if drawing := [node for node in random_nodes(model) if not felt.isdisjoint(flow.results([node]))]:
        # `compare` gives two graphs the same random numbers, which would hide just this.
        finding = examine(examinee, Again(), examinee.samples, "", "In a second run")
        if finding.status == "fails" and finding.experiment:
            detail = (
                f"In a second run, {finding.experiment.effect()}. This {drawing[0].op} node draws at random."
            )
            return finding._replace(detail=detail, node=name_of(drawing[0]))
    threads = 2 if runtime.threads == 1 else 1
    experiment = examinee.experiment(model, examinee.samples, runtime_b=replace(runtime, threads=threads))
    holds = "Two runs agree, also with another number of threads."
    return _judged(experiment, holds, f"In a second run, with threads={threads}")


def optimizers(examinee: Examinee) -> Finding:
    if examinee.runtime.engine != "onnxruntime":
        raise Skipped("Only ONNX Runtime has levels of optimization.")
    plain = replace(examinee.runtime, optimization="none")
    for level in LEVELS[1:]:
        runtimes = {"runtime_a": plain, "runtime_b": replace(plain, optimization=level)}
        experiment = examinee.experiment(examinee.model, examinee.samples, **runtimes)
        if level == LEVELS[-1]:  # It runs the optimizers of all levels, so the search is spent on it.
            experiment = Experiment(examinee.model, examinee.model, {**examinee.options, **runtimes})
        try:
            finding = _judged(experiment, "No level changes the results.", f"At the level {level!r}")
        except (Timeout, OutOfMemory):
            raise
        except RunError as error:
            return Finding("fails", f"At the level {level!r}, {error}")
        if finding.status != "holds":
            break
    return finding


def _judged(experiment: Experiment, holds: str, when: str) -> Finding:
    comparison = experiment.comparison
    if comparison:
        return holding(holds, experiment)
    if comparison.verdict != "mismatch":
        return Finding("skipped", comparison.reason, "", experiment)
    detail, node = f"{when}, {experiment.effect()}.", ""
    with suppress(RunError):  # The failure stands even if blame cannot run.
        culprits = comparison.culprits[["name_a", "node_a", "op", "optimizer"]].fillna("").to_dict("records")
        places = {name: place for place, name in enumerate(comparison.layers.name_a)}
        if first := min(culprits, key=lambda each: places.get(each["name_a"], len(places)), default=None):
            node = first["node_a"] or first["name_a"]
            through = f", through {first['optimizer']}" if first["optimizer"] else ""
            detail += f" It starts at this {first['op']} node{through}."
        else:
            detail += " No node adds more than rounding by itself."
    return Finding("fails", detail, node, experiment)

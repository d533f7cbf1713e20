"""Run both models on every sample, and gather the evidence."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxlab import metrics, progress
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model
from onnxlab.graph.ports import Port
from onnxlab.inputs import user
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.metrics import elements
from onnxlab.runners import Run, Runtime
from onnxlab.runners.ort.session import Session
from onnxlab.runners.process.worker import Timeout, Worker
from onnxlab.verdict import seeding
from onnxlab.verdict.options import DEFAULT_SAMPLES, Options
from onnxlab.verdict.records import Evidence, Fed, Reading, Sample, Spool
from onnxlab.wording import quote

_DEPLOYED_SAMPLES = 3


@dataclass
class _Trial:
    """Both models' runs on one feed."""

    sample: Sample
    feed: Feed
    a: Run
    b: Run

    @property
    def shows_nothing(self) -> bool:
        """Both models rejected the inputs, or made only NaN of them. One alone doing so is a finding."""
        readings = self.sample.readings.values()
        return len(self.sample.errors) == 2 or any(reading.only_nan for reading in readings)

    @property
    def badness(self) -> tuple[bool, float]:
        errors = (reading.gap.badness for port, reading in self.sample.readings.items() if None not in port)
        return len(self.sample.errors) == 1, max(errors, default=0) if not self.shows_nothing else -1


class Sampler:
    """Runs the samples of one comparison, and tries other usual inputs where both models reject the first."""

    def __init__(
        self, a: Model, b: Model, options: Options, inputs: list[Port], outputs: list[Port], worker: Worker
    ) -> None:
        self._a, self._b, self._inputs, self._outputs = a, b, inputs, outputs
        self._worker, self._options = worker, options
        self._models = seeding.with_separate_draws(a), seeding.with_separate_draws(b)
        self._spool = Spool()
        self._notes: list[str] = []
        self._feeds = Feeds(self._models, inputs, options.seed, options.dims, options.ranges, options.fill)
        self._choices = self._feeds.dimensions.choices()
        self._sessions: dict[str, tuple[Model, Runtime, Session]] = {}
        self._kept: list[_Trial] = []

    def run(self) -> Evidence:
        worst = None
        samples = []
        supplies, total = self._supplies()
        for number, supplied in enumerate(supplies):
            progress.report("Running both models", number, total)
            trial = self._search(number, supplied)
            samples.append(trial.sample)
            if len(self._kept) < _DEPLOYED_SAMPLES:
                self._kept.append(trial)
            worst = trial if worst is None or trial.badness > worst.badness else worst
            if trial.sample.timed_out:
                break
        if worst is None:
            raise OptionError("inputs holds no sample. If it is an iterator, it may have been used up.")
        dimensions = self._feeds.dimensions
        return Evidence(
            self._a,
            self._b,
            self._options,
            self._inputs,
            self._outputs,
            samples=samples,
            dimensions={name: self._kept[0].feed.sizes[name] for name in dimensions.names},
            notes=self._notes,
            caveats=[
                f"one model fixes {quote(name)} at {size}, so no other size was tried"
                for name, size in dimensions.fixed.items()
                if name not in self._options.dims
            ],
            worst=None if worst.sample.timed_out else (worst.sample.number, worst.a, worst.b),
            spool=self._spool,
        )

    def run_deployed(self) -> Iterator[Sample]:
        """Run B as users deploy it, with every optimisation on."""
        for trial in self._kept:
            progress.report("Running B fully optimised", trial.sample.number, len(self._kept))
            deployed = trial.b._replace(runtime=replace(trial.b.runtime, optimization="all"), outputs={})
            try:
                self._session("B", deployed).load("B")
                deployed, errors = self._execute("B", deployed)
            except RunError as error:
                errors = {"B": str(error).rstrip(".")}
            readings = self._read(trial.a, deployed, with_metrics=False)
            yield trial.sample._replace(readings=readings, errors=errors)

    def _supplies(self) -> tuple[Iterable[Mapping[str, Any]], int]:
        supplied, wanted = user.read(self._options.inputs, self._a), self._options.samples
        if not isinstance(supplied, Mapping):
            return itertools.islice(supplied, wanted), wanted or 0
        count = wanted or (DEFAULT_SAMPLES if self._feeds.generates(supplied) else 1)
        return itertools.repeat(supplied, count), count

    def _search(self, number: int, supplied: Mapping[str, Any]) -> _Trial:
        """The first trial that shows something; failing that, the most telling one."""
        fallback = None
        for choice, feed in self._candidates(number, supplied):
            trial = self._attempt(number, feed)
            if not trial.shows_nothing or trial.sample.timed_out:
                if fallback:
                    self._note_retry(fallback, choice)
                self._choices.sort(key=lambda other: other != choice)  # the next sample starts with it
                return trial
            fallback = (
                trial
                if fallback is None or (fallback.sample.errors and not trial.sample.errors)
                else fallback
            )
        assert fallback
        del self._choices[1:]  # none of them helped, so spare the other samples
        return fallback

    def _candidates(self, number: int, supplied: Mapping[str, Any]) -> Iterator[tuple[Choice, Feed]]:
        tried: list[object] = []
        for choice in self._choices if self._feeds.generates(supplied) else self._choices[:1]:
            try:
                feed = self._feeds.make(number, choice, supplied)
            except TooLarge:
                if not tried:
                    raise
                continue
            if (recipe := (feed.sizes, feed.why)) not in tried:
                tried.append(recipe)
                yield choice, feed

    def _note_retry(self, failed: _Trial, choice: Choice) -> None:
        cause = f"failed ({failed.sample.errors['A']})" if failed.sample.errors else "gave only NaN"
        self._notes.append(
            f"Both models {cause} on the inputs first tried for sample {failed.sample.number}, "
            f"so it has {choice.description}."
        )

    def _attempt(self, number: int, feed: Feed) -> _Trial:
        model_a, model_b = seeding.seeded(*self._models, self._options.names, self._options.seed, number)
        runs = {
            "A": Run(model_a, self._options.runtime_a, feed.a, {}),
            "B": Run(model_b, self._options.runtime_b or Runtime(), feed.b, {}),
        }
        errors: dict[str, str] = {}
        timed_out = False
        try:
            for side, run in runs.items():
                self._session(side, run).load(f"{side} ({run.model.name})")
            for side, run in runs.items():
                runs[side], error = self._execute(side, run)
                errors |= error
        except Timeout as error:
            errors, timed_out = {side: str(error)}, True
        sizes = ", ".join(f"{name}={feed.sizes[name]}" for name in self._feeds.dimensions.names[:6])
        readings = self._read(runs["A"], runs["B"])
        sample = Sample(number, readings, errors, timed_out, sizes, tuple(_fed(number, feed)))
        return _Trial(sample, feed, runs["A"], runs["B"])

    def _session(self, side: str, run: Run) -> Session:
        """A freshly seeded model gets a new session, so its draws never depend on earlier runs."""
        model, runtime, session = self._sessions.get(side, (None, None, None))
        if session is None or model is not run.model or runtime != run.runtime:
            if session:
                session.close()
            session = Session(self._worker, run.model.proto, run.runtime)
            self._sessions[side] = run.model, run.runtime, session
        return session

    def _execute(self, side: str, run: Run) -> tuple[Run, dict[str, str]]:
        try:
            results = self._session(side, run).run(run.feed)
        except Timeout:
            raise
        except RunError as error:
            return run, {side: str(error)}
        return run._replace(outputs=dict(zip(run.model.main.outputs, results, strict=True))), {}

    def _read(self, a: Run, b: Run, with_metrics: bool = True) -> dict[Port, Reading]:
        readings = {}
        for port in self._outputs:
            x, y = a.outputs.get(port.a or ""), b.outputs.get(port.b or "")
            if port.a not in a.outputs or port.b not in b.outputs:
                readings[port] = Reading(metrics.Gap(elements.shape(x), elements.shape(y), problem="absent"))
                continue
            gap, row_a, row_b = metrics.measure(x, y), elements.flatten(x)[1], elements.flatten(y)[1]
            differs = not gap.equal and not gap.problem
            readings[port] = Reading(
                gap,
                typical=metrics.typical(row_a) if gap.bits else 0.0,
                only_nan=elements.only_nan(x) and elements.only_nan(y),
                blank=not row_a.size or (gap.bits > 0 and not (np.isfinite(row_a) & (row_a != 0)).any()),
                spooled=self._spool.put(row_a, row_b) if differs else None,
                metrics=self._measure(port, x, y) if with_metrics and not gap.problem else (),
            )
        return readings

    def _measure(self, port: Port, a: Any, b: Any) -> tuple[float, ...]:
        figures = []
        for name, metric in self._options.metrics.items():
            arrays = (np.array(v if isinstance(v, np.ndarray) else elements.flatten(v)[1]) for v in (a, b))
            try:
                figures.append(float(metric(*arrays)))
            except Exception as error:  # the user's own code
                raise OptionError(
                    f"The metric {name!r} failed on the output {port.name!r}: {error!r}. It must take two "
                    "arrays and return a number; outputs=[...] leaves out those that it does not suit."
                ) from error
        return tuple(figures)


def _fed(number: int, feed: Feed) -> Iterator[Fed]:
    for port, why in feed.why.items():
        value = feed.value(port)
        dtype, extent = elements.summary(value)
        yield Fed(number, port.name, dtype, elements.shape(value), extent, why)

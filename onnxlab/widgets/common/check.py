"""A comparison that follows its controls."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import fields
from inspect import signature
from itertools import tee
from typing import Any

from onnxlab import progress
from onnxlab.comparing import Comparison, compare, report
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.graph import Model
from onnxlab.inputs.dimensions import CHOICES, Dimensions
from onnxlab.inputs.ports import pair_ports
from onnxlab.verdict.judging import default_rtol
from onnxlab.verdict.options import Tolerances
from onnxlab.views import html
from onnxlab.widgets.common import snapshot
from onnxlab.widgets.common.controls import Controls
from onnxlab.widgets.common.elements import Text, mark
from onnxlab.wording import shorten, suggest

_FEEDING = ("inputs", "seed", "samples", "dims", "ranges", "fill", "timeout", "runtime_a")
_LONGEST_REASON = 2_000
_OPTIONS = list(signature(compare).parameters)[2:]
_TOLERANCES = [field.name for field in fields(Tolerances)]


class Check:
    """Runs the models when they or their inputs change, and otherwise only judges them again."""

    def __init__(self, options: Mapping[str, Any], request: Callable[[bool], None]) -> None:
        inputs = options.get("inputs")
        self._replay: Iterator[Any] | None = map(deepcopy, inputs) if isinstance(inputs, Iterator) else None
        self._given, self._request = options, request
        self.controls, self.verdict, self.outputs = (
            Controls(options, self._changed),
            Text(),
            Text("onnxlab-outputs"),
        )
        self.comparison: Comparison | None = None
        self.error: OnnxLabError | None = None
        self._options = dict(options)  # those behind the result
        self._ran: object = None

    def update(self, a: Model, b: Model) -> None:
        chosen = self.controls.chosen
        options = {**self._given, **chosen}
        wanted = a, b, {name: value for name, value in chosen.items() if name not in _TOLERANCES}
        tolerances = {name: options.get(name) for name in _TOLERANCES}
        if wanted != self._ran:
            self._run(a, b, options)
        elif self.comparison is not None and any(self._options.get(n) != tolerances[n] for n in tolerances):
            self.comparison = self.comparison.rejudge(**tolerances)
        self._ran, self._options = wanted, options
        self._show()
        self.fade(self.controls.chosen is not chosen)

    def clear(self) -> None:
        self.comparison = self.error = self._ran = None
        self.verdict.value = self.outputs.value = ""

    def close(self) -> None:
        self.comparison = self.error = self._ran = self._replay = None

    def code(self, a: str, b: str) -> str:
        return "comparison = " + snapshot.call("compare", a, b, **{"seed": 0} | self._options)

    def for_a(self) -> dict[str, Any]:
        """The options that it took to run A, which a rewrite of A will need too."""
        options = {name: value for name, value in self._rewound(self._options).items() if name in _FEEDING}
        return options | {"runtime_b": options["runtime_a"]} if "runtime_a" in options else options

    def _rewound(self, options: dict[str, Any]) -> dict[str, Any]:
        """An iterator of inputs would be used up by one run."""
        if self._replay is None:
            return options
        self._replay, fresh = tee(self._replay)
        return options | {"inputs": fresh}

    def _changed(self, rerun: bool) -> None:
        self.fade(True)
        self._request(rerun)

    def fade(self, stale: bool) -> None:
        """An old verdict must not pass for that of the new settings."""
        for text in (self.verdict, self.outputs):
            mark(text, "onnxlab-stale", stale)

    def _run(self, a: Model, b: Model, options: dict[str, Any]) -> None:
        self.comparison = self.error = self._ran = None
        self.fade(True)
        progress.report("Loading both models")
        try:
            self.comparison = compare(a, b, **self._rewound(options))
        except OnnxLabError as error:
            if isinstance(error, OptionError) and not self.controls.chosen:
                raise  # the caller's mistake; one made with the controls is shown, to be mended there
            self.error = error.with_traceback(None)
        found = self.comparison is not None and self.comparison._evidence.dimensions
        self.controls.show_sizes(found or {**_usual_sizes(a, b), **(options.get("dims") or {})})

    def _show(self) -> None:
        if (comparison := self.comparison) is None:
            self.verdict.value, self.outputs.value = _banner("Not compared", str(self.error), "bad"), ""
            return
        word = comparison.verdict
        self.verdict.value = _banner(word.capitalize(), comparison.reason, report.TONES[word])
        self.outputs.value = html.table(report.brief_outputs(comparison), 6)
        if (worst := comparison._judge.worst) and worst.reading.gap.bits:
            rtol = comparison._tolerances.of("rtol", worst.port[:2])
            rtol = default_rtol(comparison._evidence, worst.reading.gap.bits) if rtol is None else rtol
            typical = worst.reading.typical or 1.0  # it is not measured where the outputs are equal
            self.controls.show_defaults({"rtol": rtol, "atol": rtol * typical})


def known_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in options:
        if name not in _OPTIONS:
            raise OptionError(f"{name!r} is no option of compare.{suggest(name, _OPTIONS)}")
    return options


def _banner(word: str, text: str, tone: str) -> html.Html:
    """However long the names in it, the verdict has room in a snapshot."""
    return html.verdict(word, shorten(text, _LONGEST_REASON), tone)


def _usual_sizes(a: Model, b: Model) -> dict[str, int]:
    """Without a run. The boxes may be just what it takes to get one."""
    dimensions = Dimensions(a, b, pair_ports(a, b, {})[0], {})
    sizes = dimensions.sizes(CHOICES[0], 0, {})
    return {name: sizes[name] for name in dimensions.names}

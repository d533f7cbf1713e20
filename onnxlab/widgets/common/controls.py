"""Sliders and boxes for the options of `compare`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import ipywidgets as w

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.inputs.dimensions import CHOICES, Dimensions
from onnxlab.inputs.feeds import FILLS
from onnxlab.inputs.ports import pair_ports
from onnxlab.runners import Runtime
from onnxlab.runners.settings import ENGINES, LEVELS, as_runtime
from onnxlab.verdict.execution.seeding import random_nodes
from onnxlab.widgets.common import STATIC
from onnxlab.widgets.common.elements import Hint, Scripted, Text, box, hint, mark, show
from onnxlab.widgets.common.host import reporting
from onnxlab.widgets.common.runs import Result
from onnxlab.wording import plain, quote

_LOWEST, _HIGHEST, _NOTCH = -10, 2, 0.25  # of the tolerance sliders, in powers of ten
_LARGEST_WHOLE = 2**53  # a browser's numbers are exact up to here
_TOLERANCES = {
    "atol": (1e-4, "An element passes when |a − b| ≤ atol + rtol·|a|. By default, what rounding explains."),
    "rtol": (1e-4, "An element passes when |a − b| ≤ atol + rtol·|a|."),
    "max_rel_l2": (1e-2, "Move this to judge each output as a whole, by its relative L2 error."),
}
_PLAIN = "all, A too"  # what `compare` does when it is given no runtime
_LEVEL = "ONNX Runtime's level for B. With a level for B alone, A is not optimized unless runtime_a says so."
_FREE_SIZE = "The size of this dynamic dimension. Until it is set, it varies from sample to sample."

Meaning = Callable[[Any], dict[str, Any]]  # the options that a control's value stands for


class Typing(Scripted):
    """Sends what is typed into a control as it is. ipywidgets would clamp it, or ignore it if unchanged."""

    _esm = STATIC / "typing.js"


class Controls(w.Box):
    """A control that nobody has touched shows the option as given, or its default, and decides nothing."""

    def __init__(
        self, given: Mapping[str, Any], on_change: Callable[[bool], None], has_engine: bool = True
    ) -> None:
        """`on_change` is told whether the models must run again. A B that is a function has no engine."""
        self._has_engine = has_engine
        self._given, self._on_change = given, on_change
        self.on_reset: Callable[[], None] = lambda: None
        self._unused: set[str] = set()  # the options that had no effect on the last run
        self.chosen: dict[str, Any] = {}  # replaced, never changed: another thread reads it
        self._meanings: dict[w.ValueWidget, Meaning] = {}
        self._resting: dict[w.ValueWidget, Any] = {}
        self._touched: set[w.ValueWidget] = set()
        self._placing = False  # true while a typed value is put into its control
        seed = given["seed"] if isinstance(given.get("seed"), Integral) else 0
        self._seed = w.IntSlider(seed, 0, max(100, seed), description="seed", **hint("Seed of the inputs"))
        self._sliders = {name: _log_slider(name, given.get(name)) for name in _TOLERANCES}
        self._fill = _menu("fill", FILLS, given.get("fill"), "What generated inputs hold")
        self._runtime = as_runtime(given.get("runtime_b"))
        is_plain = self._runtime is None and given.get("runtime_a") is None
        levels = (_PLAIN, *LEVELS) if is_plain else LEVELS
        engine = _engine_name(self._runtime)
        self._engine = _menu(
            "engine", tuple(dict.fromkeys([*ENGINES, engine])), engine, "The engine that runs B"
        )
        self._level = _menu("optimization", levels, getattr(self._runtime, "optimization", None), _LEVEL)
        self._about_a = Hint("A is not optimized.")
        self._sizes: dict[str, w.IntText] = {}
        self._reset = w.Button(description="Reset", tooltip="Go back to the first settings")
        self._reset.on_click(lambda _: self._restore())
        self._boxes = box("onnxlab-boxes", self._fill, self._engine, self._level, self._about_a, self._reset)
        self._refusal, self._typing = Text(), Typing()
        self._typing.on_msg(lambda _, message, __: self._typed(message))
        sliders = box("onnxlab-sliders", self._seed, *self._sliders.values())
        super().__init__(
            [sliders, self._boxes, self._refusal, self._typing], _dom_classes=["onnxlab-controls"]
        )

        self._watch(self._seed, lambda seed: {"seed": seed})
        self._watch(self._fill, lambda fill: {"fill": fill})
        self._watch(self._level, lambda _: {"runtime_b": self._chosen_runtime()})
        for name in _TOLERANCES:
            self._watch_tolerance(name)
        self._watch(self._engine, lambda _: {"runtime_b": self._chosen_runtime()})
        self._dim()

    def follow(self, result: Result) -> None:
        """Show the sizes and the default tolerances that a run had, in the controls that decide nothing."""
        self._unused = set()
        if (comparison := result.comparison) is None:
            self._show_sizes({**_usual_sizes(result.a, result.b), **(self._options.get("dims") or {})})
            return
        limits = comparison.tolerances
        if len(limits) > 1:  # The sliders show those of the first output that fails.
            limits = limits.loc[comparison.outputs.status.eq("match").sort_values(kind="stable").index]
        usual = [(atol, rtol) for atol, rtol in zip(limits.atol, limits.rtol, strict=True) if rtol > 0]
        for name, value in zip(("atol", "rtol"), usual[0] if usual else (), strict=False):
            if self._options.get(name) is None:
                self._rest(self._sliders[name], _within_notches(value))
        if self._options.get("require") and limits.atol.isna().all():
            self._unused |= {"atol", "rtol"}
        if self._options.get("inputs") is not None and comparison.inputs.why.eq("given").all():
            self._unused |= {"fill", "dims"} if _draws(result, self._options) else {"fill", "dims", "seed"}
        self._show_sizes(comparison.dims)

    @property
    def _options(self) -> dict[str, Any]:
        return {**self._given, **self.chosen}

    def _chosen_runtime(self) -> Runtime | None:
        """The settings that were given belong to the engine that was given."""
        is_given = self._engine.value == _engine_name(self._runtime)
        runtime = self._runtime if is_given else Runtime(engine=self._engine.value)
        if self._level in self._touched and self._level.value != _PLAIN:
            return replace(runtime or Runtime(), optimization=self._level.value)
        return runtime

    def _show_sizes(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            if name not in self._sizes:
                self._add_size(name, size)
            elif self._sizes[name] not in self._touched:
                self._rest(self._sizes[name], size)
        self._boxes.children = [
            *self._sizes.values(),
            self._fill,
            self._engine,
            self._level,
            self._about_a,
            self._reset,
        ]
        self._dim()

    def _add_size(self, name: str, size: int) -> None:
        label = re.sub(r"[$\\]", r"\\\g<0>", plain(name))  # MathJax reads descriptions
        control = w.IntText(size, description=label, **hint(_FREE_SIZE))
        self._sizes = self._sizes | {name: control}
        self._watch(control, lambda size: {"dims": {**(self._options.get("dims") or {}), name: size}})

    def _watch_tolerance(self, name: str) -> None:
        # max_rel_l2 replaces the element test, so the slider that moved last decides which test applies.
        self._watch(self._sliders[name], lambda value: {"max_rel_l2": None, name: value})

    def _watch(self, control: w.ValueWidget, meaning: Meaning) -> None:
        def changed(change: Any) -> None:
            if not self._placing and (control in self._touched or change.new != self._resting[control]):
                is_notch = isinstance(change.new, float)
                self._choose(control, float(f"{change.new:.3g}") if is_notch else change.new)

        control.add_class(f"onnxlab-control-{len(self._meanings)}")
        self._meanings[control], self._resting[control] = meaning, control.value
        control.observe(changed, "value")

    def _choose(self, control: w.ValueWidget, value: Any) -> None:
        self._touched.add(control)
        self.chosen, self._refusal.value = self.chosen | self._meanings[control](value), ""
        self._dim()
        self._on_change(control not in self._sliders.values())

    def _typed(self, message: dict[str, Any]) -> None:
        """A typed value is taken exactly, with its slider stretched to hold it, or refused with a reason."""
        control = list(self._meanings)[message["control"]]
        with reporting(self._refusal):
            is_tolerance = control in self._sliders.values()
            value = _number(control.description, message["text"], whole=not is_tolerance)
            self._placing = True
            try:
                _place(control, value)
            finally:
                self._placing = False
            self._choose(control, value)
        self._typing.send(message | {"value": control.value})

    def _rest(self, control: w.ValueWidget, value: Any) -> None:
        self._resting[control] = value
        control.value = value

    def _restore(self) -> None:
        self.chosen, self._touched, self._refusal.value = {}, set(), ""
        for control, value in list(self._resting.items()):
            control.value = value
        self._dim()
        self.on_reset()
        self._on_change(True)

    def _dim(self) -> None:
        """Fade the controls whose value is not in force."""
        options = self._options
        whole = options.get("max_rel_l2") is not None
        for name, slider in self._sliders.items():
            mark(slider, "onnxlab-idle", name in self._unused or whole != (name == "max_rel_l2"))
            # A log scale has no place for 0, so the slider's least value is shown rounded to that.
            slider.readout_format = ".0f" if options.get(name) == 0 else ".2e"
        mark(self._seed, "onnxlab-idle", "seed" in self._unused)
        mark(self._fill, "onnxlab-idle", "fill" in self._unused)
        show(self._engine, self._has_engine)
        # Other engines optimize as they see fit.
        show(self._level, self._has_engine and self._engine.value == "onnxruntime")
        show(self._about_a, options.get("runtime_a") is None and options.get("runtime_b") is not None)
        for name, control in self._sizes.items():
            mark(control, "onnxlab-idle", "dims" in self._unused)
            mark(control, "onnxlab-free", name not in (options.get("dims") or ()))


def _draws(result: Result, options: Mapping[str, Any]) -> bool:
    """Whether anything but the inputs depends on the seed."""
    models = (each for each in (result.a, result.b) if isinstance(each, Model))
    return bool(options.get("search")) or any(map(random_nodes, models))


def _engine_name(runtime: object) -> str:
    engine = getattr(runtime, "engine", "onnxruntime")
    return engine if isinstance(engine, str) else "your function"


def _number(name: str, text: str, whole: bool) -> float:
    try:
        value = (int if whole else float)(text.replace("−", "-"))
    except ValueError:
        value = -1
    if not 0 <= value <= _LARGEST_WHOLE:
        kind = "a whole number" if whole else "a number, such as 1e-3,"
        raise OptionError(f"{name} cannot be {quote(text)}, and stays as it was. Type {kind} from 0 to 9e15.")
    return value


def _place(control: w.ValueWidget, value: float) -> None:
    """The range goes first. If both came at once, the browser would clamp the value to the old range."""
    if isinstance(control, w.FloatLogSlider):
        value = max(value, 1e-300) if value else control.base**control.min  # It has no place for 0.
        power = math.log10(value)
        control.min, control.max = min(control.min, math.floor(power)), max(control.max, math.ceil(power))
    elif isinstance(control, w.IntSlider):
        control.max = max(control.max, value)
    control.value = value


def _within_notches(value: float) -> float:
    return min(max(value, 10.0**_LOWEST), 10.0**_HIGHEST)


def _usual_sizes(a: object, b: object) -> dict[str, int]:
    """Without a run. The boxes may be just what it takes to get one."""
    models = [each for each in (a, b) if isinstance(each, Model)]
    if not models:
        return {}
    dimensions = Dimensions(models[0], models[-1], pair_ports(models[0], models[-1], {})[0], {})
    sizes = dimensions.sizes(CHOICES[0], 0, {})
    return {name: sizes[name] for name in dimensions.names}


def _log_slider(name: str, given: object) -> w.FloatLogSlider:
    value, tooltip = _TOLERANCES[name]
    if isinstance(given, Real) and not math.isnan(given):
        value = min(float(given), 1e30) if float(given) > 0 else 10.0**_LOWEST
    power = math.log10(value)
    low, high = min(_LOWEST, math.floor(power)), max(_HIGHEST, math.ceil(power))
    slider = w.FloatLogSlider(value, min=low, max=high, step=_NOTCH, description=name, **hint(tooltip))
    # While updates are continuous, the browser snaps a value to the nearest notch and sends that back.
    slider.continuous_update = False
    return slider


def _menu(name: str, choices: tuple[str, ...], given: object, tooltip: str) -> w.Dropdown:
    value = given if given in choices else choices[0]
    return w.Dropdown(options=choices, value=value, description=name, **hint(tooltip))

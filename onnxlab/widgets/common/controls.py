"""Sliders and boxes for the options of `compare`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import ipywidgets as w

from onnxlab.inputs.feeds import FILLS
from onnxlab.runners import Runtime
from onnxlab.runners.settings import LEVELS
from onnxlab.widgets.common.elements import box, mark
from onnxlab.wording import plain

_LOWEST, _HIGHEST, _NOTCH = -10, 2, 0.25  # of the tolerance sliders, in powers of ten
_TOLERANCES = {
    "atol": (1e-4, "An element passes when |a − b| ≤ atol + rtol·|a|. By default, rtol × the median |a|."),
    "rtol": (1e-4, "An element passes when |a − b| ≤ atol + rtol·|a|."),
    "max_rel_l2": (1e-2, "Move this to judge each output as a whole, by its relative L2 error."),
}
_FREE_SIZE = "The size of this dynamic dimension. Until it is set, it varies from sample to sample."


class Controls(w.Box):
    """A control that nobody has touched shows the option as given, or its default, and decides nothing."""

    def __init__(self, given: Mapping[str, Any], on_change: Callable[[bool], None]) -> None:
        """`on_change` is told whether the models must run again."""
        self._given, self._on_change = given, on_change
        self.chosen: dict[str, Any] = {}  # replaced, never changed: another thread reads it
        self._resting: dict[w.ValueWidget, Any] = {}
        self._touched: set[w.ValueWidget] = set()
        seed = given["seed"] if isinstance(given.get("seed"), Integral) else 0
        self._seed = w.IntSlider(
            seed, min=0, max=max(100, seed), description="seed", tooltip="Seed of the inputs"
        )
        self._sliders = {name: _log_slider(name, given.get(name)) for name in _TOLERANCES}
        self._fill = _menu("fill", FILLS, given.get("fill"), "What generated inputs hold")
        level = getattr(given.get("runtime_b"), "optimization", None)
        self._level = _menu("optimization", LEVELS, level, "ONNX Runtime's optimisation level for B")
        self._sizes: dict[str, w.BoundedIntText] = {}
        self._reset = w.Button(description="Reset", tooltip="Go back to the first settings")
        self._reset.on_click(lambda _: self._restore())
        self._boxes = box("onnxlab-boxes", self._fill, self._level, self._reset)
        sliders = box("onnxlab-sliders", self._seed, *self._sliders.values())
        super().__init__([sliders, self._boxes], _dom_classes=["onnxlab-controls"])

        self._watch(self._seed, lambda seed: {"seed": seed})
        self._watch(self._fill, lambda fill: {"fill": fill})
        runtime = given.get("runtime_b") or Runtime()
        self._watch(self._level, lambda level: {"runtime_b": replace(runtime, optimization=level)})
        for name in _TOLERANCES:
            self._watch_tolerance(name)
        self._dim()

    @property
    def _options(self) -> dict[str, Any]:
        return {**self._given, **self.chosen}

    def show_defaults(self, tolerances: Mapping[str, float]) -> None:
        """Put the sliders that decide nothing where the defaults are."""
        for name, value in tolerances.items():
            if self._options.get(name) is None:
                self._rest(self._sliders[name], min(max(value, 10.0**_LOWEST), 10.0**_HIGHEST))

    def show_sizes(self, sizes: Mapping[str, int]) -> None:
        """A box for each dynamic dimension."""
        for name, size in sizes.items():
            if name not in self._sizes:
                self._add_size(name, size)
            elif self._sizes[name] not in self._touched:
                self._rest(self._sizes[name], size)
        self._boxes.children = [*self._sizes.values(), self._fill, self._level, self._reset]
        self._dim()

    def _add_size(self, name: str, size: int) -> None:
        label = re.sub(r"[$\\]", r"\\\g<0>", plain(name))  # MathJax reads descriptions
        control = w.BoundedIntText(size, min=0, max=2**31, description=label, tooltip=_FREE_SIZE)
        self._sizes = self._sizes | {name: control}
        self._watch(control, lambda size: {"dims": {**(self._options.get("dims") or {}), name: size}})

    def _watch_tolerance(self, name: str) -> None:
        # max_rel_l2 replaces the element test, so the slider that moved last decides which test applies.
        self._watch(self._sliders[name], lambda value: {"max_rel_l2": None, name: float(f"{value:.3g}")})

    def _watch(self, control: w.ValueWidget, meaning: Callable[[Any], dict[str, Any]]) -> None:
        def changed(change: Any) -> None:
            if control in self._touched or change.new != self._resting[control]:
                self._touched.add(control)
                self.chosen = self.chosen | meaning(change.new)
                self._dim()
                self._on_change(control not in self._sliders.values())

        self._resting[control] = control.value
        control.observe(changed, "value")

    def _rest(self, control: w.ValueWidget, value: Any) -> None:
        self._resting[control] = value
        control.value = value

    def _restore(self) -> None:
        self.chosen, self._touched = {}, set()
        for control, value in list(self._resting.items()):
            control.value = value
        self._dim()
        self._on_change(True)

    def _dim(self) -> None:
        """Fade the controls whose value is not in force."""
        options = self._options
        whole = options.get("max_rel_l2") is not None
        for name, slider in self._sliders.items():
            mark(slider, "onnxlab-idle", whole != (name == "max_rel_l2"))
        for name, control in self._sizes.items():
            mark(control, "onnxlab-free", name not in (options.get("dims") or ()))


def _log_slider(name: str, given: object) -> w.FloatLogSlider:
    value, tooltip = _TOLERANCES[name]
    if isinstance(given, Real) and not math.isnan(given):
        value = min(float(given), 1e30) if float(given) > 0 else 10.0**_LOWEST
    power = math.log10(value)
    low, high = min(_LOWEST, math.floor(power)), max(_HIGHEST, math.ceil(power))
    slider = w.FloatLogSlider(value, min=low, max=high, step=_NOTCH, description=name, tooltip=tooltip)
    # While updates are continuous, the browser snaps a value to the nearest notch and sends that back.
    slider.continuous_update, slider.readout_format = False, ".2e"
    return slider


def _menu(name: str, choices: tuple[str, ...], given: object, tooltip: str) -> w.Dropdown:
    value = given if given in choices else choices[0]
    return w.Dropdown(options=choices, value=value, description=name, tooltip=tooltip)

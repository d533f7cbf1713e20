"""The diff explorer."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from onnxlab.comparing import Comparison, is_reference, subject
from onnxlab.comparing.subject import Identity, Subject
from onnxlab.diffing import Diff, diff
from onnxlab.diffing.places import Places
from onnxlab.diffing.report import headline
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.graph import Model, as_model
from onnxlab.runners.modules import is_module
from onnxlab.views import html, naming
from onnxlab.views.report import Section, as_html
from onnxlab.widgets.common import snapshot
from onnxlab.widgets.common.controls import Controls
from onnxlab.widgets.common.elements import Hint, Text, box, show
from onnxlab.widgets.common.panel import Panel
from onnxlab.widgets.common.runs import TOLERANCES, Result, Runs
from onnxlab.widgets.common.variables import sparing, unpack
from onnxlab.widgets.common.verdict import Verdict
from onnxlab.widgets.explorer.advice import next_step
from onnxlab.widgets.explorer.culprits_page import CulpritsPage
from onnxlab.widgets.explorer.fed_shapes import FedShapes
from onnxlab.widgets.explorer.labs import Labs
from onnxlab.widgets.explorer.page import Page
from onnxlab.widgets.explorer.repair_page import RepairPage
from onnxlab.widgets.explorer.rules_page import RulesPage
from onnxlab.widgets.explorer.run_pages import InputsPage, OutputsPage
from onnxlab.widgets.explorer.speed_page import SpeedPage
from onnxlab.widgets.explorer.steps_page import StepsPage
from onnxlab.widgets.explorer.structure_pages import ChangesPage, NodesPage, WeightsPage
from onnxlab.widgets.explorer.tabs import Tabs
from onnxlab.widgets.explorer.viewer import Viewer
from onnxlab.widgets.lab.lab import PatternLab
from onnxlab.wording import plain


def explore(
    a: Any,
    b: Any,
    *,
    run: bool = True,
    layers: bool = False,
    synchronous: bool | None = None,
    **options: Any,
) -> "Explorer":
    """Diff and compare two models in an interactive view.

    Args:
        a, b: The reference and the model to judge, in any form that `compare` takes. If one is a torch
            module or a function, the view has no structural part.
        run: False only diffs the graphs.
        layers: True opens the view on the culprits.
        synchronous: True does a control's work before its callback returns, and not in the background.
            That is the default on Colab and outside a notebook.
        options: Those of `compare`. The controls start from them.

    Raises:
        ModelError: A model cannot be read. One that cannot run is reported in the view.
        OptionError: An option is wrong.

    Example:
        view = onnxlab.explore("model.onnx", "model_int8.onnx", max_rel_l2=0.05)
        view.comparison.culprits
    """
    arguments, variables = unpack({"a": a, "b": b, **options})
    try:
        a, b = _loaded(arguments.pop("a")), _loaded(arguments.pop("b"))
        return Explorer(a, b, arguments, variables, run, layers, synchronous)
    except KeyboardInterrupt:
        pass  # Where it struck is of no interest.
    raise KeyboardInterrupt


def open_on(
    comparison: Comparison, a: Any, b: Any, options: Mapping[str, Any], synchronous: bool, code: str = ""
) -> "Explorer":
    """The view of a comparison that has been made with these models and options. Nothing runs again.

    `code` gives that comparison, where the models or the inputs are not the user's own.
    """
    arguments, variables = unpack({"a": a, "b": b, **options})
    a, b = _loaded(arguments.pop("a")), _loaded(arguments.pop("b"))
    return Explorer(a, b, arguments, variables, True, False, synchronous, comparison, code)


def _loaded(given: Any) -> Any:
    """A model; or, as it is, a module, a function or a folder of stored outputs."""
    return given if is_reference(given) else as_model(given)


class Explorer(Panel):
    """What `explore` and `%onnxdiff` return."""

    def __init__(
        self,
        a: Any,
        b: Any,
        options: Mapping[str, Any],
        variables: Mapping[str, str],
        run: bool,
        layers: bool,
        synchronous: bool | None,
        made: Comparison | None = None,
        made_by: str = "",
    ) -> None:
        has_graphs = isinstance(a, Model) and isinstance(b, Model)
        if layers and not run:
            raise OptionError(
                "Layers are found by running the models. Ask for layers or for no run, not both."
            )
        if not (run or has_graphs):
            raise OptionError("A diff needs two graphs. A module or a function can only be run.")
        # All that can fail comes before the first widget: closing one that is loading upsets the browser.
        self._models, self._variables, self._runs = (a, b), variables, Runs(options)
        self._diff = diff(a, b) if has_graphs else None
        self._subject = Subject.of(a, b, {}).with_variables(variables)
        self._sources = {"A": self._subject.a, "B": self._subject.b}
        self._identities = subject.identities(self._sources)
        self._made_by, self._can_blame = made_by, has_graphs or is_module(a)
        if made is not None:
            self._runs.adopt(a, b, made)
        self._result = self._runs.result(a, b, {}) if run else None
        if layers and self._result and self._result.comparison is not None:
            _try_layers(self._result.comparison)

        super().__init__(synchronous)
        self._title.value = html.heading(
            (role, each.name, _remark(each, variables.get(role.lower())))
            for role, each in self._sources.items()
        )
        self._verdict, self._advice = Verdict(), Hint("", "onnxlab-result")
        self._structure, self._summary = Text(), Text("onnxlab-summary")
        self._controls = Controls(options, self._restart, isinstance(b, Model)) if run else None
        self._labs = Labs(variables, self._synchronous, self._host)
        self._viewer: Viewer | None = None
        self._shapes = FedShapes(self._runs)
        if self._diff is not None:
            self._structure.value = as_html([headline(self._diff.outline)])
            self._summary.value = html.table(self._diff.summary)
            self._viewer = Viewer(self._diff, Places.between(a, b), self._host, run, self._open_lab)
            self._viewer.map.labeller = self._shapes.label
        self._culprits = CulpritsPage(self._runs, variables, self._viewer, self._host) if run else None
        pages = self._pages()
        self._tabs = Tabs(pages, self._culprits if layers and self._culprits else pages[0], self._host)
        if self._controls:
            self._controls.on_reset = self._tabs.reset
        self._show_first_change()
        self._start(*self._layout(), below=self._labs.widget)

    @property
    def diff(self) -> Diff:
        """The structural diff. Raises `OptionError` if a side is no graph."""
        if self._diff is None:
            raise OptionError("A diff needs two graphs, and one side here is none. See `comparison`.")
        return self._diff

    @property
    def comparison(self) -> Comparison | None:
        """The result under the controls' settings, once it is ready. None if there was no run to its end."""
        self._wait()
        return self._result.comparison if self._result else None

    @property
    def lab(self) -> PatternLab | None:
        """The pattern lab that was opened last, if any."""
        return next(iter(self._labs.all), None)

    def retire(self) -> None:
        for lab in self._labs.all:
            lab.retire()
        super().retire()

    def _pages(self) -> list[Page]:
        host, viewer, culprits = self._host, self._viewer, self._culprits
        changes: list[Page] = []
        listings: list[Page] = []
        if self._diff is not None and viewer:
            changes = [ChangesPage(self._diff, viewer, host)]
            listings = [NodesPage(self._diff, viewer, host), WeightsPage(self._diff, viewer, host)]
            listings.append(RulesPage(self._diff, viewer, host, self._open_rule))
        if culprits is None or self._controls is None:
            return changes + listings
        outputs = OutputsPage(host, self._blame_sample if self._can_blame else None)
        inputs = InputsPage(host, viewer is not None)
        steps = [StepsPage(host, culprits.blame)] if self._runs.given.get("steps") else []
        if viewer is None:
            return [*steps, outputs, culprits, inputs]
        mending = RepairPage(self._runs, self._variables, self._models, self._controls, host)
        speed = SpeedPage(self._runs, self._variables, viewer, host)
        return [*steps, *changes, culprits, *listings, outputs, inputs, mending, speed]

    def _show_first_change(self) -> None:
        if self._diff is None or self._viewer is None:
            return
        self._viewer.on_select, self._viewer.on_level = self._tabs.follow, self._tabs.restrict
        if len(changes := self._diff.changes):
            self._viewer.show_region(changes.regions[0][0], follow=False)
        else:
            self._viewer.show_overview()

    def _layout(self) -> list[Any]:
        verdict, viewer, culprits = self._verdict, self._viewer, self._culprits
        numbers = box("onnxlab-stack", verdict.outputs, *filter(None, [self._controls]))
        show(self._summary, viewer is not None)
        show(numbers, self._controls is not None)
        return [
            self._structure,
            verdict.banner,
            self._advice,
            box("onnxlab-figures", self._summary, numbers),
            self._tabs.widget,
            *([viewer.widget] if viewer else []),
            *([box("onnxlab-actions", culprits.plot_button), culprits.values] if culprits else []),
            *([viewer.details] if viewer else []),
        ]

    def _refresh(self) -> None:
        if self._controls:
            chosen = self._controls.chosen
            if self._result is None or self._result.chosen != chosen:
                self._result = None
            self._show(self._runs.result(*self._models, chosen))
        self._caught_up()
        self._tabs.work()
        if self._culprits and self._culprits.culprits is not None:
            self._advise()
        sample = self._culprits.sample if self._culprits else None
        if self._viewer and self._result and self._shapes.update(self._result, sample):
            self._viewer.repaint()
            self._viewer.map.relabel()

    def _show(self, result: Result) -> None:
        assert self._controls
        with self._host.painting:
            self._result = result
            self._verdict.show(result)
            self._controls.follow(result)
            self._tabs.update(result)
            self._advise()

    def _advise(self) -> None:
        comparison = self._result.comparison if self._result else None
        culprits = self._culprits.culprits if self._culprits and self._can_blame else pd.DataFrame()
        advice = "" if comparison is None else next_step(comparison, culprits, self._diff)
        self._advice.say(advice)

    def _blame_sample(self, sample: int) -> None:
        assert self._culprits
        self._culprits.blame(sample)
        self._tabs.turn_to(self._culprits)

    def _release(self) -> None:
        self._result = None
        self._runs.close()
        for page in self._tabs.pages:
            page.release()

    def _open_lab(self) -> None:
        assert self._viewer
        piece = self._viewer.piece()
        self._labs.open(self._sources[piece.side.upper()], piece, self._options)

    def _open_rule(self, rule: str) -> None:
        self._labs.open_rule(self._sources["A"], rule, self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return self._runs.options(self._controls.chosen) if self._controls else {}

    def _heading(self) -> str:
        return self._subject.title

    def _parts(self) -> tuple[list[html.Html], Section]:
        verdict, pages = self._verdict, dict(self._tabs.snapshots())
        first = pages.pop(self._tabs.pages[0], html.Html())
        parts = [
            self._structure.html,
            verdict.banner.html,
            html.beside(self._summary.html, verdict.outputs.html),
            first,
            self._viewer.snapshot() if self._viewer else html.Html(),
            self._culprits.values.html if self._culprits else html.Html(),
            *pages.values(),
            *(lab.snapshot() for lab in self._labs.all),
        ]
        return parts, subject.reproduction(self._code(), self._identities)

    def _code(self) -> list[str]:
        lines, shown = [], []
        if self._viewer:
            lines.append(f"diff = onnxlab.diff({self._subject.a.code}, {self._subject.b.code})")
            shown += ["diff", *self._viewer.shown_code()]
        if self._verdict.subject:
            lines.append(f"comparison = {self._call(self._verdict.subject)}")
            shown.insert(0, "comparison")
        for page in self._tabs.pages:
            code = page.code()
            lines, shown = [*lines, *code.lines], [*shown, *code.shown]
        return snapshot.displaying(lines, shown)

    def _call(self, about: Subject) -> str:
        """A comparison that was made elsewhere may have sides and inputs that no other code can name."""
        chosen = self._result.chosen if self._result else {}
        if not self._made_by or not set(chosen) <= set(TOLERANCES):
            return about.with_variables(self._variables).call()
        tolerances = ", ".join(f"{name}={value!r}" for name, value in chosen.items())
        return f"{self._made_by}.rejudge({tolerances})" if chosen else self._made_by

    def _as_text(self) -> str:
        parts = [] if self._diff is None else [repr(self._diff)]
        if (result := self._result) and result.comparison is None:
            parts.append(plain(f"Not compared: {naming.without_folders(str(result.error))}"))
        elif result:
            parts.append(repr(result.comparison))
        return "\n\n".join(parts) or "<Explorer>"


def _remark(source: Identity, variable: str | None) -> str:
    """Two models in memory often have one name, so their variables tell them apart."""
    return (
        f"in {sparing(variable)}, {source.size}".strip(", ") if variable and not source.path else source.size
    )


def _try_layers(comparison: Comparison) -> None:
    """Blame now, so that an interrupt finds no widget. The Culprits tab reports what goes wrong."""
    with suppress(OnnxLabError):
        comparison.layers  # noqa: B018

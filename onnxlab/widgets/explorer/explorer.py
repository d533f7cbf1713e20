"""The diff explorer."""

from collections.abc import Mapping
from typing import Any

from onnxlab.comparing import Comparison
from onnxlab.diffing import Diff, diff, headline
from onnxlab.errors import OptionError
from onnxlab.graph import Model, ModelLike, as_model
from onnxlab.views import html
from onnxlab.widgets.common import markup, snapshot
from onnxlab.widgets.common.check import Check, known_options
from onnxlab.widgets.common.elements import Text, box, show
from onnxlab.widgets.common.panel import Panel
from onnxlab.widgets.explorer.tabs import Tabs
from onnxlab.widgets.explorer.viewer import Viewer
from onnxlab.widgets.lab.lab import PatternLab
from onnxlab.wording import plain


def explore(
    a: ModelLike,
    b: ModelLike,
    *,
    run: bool = True,
    layers: bool = False,
    synchronous: bool | None = None,
    **options: Any,
) -> "Explorer":
    """Diff and compare two models in an interactive view. The `options` are those of `compare`.

    With `run=False` no model is run. With `layers=True` the view opens on the culprits. With
    `synchronous=True` a control's work is done before its callback returns, and not in the background; that
    is the default on Colab and outside a notebook.
    """
    spelled = snapshot.spell(a, "a"), snapshot.spell(b, "b")
    return Explorer(as_model(a), as_model(b), spelled, options, run, layers, synchronous)


class Explorer(Panel):
    """What `explore` and `%onnxdiff` return."""

    def __init__(
        self,
        a: Model,
        b: Model,
        spelled: tuple[str, str],
        options: Mapping[str, Any],
        run: bool,
        layers: bool,
        synchronous: bool | None,
    ) -> None:
        known_options(options)
        if layers and not run:
            raise OptionError(
                "Layers are found by running the models. Ask for layers or for no run, not both."
            )
        self._models, self._spelled, self._diff = (a, b), spelled, diff(a, b)
        self._identities = snapshot.identities({"A": a, "B": b})
        super().__init__(synchronous)
        self._title.value = markup.heading([("A", a.name, snapshot.size(a)), ("B", b.name, snapshot.size(b))])
        self._check = Check(options, self._request) if run else None
        self._viewer = Viewer(self._diff, self._action)
        self._tabs = Tabs(
            self._diff, self._viewer, self._action, self._request, run, "Culprits" if layers else "Changes"
        )
        self._structure, self._summary = Text(), Text("onnxlab-summary")
        self._structure.value = html.verdict(
            *headline(self._diff), "good" if self._diff.same_graph else "warn"
        )
        self._summary.value = html.table(self._diff.summary)
        self._annex = box("onnxlab-stack")  # holds the pattern lab, once a region is opened there
        self._arrange()
        changes = self._diff.changes
        self._viewer.show_region(changes.regions[0][0] if len(changes) else None)
        self._start()
        self._tabs.show_first_culprit()

    @property
    def diff(self) -> Diff:
        return self._diff

    @property
    def comparison(self) -> Comparison | None:
        """The result under the controls' settings, once it is ready. None if the models were not run."""
        self._wait()
        return self._check.comparison if self._check else None

    @property
    def lab(self) -> PatternLab | None:
        """The pattern lab that "Open as pattern" opened last, if any."""
        return next(iter(self._annex.children), None)

    def _arrange(self) -> None:
        viewer, check = self._viewer, self._check
        tools = box(
            "onnxlab-tools",
            self._button("‹ Previous", lambda: viewer.step(-1), "The previous region"),
            self._button("Next ›", lambda: viewer.step(1), "The next region"),
            self._button("Overview", lambda: viewer.show_region(None), "All regions at once"),
            self._button("Open as pattern", self._open_lab, "Look for this region in the pattern lab"),
        )
        show(tools, len(self._diff.regions) > 0)
        numbers = [box("onnxlab-stack", check.outputs, check.controls)] if check else []
        self._frame(
            self._structure,
            *([check.verdict] if check else []),
            box("onnxlab-figures", self._summary, *numbers),
            self._tabs.widget,
            box("onnxlab-canvas", viewer.picture, tools),
            viewer.details,
            self._annex,
        )

    def _refresh(self) -> None:
        if self._check:
            self._check.update(*self._models)
        self._tabs.update(self._check.comparison if self._check else None)

    def _retire(self) -> None:
        super()._retire()
        self._tabs.close()

    def _release(self) -> None:
        if self._check:
            self._check.close()

    def _open_lab(self) -> None:
        model, text = self._viewer.pattern()
        if self.lab:
            self.lab.close()
        assert self._jobs
        options = self._check.for_a() if self._check and model is self._models[0] else {}
        lab = PatternLab(model, text, synchronous=self._jobs.synchronous, **options)
        lab._spelled = self._spelled[self._models.index(model)]
        lab._on_settled = self._request
        self._annex.children = [lab]

    def _parts(self) -> tuple[list[html.Html], html.Html]:
        check, viewer = self._check, self._viewer
        parts = [
            self._structure.html,
            check.verdict.html if check else html.Html(),
            markup.beside(self._summary.html, check.outputs.html if check else ""),
            self._tabs.changes,
            viewer.picture.html,
            viewer.details.html,
            *self._tabs.parts(),
            self.lab._content() if self.lab else html.Html(),
        ]
        code = [
            f"diff = {snapshot.call('diff', *self._spelled)}",
            *([check.code(*self._spelled)] if check else []),
            f"diff.draw({'' if viewer.region is None else viewer.region})",
        ]
        return parts, snapshot.source(code, self._identities)

    def _as_text(self) -> str:
        check = self._check
        if check is None:
            return repr(self._diff)
        numbers = (
            plain(f"Not compared: {check.error}") if check.comparison is None else repr(check.comparison)
        )
        return f"{self._diff!r}\n\n{numbers}"

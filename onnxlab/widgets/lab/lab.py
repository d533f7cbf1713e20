"""The pattern lab."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxlab.comparing import Comparison, subject
from onnxlab.errors import OptionError, PatternError
from onnxlab.files import typed_path
from onnxlab.graph import Graph, Model, ModelLike, as_model
from onnxlab.patterns import Matches, Pattern, rewrite
from onnxlab.views import html, naming
from onnxlab.views.report import Section
from onnxlab.widgets.common import snapshot
from onnxlab.widgets.common.controls import Controls
from onnxlab.widgets.common.elements import Message, Text, box, mark, show
from onnxlab.widgets.common.panel import Panel
from onnxlab.widgets.common.runs import Runs
from onnxlab.widgets.common.saving import Saver
from onnxlab.widgets.common.variables import unpack
from onnxlab.widgets.lab.bench import Bench
from onnxlab.widgets.lab.checks import Check, Pair
from onnxlab.widgets.lab.editor import PLACEHOLDER
from onnxlab.widgets.lab.history import History
from onnxlab.widgets.lab.search import Search
from onnxlab.wording import count


class PatternLab(Panel):
    """Edit a pattern and see its matches as you type. With `=>`, preview, check and apply the rewrite.

    Args:
        model: Any model argument. It is never changed.
        text: The pattern or rule to start with.
        synchronous: As for `explore`.
        options: Those of `compare`, for checking a rewrite.

    Raises:
        ModelError: The model cannot be read.
        OptionError: An option is wrong. A mistake in the text is shown in the view.

    Example:
        lab = onnxlab.PatternLab("model.onnx", "s = Sigmoid(x)\\ny = Mul(x, s)\\n=>\\ny = HardSwish(x)")
        lab.apply()
        lab.overall.verdict
    """

    def __init__(
        self, model: ModelLike, text: str = "", *, synchronous: bool | None = None, **options: Any
    ) -> None:
        # All that can fail comes before the first widget: closing one that is loading upsets the browser.
        options, self._variables = unpack({"model": model, **options})
        given = options.pop("model")
        self._runs = Runs(options)
        if not isinstance(text, str):
            raise OptionError(f"text is a {type(text).__name__}. Give the pattern as a string.")
        loaded = as_model(given)
        (self._source,) = subject.sources({"model": loaded})
        self._identity = subject.identities({"model": self._source})
        self._history, self._first_text = History(loaded), text
        search = self._first_search(loaded, text)

        super().__init__(synchronous)
        self._offered: tuple[Model, str] | None = None  # the state for which Apply is on offer
        self._shown: tuple[Model, str] | None = None  # the state that the matches and the preview are of
        self._bench = Bench(loaded, text, search, self._host, self._edited)
        self._controls = Controls(options, self._restart)
        self._rule, self._overall = Check(self._runs, self._host), Check(self._runs, self._host)
        self._outlook, self._overall_label = Message(), Text()
        self._saver = Saver(
            self._host, f"{Path(loaded.name).stem}_rewritten.onnx", self._to_save, self._write
        )
        news = self._saver.news
        self._apply = self._host.button(
            "Apply", self._apply_offered, "Rewrite the lab's graph by this rule", news
        )
        self._apply.button_style = "primary"
        self._undo = self._host.button("Undo", self.undo, "Take back the last rule", news)
        self._upgrade = self._host.button(
            "Upgrade", self._upgrade_offered, "The rule needs a later opset", news
        )
        self._upgradable: tuple[Model, int] | None = None  # the model and the opset that the button offers
        self._rule_box = box("onnxlab-stack", self._outlook, self._rule.banner, self._rule.outputs)
        self._checking = box("onnxlab-stack", self._controls)
        self._actions = box("onnxlab-actions", self._upgrade, self._apply, self._undo, self._saver.widget)
        overall = self._overall_label, self._overall.banner, self._overall.outputs
        self._start(self._bench.widget, self._rule_box, *overall, self._checking, self._actions, news)

    @property
    def text(self) -> str:
        """What the pattern box holds. Setting it is like typing."""
        return self._bench.editor.text

    @text.setter
    def text(self, text: str) -> None:
        self._bench.editor.text = text

    @property
    def graph(self) -> Graph:
        """A copy of the model, with the rules that were applied."""
        return Graph(self._history.model)

    @property
    def matches(self) -> Matches | None:
        """Those of the last text that was a pattern."""
        self._wait()
        return self._bench.search.matches if self._bench.search else None

    @property
    def comparison(self) -> Comparison | None:
        """The check of the rule in the box or, failing that, of the last one applied."""
        self._wait()
        return self._rule.comparison

    @property
    def overall(self) -> Comparison | None:
        """The model that was opened against `graph`, which Save writes. None before any rule is applied."""
        self._wait()
        return self._overall.comparison

    @property
    def has_work(self) -> bool:
        """Whether the text was changed or a rule applied."""
        return bool(self._history.steps) or self.text != self._first_text

    def apply(self) -> None:
        """Rewrite the lab's graph by the rule in the box. Raises `PatternError` or `RewriteError`."""
        model, text, search = self._history.model, self.text, self._bench.search
        ready = search.preview if search and (search.model, search.pattern.text) == (model, text) else None
        result = ready or rewrite(model, text)
        self._history.apply(text, result)
        self._moved(f"Applied: {count(result.count, 'match', 'matches')} replaced.")

    def undo(self) -> None:
        """Take back the last rule that was applied. Raises `RewriteError` if there is none."""
        self._history.undo()
        self._moved("Undone.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the lab's graph to a file, replacing one that is there. Raises `ModelError` if it cannot."""
        self._saver.say(self._write(typed_path(path)))
        self._request()

    def show_match(self, nodes: Collection[str], scope: str = "") -> None:
        """Choose the match that has these nodes, which are given by their first outputs."""
        self._bench.show_match(nodes, scope, self.text)
        self._request()

    def _first_search(self, model: Model, text: str) -> Search | None:
        Pattern(PLACEHOLDER)  # builds the parser, so that the first keystroke need not
        with suppress(PatternError):
            search = Search(model, text, None) if text.strip() else None
            if search and search.preview:
                self._runs.result(model, as_model(search.preview.graph), {})
            return search
        return None

    def _edited(self) -> None:
        self._host.trouble.value = ""
        self._changed("")

    def _moved(self, news: str) -> None:
        """The lab's graph is another one."""
        self._withdraw()
        self._changed(news)

    def _changed(self, news: str) -> None:
        self._offered, self._apply.disabled = None, True
        self._saver.say(news)
        self._restart(True)

    def _apply_offered(self) -> None:
        """A press that was meant for another text or an earlier model does nothing."""
        if self._offered == (self._history.model, self.text):
            self.apply()

    def _upgrade_offered(self) -> None:
        if self._upgradable and self._upgradable[0] is self._history.model:
            _, opset = self._upgradable
            self._history.upgrade(opset)
            self._moved(f"Upgraded to opset {opset}.")

    def _to_save(self) -> Model:
        if not self._history.steps:
            raise OptionError(
                "No rule is applied, so Save would write the model unchanged. Press Apply first."
            )
        return self._history.model

    def _write(self, target: Path) -> str:
        history, search = self._history, self._bench.search
        waiting = bool(search and search.preview)
        model, overall = history.model, self._overall.comparison
        history.save(target)
        if history.model is not model:
            self._moved("")
        news = f"Saved as {naming.discreet(target)}, with {history.done}."
        if history.steps and not overall:
            news += (
                " It was saved without a verdict."
                if overall is None
                else f" Its verdict was “{overall.verdict}”."
            )
        return news + " The rule in the box is not among them." * waiting

    @property
    def _state(self) -> tuple[Model, str]:
        return self._history.model, self.text

    def _withdraw(self) -> None:
        """Make all that follows from the history alone true at once, and take down an outdated preview."""
        with self._host.painting:
            history = self._history
            nodes = count(sum(len(scope.nodes) for scope in history.model.scopes), "node")
            remark = f"{nodes}, {history.done}" if history.steps else nodes
            self._title.value = html.heading([("Pattern lab", self._source.name, remark)])
            label = f"Overall: the model that Save writes, against {self._source.name} as it was opened."
            self._overall_label.value = html.muted(label) if history.steps else ""
            self._overall.aim((history.opened, history.model) if history.steps else None)
            self._undo.disabled = not history.can_undo
            if self._shown != self._state:
                self._aim_at_rule(None, html.Html())

    def _aim_at_rule(self, pair: Pair | None, outlook: html.Html) -> None:
        """Without a rule in the box, the check is that of the last one applied."""
        if (steps := self._history.steps) and not outlook:
            pair = steps[-1].before, self._history.model
            outlook = html.muted("The check of the last rule applied:")
        self._outlook.say(outlook)
        self._rule.aim(pair)
        show(self._overall.outputs, self._overall.pair != pair)

    def _refresh(self) -> None:
        (model, text), steps, chosen = self._state, self._history.steps, self._controls.chosen
        self._bench.update(model, text, steps[-1].result if steps and steps[-1].rule == text else None)
        with self._host.painting:
            if (model, text) != self._state:
                return  # More work has been asked for.
            self._shown = model, text
            self._withdraw()
            self._offer(model, text)
        self._runs.keep(*filter(None, (self._rule.pair, self._overall.pair)))
        self._rule.update(chosen)
        self._overall.update(chosen)
        if result := self._rule.result or self._overall.result:
            self._controls.follow(result)

    def _offer(self, model: Model, text: str) -> None:
        """Set the preview and the buttons for this state."""
        search, steps, mistaken = self._bench.search, self._history.steps, self._bench.has_mistake
        preview, outlook = (search.preview, search.outlook) if search else (None, html.Html())
        self._aim_at_rule((model, as_model(preview.graph)) if preview else None, outlook)
        self._offered = (model, text) if preview and not mistaken else None
        self._apply.disabled = self._offered is None
        opset = search.needs_opset if search and not mistaken else None
        self._upgradable, self._upgrade.description = (
            (model, opset) if opset else None,
            f"Upgrade to opset {opset}",
        )
        show(self._upgrade, opset is not None)
        show(self._actions, bool(outlook or steps or self._saver.news.value))
        show(self._checking, bool(self._rule.pair or steps))
        mark(self._rule_box, "onnxlab-faded", bool(search and mistaken))

    def _release(self) -> None:
        self._rule.result = self._overall.result = None
        self._runs.close()

    def _heading(self) -> str:
        return f"Pattern lab: {self._source.name}"

    def _parts(self) -> tuple[list[html.Html], Section]:
        self._withdraw()
        bench = self._bench.snapshot() if self._shown == self._state else [html.code(self.text)]
        texts = (
            self._outlook,
            self._rule.banner,
            self._rule.outputs,
            self._overall_label,
            self._overall.banner,
        )
        parts = [*bench, *(text.html for text in (*texts, self._saver.news))]
        return parts, subject.reproduction(self._code(), self._identity)

    def _code(self) -> list[str]:
        search, steps, row = self._bench.search, self._history.steps, self._bench.row
        search = search if self._shown == self._state else None
        lines = ["# This file was since replaced by the result."] if self._history.source_replaced else []
        lines.append(f"opened = graph = onnxlab.Graph({self._variables.get('model', self._source.code)})")
        lines += [step.code for step in steps]
        shown = []
        if search:
            lines.append(f"pattern = onnxlab.Pattern({search.pattern.text!r})")
            if search.matches:
                lines.append("matches = pattern.find(graph)")
                shown += ["matches", f"matches.draw({row})"]
            elif not search.applied:
                shown.append("pattern.explain(graph)")
        previewed = search is not None and search.preview is not None
        rule = ("graph", "onnxlab.rewrite(graph, pattern).graph") if previewed else ("before", "graph")
        for name, check, models in (
            ("comparison", self._rule, rule),
            ("overall", self._overall, ("opened", "graph")),
        ):
            if call := check.code(self._variables, *models):
                lines.append(f"{name} = {call}")
                shown.append(name)
        return snapshot.displaying(lines, shown or ["graph"])

    def _as_text(self) -> str:
        search = self._bench.search
        results = [search.matches] if search else []
        comparisons = dict.fromkeys(check.comparison for check in (self._rule, self._overall))
        return (
            "\n\n".join(repr(each) for each in (*results, *comparisons) if each is not None) or "<PatternLab>"
        )

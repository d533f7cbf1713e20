"""The live view of several variants. A click on a row opens that pair in the explorer."""

from collections.abc import Sequence
from typing import Any

from onnxlab.comparing import Variants, compare_all, subject
from onnxlab.comparing.variants.running import runtimes_for
from onnxlab.errors import OnnxLabError
from onnxlab.inputs.sources.data import repeatable
from onnxlab.runners import Runtime
from onnxlab.views import html
from onnxlab.views.report import Section, Table, as_html, describe
from onnxlab.widgets.common import snapshot, table
from onnxlab.widgets.common.elements import Hint, Text, box, problem
from onnxlab.widgets.common.panel import Panel
from onnxlab.widgets.common.variables import Variable, theirs, unpack
from onnxlab.widgets.explorer.explorer import Explorer, open_on
from onnxlab.wording import count

_HINT = "Click a row to open that variant against A, below."


class VariantsView(Panel):
    """What `%onnxdiff` returns for more than two models."""

    def __init__(
        self, a: Any, others: Sequence[Any], synchronous: bool | None = None, **options: Any
    ) -> None:
        given, self._variables = unpack({"a": a, **options})
        self._a, self._options = given.pop("a"), repeatable(given)
        self._others = _by_name(others)
        plain = {
            name: each.value if isinstance(each, Variable) else each for name, each in self._others.items()
        }
        # All that can fail comes before the first widget: closing one that is loading upsets the browser.
        self._variants = compare_all(self._a, plain, **self._options)
        code = (
            f"{name!r}: {theirs(each.code) if isinstance(each, Variable) else subject.spell_model(each)}"
            for name, each in self._others.items()
        )
        self._call = self._variants.call({**self._variables, "variants": f"{{{', '.join(code)}}}"})

        super().__init__(synchronous)
        self._wanted: str | None = None
        self._opened: str | None = None
        headline, *rest = describe(self._variants)
        self._title.value = html.heading([("A", self._variants.name, count(len(self._variants), "variant"))])
        self._headline, self._details, self._trouble = Text(), Text(), Text()
        self._headline.value = as_html([headline])
        self._details.value = as_html(part for part in rest if not isinstance(part, Table))
        self._table, hint = table.Table(self._host, self._choose, rows=12, leads=False), Hint(_HINT)
        self._table.fill(self._variants.table.drop(columns="reason"))
        self._pair = box("onnxlab-stack")
        self._start(self._headline, self._table, hint, self._details, self._trouble, below=self._pair)

    @property
    def variants(self) -> Variants:
        """The result, as `compare_all` gives it."""
        return self._variants

    @property
    def explorer(self) -> Explorer | None:
        """The view of the pair that was opened last, if any."""
        self._wait()
        return next(iter(self._pair.children), None)

    def retire(self) -> None:
        for each in self._pair.children:
            each.retire()
        super().retire()

    def _choose(self, row: int) -> None:
        self._wanted = list(self._variants)[row]

    def _refresh(self) -> None:
        if (name := self._wanted) is None or name == self._opened:
            return
        earlier, self._trouble.value, opened = self._pair.children, "", []
        try:
            a = Variable(self._variables["a"], self._a) if "a" in self._variables else self._a
            options = {
                key: Variable(self._variables[key], each) if key in self._variables else each
                for key, each in self._options.items()
            }
            b = self._others[name]
            if isinstance(runtime := b.value if isinstance(b, Variable) else b, Runtime):
                b, options = a, options | runtimes_for(runtime, self._options)
            opened = [open_on(self._variants[name], a, b, options, self._synchronous)]
            opened[0].on_settled(self._request)
        except OnnxLabError as error:
            self._trouble.value = problem(error, "Not opened")
        self._opened, self._pair.children = name, opened
        for each in earlier:
            each.close()

    def _release(self) -> None:
        for each in self._pair.children:
            each.close()

    def _heading(self) -> str:
        return f"{count(len(self._variants), 'variant')} of {self._variants.name}"

    def _parts(self) -> tuple[list[html.Html], Section]:
        listing = html.table(self._variants.table.drop(columns="reason"), len(self._variants))
        parts = [
            self._headline.html,
            listing,
            self._details.html,
            *(each.snapshot() for each in self._pair.children),
        ]
        code = snapshot.displaying([f"variants = {self._call}"], ["variants"])
        return parts, subject.reproduction(code, self._variants.models)

    def _as_text(self) -> str:
        return repr(self._variants)


def _by_name(others: Sequence[Any]) -> dict[str, Any]:
    """A file goes by its name, and any other model by its variable's."""
    plain = (each.value if isinstance(each, Variable) else each for each in others)
    names = subject.distinct_names(list(plain))
    return {
        each.code if isinstance(each, Variable) else name: each
        for name, each in zip(names, others, strict=True)
    }

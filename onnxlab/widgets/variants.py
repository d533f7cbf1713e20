"""The live view of several variants. A click on a row opens that pair in the explorer."""

from collections.abc import Sequence
from typing import Any

from onnxlab.comparing import Variants, compare_all, subject
from onnxlab.comparing.variants.running import runtime_of, runtimes_for
from onnxlab.inputs.sources.data import repeatable
from onnxlab.views import html
from onnxlab.views.report import Section, Table, as_html, describe
from onnxlab.widgets.common import snapshot
from onnxlab.widgets.common.elements import Text
from onnxlab.widgets.common.variables import Variable, theirs, unpack
from onnxlab.widgets.explorer.explorer import Explorer, open_on
from onnxlab.widgets.listing import Listing
from onnxlab.wording import count

_HINT = "Click a row to open that variant against A, below."


class VariantsView(Listing):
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
        code = subject.spell_variants(plain) | {
            name: theirs(each.code) for name, each in self._others.items() if isinstance(each, Variable)
        }
        self._call = self._variants.call({**self._variables, "variants": subject.as_dict(code)})
        headline, table, *rest = describe(self._variants)
        assert isinstance(table, Table)
        self._rows = table.frame

        super().__init__(self._rows, _HINT, synchronous)
        self._title.value = html.heading([("A", self._variants.name, count(len(self._variants), "variant"))])
        self._headline, self._details = Text(), Text()
        self._headline.value, self._details.value = as_html([headline]), as_html(rest)
        self._start(self._headline, *self._listing, self._details, below=self._pair)

    @property
    def variants(self) -> Variants:
        """The result, as `compare_all` gives it."""
        return self._variants

    def _open(self, row: int) -> Explorer:
        name = list(self._variants)[row]
        a = Variable(self._variables["a"], self._a) if "a" in self._variables else self._a
        options = {
            key: Variable(self._variables[key], each) if key in self._variables else each
            for key, each in self._options.items()
        }
        b = self._others[name]
        if runtime := runtime_of(b.value if isinstance(b, Variable) else b):
            b, options = a, options | runtimes_for(runtime, self._options)
        return open_on(self._variants[name], a, b, options, self._synchronous)

    def _heading(self) -> str:
        return f"{count(len(self._variants), 'variant')} of {self._variants.name}"

    def _parts(self) -> tuple[list[html.Html], Section]:
        listing = html.table(self._rows, len(self._rows))
        parts = [self._headline.html, listing, self._details.html, *self._snapshots()]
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

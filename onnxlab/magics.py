"""`%onnxdiff` and `%%onnxmatch`."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand

from onnxlab.cli.flags import Parser, check_options, compare_options, refuse_for_variants
from onnxlab.errors import ModelError, OnnxLabError, OptionError
from onnxlab.views import naming
from onnxlab.widgets import PatternLab, explore
from onnxlab.widgets.checklist import Checklist
from onnxlab.widgets.common.panel import Panel, running_cell
from onnxlab.widgets.common.variables import Variable
from onnxlab.widgets.variants import VariantsView
from onnxlab.wording import plain

_MODEL = "a path, or $variable for a variable that holds any kind of model"
_MATCH_HELP = f"usage: %%onnxmatch MODEL\n\nMODEL is {_MODEL}. The cell's body is a pattern or a rule."
# A backslash is a Windows separator, except before the characters that tab completion protects with one. On
# Windows it protects only spaces. A single quote after a letter is an apostrophe.
_PROTECTED = " " if os.name == "nt" else r""" ()\[\]{}?=|;:'#*"^&"""
_WORD = re.compile(rf"""\s*(?:#.*|((?:"[^"]*"|(?<!\w)'[^']*'|\\[{_PROTECTED}]|[^\s"']|(?<=\w)')+)|(\S))""")
_PIECE = re.compile(rf""""([^"]*)"|(?<!\w)'([^']*)'|\\([{_PROTECTED}])""")
_VARIABLE = re.compile(r"\$(\w+(?:\.\w+)*)|\$?\{(\w+(?:\.\w+)*)\}")
_TEXTUAL = (str, os.PathLike, Number)


@magics_class
class OnnxMagics(Magics):
    """Registered by `%load_ext onnxlab`."""

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._views: dict[str, tuple[object, list[Panel]]] = {}  # by a cell's id: its last run, and its views

    @line_magic
    @no_var_expand
    @needs_local_scope
    def onnxdiff(self, line: str, local_ns: Mapping[str, Any] | None = None) -> Panel | None:
        """Diff and compare two ONNX models: `%onnxdiff A B`. See `%onnxdiff --help`."""
        parser = Parser(
            "%onnxdiff",
            "Diff and compare two ONNX models, judge several against the first, or check one against itself.",
            "--inputs, --preprocess and --postprocess also take a $variable. x = %onnxdiff A B gives x.diff "
            "and x.comparison, x = %onnxdiff A B C gives x.variants, and x = %onnxdiff A gives x.check.",
        )
        parser.add_argument(
            "models", nargs="*", metavar="A B", help=f"the reference, then the others: {_MODEL}"
        )
        with _one_line():
            arguments = _Arguments(line, self._variables(local_ns))
            flags = parser.parse_intermixed_args(arguments.words)
            if flags.help:
                return print(parser.format_help())
            if not flags.models:
                parser.error("Give one model to check, or two models or more to compare")
            options = compare_options(flags, arguments.value)
            if flags.inputs:
                options["inputs"] = arguments.value(flags.inputs)
            a, *others = map(arguments.value, flags.models)
            if not others:
                return self._shown(Checklist(a, **check_options(flags, options)))
            b, *more = others
            if more:
                refuse_for_variants(flags)
                try:
                    return self._shown(VariantsView(a, [b, *more], **options))
                except ModelError as error:
                    raise ModelError(f"{error} Put quotes around a path with spaces.") from error
            return self._shown(explore(a, b, run=not flags.no_run, layers=flags.layers, **options))

    @cell_magic
    @no_var_expand
    @needs_local_scope
    def onnxmatch(self, line: str, cell: str, local_ns: Mapping[str, Any] | None = None) -> Panel | None:
        """Open the pattern lab on a model, with the cell's body as the pattern: `%%onnxmatch MODEL`."""
        with _one_line():
            arguments = _Arguments(line, self._variables(local_ns))
            if {"-h", "--help"} & {*arguments.words}:
                return print(_MATCH_HELP)
            if len(arguments.words) != 1:
                raise OptionError(f"Give one model after %%onnxmatch: {_MODEL}.")
            return self._shown(PatternLab(arguments.value(arguments.words[0]), cell.strip("\n")))

    def _variables(self, local_ns: Mapping[str, Any] | None) -> Mapping[str, Any]:
        assert self.shell
        return ChainMap(dict(local_ns or {}), self.shell.user_ns)

    def _shown(self, view: Panel) -> Panel:
        """A view shows wherever its magic stands in a cell. A terminal prints only the cell's value."""
        assert self.shell and self.shell.display_formatter
        if self.shell.display_formatter.ipython_display_formatter.enabled:
            view.show()
            self._supersede(view)
        return view

    def _supersede(self, view: Panel) -> None:
        """Let go of the views of this cell's earlier runs, whose outputs are gone."""
        assert self.shell
        run = running_cell()
        if not run or not (cell := getattr(run.info, "cell_id", None)):
            return
        last_run, earlier = self._views.get(cell, (None, []))
        if last_run is run:
            earlier.append(view)
            return
        self._views[cell] = run, [view]
        values = self.shell.user_ns.get("Out", {})  # would hold a cell's value for ever, as would `_7`
        for old in earlier:
            old.retire()
            for count in [count for count, value in values.items() if value is old]:
                self.shell.drop_by_id({f"_{count}": values.pop(count)})


class _Arguments:
    """A magic's words. IPython's own splitting keeps quotes, and turns a `$model` into its repr."""

    def __init__(self, line: str, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._objects: dict[str, Any] = {}
        self.words: list[str] = []
        for word, stray in _WORD.findall(line):
            if stray:
                raise OptionError(f"The quote {stray} is never closed.")
            if word:
                self.words.append(self._expand(word))

    def value(self, word: str) -> Any:
        """A word that is one variable keeps its name, for the code that reproduces the view."""
        return Variable(word.strip("${}"), self._objects[word]) if word in self._objects else word

    def _expand(self, raw: str) -> str:
        """Text and numbers are put in place. Any other object keeps its `$name`, for `value` to find."""
        word = _PIECE.sub(lambda piece: piece[piece.lastindex or 0], raw)
        if raw.startswith("'") or (r"\{" in raw and "{" in _PROTECTED):
            return word
        return _VARIABLE.sub(self._substitute, word)

    def _substitute(self, found: re.Match[str]) -> str:
        name, *attributes = (found[1] or found[2]).split(".")
        alone = found.string.rpartition("=")[2] == found[0]
        if name not in self._variables:
            if found[0].startswith("$") and (alone or not found.start()):
                raise OptionError(
                    f"There is no variable {name!r}. Define it, or put the path in single quotes."
                )
            return found[0]  # part of a file's name
        value = self._variables[name]
        while attributes and not isinstance(value, _TEXTUAL):
            if not hasattr(value, attributes[0]):
                raise OptionError(f"Cannot read {found[0]}: there is no attribute {attributes[0]!r}.")
            value = getattr(value, attributes.pop(0))
        if isinstance(value, _TEXTUAL):
            return ".".join([str(value), *attributes])  # such as $stem.onnx
        if not alone:
            raise OptionError(f"{found.string} is no plain variable. Assign it to one, and write $name.")
        self._objects[found[0]] = value
        return found[0]


@contextmanager
def _one_line() -> Iterator[None]:
    try:
        yield
    except OnnxLabError as error:
        raise UsageError(plain(naming.without_folders(" ".join(str(error).splitlines())))) from None
    except KeyboardInterrupt:
        raise UsageError("Interrupted before the view was ready.") from None

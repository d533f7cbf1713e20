"""The result of `check`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pandas as pd

from onnxlab.checking.finding import Experiment, Finding
from onnxlab.comparing import Comparison, subject
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError
from onnxlab.views.report import Part, Reported, Section, Sentence
from onnxlab.views.tables import frame
from onnxlab.wording import count, plain, quote, quoted

COLUMNS = dict.fromkeys(("property", "status", "detail", "node"), "string")
_TONES = {
    "holds": "good",
    "holds with a warning": "warn",
    "fails": "bad",
    "risk": "warn",
    "skipped": "neutral",
}


class NoComparison(OptionError, KeyError):
    """A property that is unknown, or for which nothing was compared."""

    __str__ = OptionError.__str__


class Check(Reported):
    """Whether a model agrees with itself. It is true if no property fails. Made by `check`.

    `check[property]` is the `Comparison` behind that row of `findings`.
    """

    __slots__ = ("_findings", "_samples", "_subject")

    def __init__(self, findings: Mapping[str, Finding], about: Subject, samples: int) -> None:
        self._findings, self._subject, self._samples = findings, about, samples

    def __bool__(self) -> bool:
        return not self._with("fails")

    def __iter__(self) -> Iterator[str]:
        return iter(self._findings)

    def __getitem__(self, name: str) -> Comparison:
        if name not in self._findings:
            raise NoComparison(f"{name!r} is no property that was checked. Use {quoted(list(self), 8)}.")
        if (experiment := self._findings[name].experiment) is None:
            raise NoComparison(f"Nothing was compared for {name!r}. {plain(self._findings[name].detail)}")
        return experiment.comparison

    @property
    def findings(self) -> pd.DataFrame:
        """A row per property: whether it `holds`, `fails`, is a `risk` or was `skipped`, why, and where."""
        rows = ((name, each.status, plain(each.detail), each.node) for name, each in self._findings.items())
        return frame(rows, COLUMNS)

    @property
    def keep_float32(self) -> list[str]:
        """The nodes that a conversion to float16 must leave alone, as its `node_block_list`."""
        return [name for each in self._findings.values() for name in each.keep_float32]

    def _with(self, status: str) -> list[str]:
        return [name for name, each in self._findings.items() if each.status == status]

    def _describe(self, full: bool) -> Iterator[Part]:
        failing, risks, held = map(self._with, ("fails", "risk", "holds"))
        tally = f"{len(held)} of {len(self._findings)} properties hold"
        text = f"On {count(self._samples, 'sample')} of {self._subject.a.name}, {tally}."
        text += f" At risk: {', '.join(risks)}." * bool(risks)
        if failing:
            yield Sentence(f"Fails {', '.join(failing)}", text, "bad")
        else:
            has_doubts = risks or not held or any(each.has_warning for each in self._findings.values())
            yield Sentence("Nothing fails", text, "warn" if has_doubts else "good")
        for name, each in self._findings.items():
            where = f" Node: {quote(each.node)}." if each.node else ""
            yield Sentence(f"{name} ({_status(each)})", each.detail + where, _TONES[_status(each)])

    def _title(self) -> str:
        return f"{self._subject.a.name} against itself"

    def _closing(self) -> Iterable[Part]:
        return [reproduction(self, [call_of(self, {})])]


def _status(finding: Finding) -> str:
    return "holds with a warning" if finding.has_warning else finding.status


def brief_findings(check: Check) -> pd.DataFrame:
    """For a view, which gives the node when a row is chosen."""
    statuses = list(map(_status, check._findings.values()))  # noqa: SLF001
    return check.findings[["property", "status", "detail"]].assign(status=statuses)


def experiment_of(check: Check, name: str) -> Experiment | None:
    """What a view needs in order to open a property's comparison. It is no public interface."""
    return check._findings[name].experiment  # noqa: SLF001


def call_of(check: Check, variables: Mapping[str, str]) -> str:
    """With the names of the user's variables, in which the model is `a`."""
    about = check._subject.with_variables(variables)  # noqa: SLF001
    options = "".join(f", {name}={code}" for name, code in about.options.items())
    return f"onnxlab.check({about.a.code}{options})"


def reproduction(check: Check, code: Sequence[str]) -> Section:
    return subject.reproduction(code, subject.identities({"model": check._subject.a}))  # noqa: SLF001

"""The result of `compare_all`."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from onnxlab.comparing import report, subject
from onnxlab.comparing.result import Comparison
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.verdict.judging.goals import Goal
from onnxlab.views import naming
from onnxlab.views.cells import number
from onnxlab.views.report import Notes, Part, Picture, Remark, Reported, Section, Sentence, Table, describe
from onnxlab.views.tables import frame
from onnxlab.wording import count, plain, quote, quoted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIRST = {"variant": "string", "verdict": "string"}
_LAST = {"file_bytes": "Int64", "median_ms": "float64", "reason": "string"}
_ERROR = Goal("rel_l2", wants_high=False, best=0.0)  # stands in where the user names no metric


class Variant(NamedTuple):
    """One model's comparison, or why it has none, and its costs."""

    comparison: Comparison | None
    error: OnnxLabError | None
    file_bytes: int | None
    seconds: Sequence[float]  # of each run, in the order of the samples

    @property
    def median_ms(self) -> float:
        return 1000 * statistics.median(self.seconds or [math.nan])

    def outruns(self, other: "Variant") -> bool:
        """Whether it wins more of the runs than chance explains, by the sign test at two deviations."""
        wins = [own < theirs for own, theirs in zip(self.seconds, other.seconds, strict=False)]
        return sum(wins) > len(wins) / 2 + math.sqrt(len(wins))


class UnknownVariant(OptionError, KeyError):
    """A name that is not among the variants."""

    __str__ = OptionError.__str__


class Variants(Reported):
    """Several variants judged against one reference. It is true if all match. Made by `compare_all`.

    `variants[name]` is that variant's `Comparison`, and iterating gives the names.
    """

    __slots__ = ("_code", "_goals", "_reference", "_subject", "_variants")

    def __init__(
        self,
        reference: Variant,
        variants: Mapping[str, Variant],
        goals: Sequence[Goal],
        about: Subject,
        code: str,
    ) -> None:
        self._goals = [goal for goal in goals if goal.metric not in (*_FIRST, *_LAST)] or [_ERROR]
        self._reference, self._variants, self._subject, self._code = reference, variants, about, code

    def __bool__(self) -> bool:
        return all(each.comparison for each in self._variants.values())

    def __len__(self) -> int:
        return len(self._variants)

    def __iter__(self) -> Iterator[str]:
        return iter(self._variants)

    def __getitem__(self, name: str) -> Comparison:
        """Raises the error that kept the variant from being compared, if there was one."""
        if name not in self._variants:
            raise UnknownVariant(f"There is no variant {name!r}. Use {quoted(list(self._variants))}.")
        comparison, error, *_ = self._variants[name]
        if comparison is None:
            raise error or UnknownVariant(name)
        return comparison

    @property
    def table(self) -> pd.DataFrame:
        """A row per variant. A metric's column holds its mean on the worst output."""
        rows = [
            {"variant": name, "file_bytes": each.file_bytes, "median_ms": each.median_ms}
            | (
                {"verdict": "error", "reason": plain(naming.without_folders(str(each.error)))}
                if each.comparison is None
                else {"verdict": each.comparison.verdict, "reason": each.comparison.reason}
                | {goal.metric: _figure(each.comparison, goal) for goal in self._goals}
            )
            for name, each in self._variants.items()
        ]
        return frame(rows, _FIRST | {goal.metric: "float64" for goal in self._goals} | _LAST)

    @property
    def name(self) -> str:
        """The reference's."""
        return self._subject.a.name

    @property
    def models(self) -> pd.DataFrame:
        """The name, size and hash of A, and of each variant that was compared."""
        others = {name: each.subject.b for name, each in self._compared.items()}
        return subject.identities(
            {"A": self._subject.a} | {f"B: {name}": each for name, each in others.items()}
        )

    def plot(self, metric: str | None = None) -> "Figure":
        """Quality against time and against size, with the frontier of the variants that none beats in both.

        Args:
            metric: A metric's column in `table`. By default it is the first that is required.

        Raises:
            OptionError: That metric was not measured.

        Example:
            >>> compare_all(a, variants, inputs=data, metrics=["top1", "kl"]).plot("kl")
        """
        from onnxlab.views.variants_plot import Point, variants_plot

        by_name = {goal.metric: goal for goal in self._goals}
        required = (goal for goal in by_name.values() if goal.limit is not None)
        about_b = (goal for goal in by_name.values() if goal.metric != "accuracy_a")
        goal = (
            next(required, None) or next(about_b, self._goals[0]) if metric is None else by_name.get(metric)
        )
        if goal is None:
            raise OptionError(f"metric is {metric!r}, which was not measured. Use {quoted(list(by_name))}.")
        table = self._qualified.astype({"file_bytes": "float64"})
        columns = (table[name] for name in ("variant", "verdict", goal.metric, "median_ms", "file_bytes"))
        points = [Point(*row) for row in zip(*columns, strict=True) if row[1] != "error"]
        quality = (
            table.accuracy_a.max() if goal.metric == "accuracy_b" and "accuracy_a" in table else goal.best
        )
        if not math.isnan(quality):
            points.append(
                Point("A", "", quality, self._reference.median_ms, self._reference.file_bytes or math.nan)
            )
        return variants_plot(points, goal.metric, goal.wants_high, goal.limit)

    def call(self, variables: Mapping[str, str] | None = None) -> str:
        """Python code that compares the variants again, with the names of the user's variables."""
        about = self._subject.with_variables(variables or {})
        options = "".join(f", {name}={code}" for name, code in about.options.items())
        return (
            f"onnxlab.compare_all({about.a.code}, {(variables or {}).get('variants', self._code)}{options})"
        )

    @property
    def _compared(self) -> dict[str, Comparison]:
        return {name: each.comparison for name, each in self._variants.items() if each.comparison is not None}

    @property
    def _qualified(self) -> pd.DataFrame:
        """The table for readers, in which a match with reservations does not pass for a plain one."""
        table = self.table
        has_buts = [each.comparison and each.comparison.reservations for each in self._variants.values()]
        table.loc[list(map(bool, has_buts)), "verdict"] = "match with a warning"
        return table

    def _describe(self, full: bool) -> Iterator[Part]:
        table = self._qualified
        yield self._headline(self.table)
        yield Table(table.drop(columns="reason"), rows=100)
        if not math.isnan(self._reference.median_ms):
            size = self._reference.file_bytes
            has = f"has {size:,} bytes, and " if size else ""
            yield Remark(
                f"A ({self._subject.a.name}) {has}takes {number(self._reference.median_ms)} ms a run."
            )
        if self._compared:
            yield Picture(self.plot, "Quality against time and size")
        for name, reason in zip(table.variant, table.reason, strict=True):
            if (tone := self._tone(name)) != "good" or full:
                yield Sentence(name, reason, tone)
        notes = [each.notes for each in self._compared.values()]
        yield Notes([note for note in next(iter(notes), []) if all(note in each for each in notes)])

    def _tone(self, name: str) -> str:
        comparison = self._variants[name].comparison
        return "bad" if comparison is None else report.tone(comparison)

    def _headline(self, table: pd.DataFrame) -> Sentence:
        passing = table[table.verdict == "match"]
        if passing.empty:
            return Sentence("No variant matches", f"of {len(table):,} that were given.", "bad")
        best = {
            word: passing.sort_values(column, kind="stable").variant.iloc[0]
            for word, column in (("fastest", "median_ms"), ("smallest", "file_bytes"))
            if passing[column].notna().any()
        }
        rivals = [self._variants[name] for name in passing.variant if name != best.get("fastest")]
        is_close = "fastest" in best and not all(map(self._variants[best["fastest"]].outruns, rivals))
        if is_close:
            del best["fastest"]
        if len(passing) == 1:
            text = f"That is {quote(passing.variant.iloc[0])}."
        elif len(best) == 2 and best["fastest"] == best["smallest"]:
            text = f"Of those, {quote(best['fastest'])} is the fastest and the smallest."
        else:
            clauses = " and ".join(f"{quote(name)} is the {word}" for word, name in best.items())
            text = f"Of those, {clauses}." if best else ""
            text = f"{text} None is clearly the fastest.".strip() if is_close else text
        verb = "matches" if len(passing) == 1 else "match"
        tone = "good" if all(self._tone(name) == "good" for name in self) else "warn"
        return Sentence(f"{len(passing):,} of {count(len(table), 'variant')} {verb}", text, tone)

    def _title(self) -> str:
        return f"{count(len(self), 'variant')} of {self._subject.a.name}"

    def _closing(self) -> Iterable[Part]:
        for name, each in self._compared.items():
            yield Section(name, describe(each), folded=True)
        yield subject.reproduction([self.call()], self.models)


def _figure(comparison: Comparison, goal: Goal) -> float:
    """NaN on any output is the worst figure."""
    if goal == _ERROR:
        return float(comparison.samples.rel_l2.max())
    scores = comparison.scores
    figures = scores["mean"][scores.metric == goal.metric]
    return float(figures.min(skipna=False) if goal.wants_high else figures.max(skipna=False))

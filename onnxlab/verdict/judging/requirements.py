"""Conditions on a metric's mean, such as "top1 >= 0.98". They are parsed, never evaluated as code."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from onnxlab.errors import OptionError

_RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_SPELLINGS = {"≥": ">=", "≤": "<="}
_FORM = re.compile(r"([^<>=≥≤]+)([<>]=?|[≥≤])\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)")


class Requirement(NamedTuple):
    """The mean of `metric` over all rows must stand in this `relation` to `limit`."""

    metric: str
    relation: str
    limit: float
    output: str | None = None  # a name or a glob; None leaves it to the metric which outputs it is about

    @property
    def wants_high(self) -> bool:
        return self.relation.startswith(">")

    def holds(self, mean: float) -> bool:
        return _RELATIONS[self.relation](mean, self.limit)

    def shortfall(self, mean: float) -> float:
        """How far a mean is from the limit, relative to it. It is negative where there is room to spare."""
        missing = self.limit - mean if self.wants_high else mean - self.limit
        return missing / (abs(self.limit) or 1)

    def __str__(self) -> str:
        return f"{self.metric} {self.relation} {self.limit:g}"


def parse(require: Any, output: str | None = None) -> list[Requirement]:
    """One condition, several, or a dict of either by output."""
    if require is None:
        return []
    if isinstance(require, Mapping) and output is None:
        return [each for name, wanted in require.items() for each in parse(wanted, str(name))]
    if isinstance(require, str | Mapping) or not isinstance(require, Iterable):
        return [_parse_one(require)._replace(output=output)]
    return [each for item in require for each in parse(item, output)]


def _parse_one(text: object) -> Requirement:
    if not (found := isinstance(text, str) and _FORM.fullmatch(text.strip())):
        raise OptionError(
            f"require holds {text!r}. Give a metric, one of {', '.join(_RELATIONS)} and a number, "
            "such as 'top1 >= 0.98'."
        )
    metric, relation, number, percent = found.groups()
    return Requirement(
        metric.strip(), _SPELLINGS.get(relation, relation), float(number) / (100 if percent else 1)
    )

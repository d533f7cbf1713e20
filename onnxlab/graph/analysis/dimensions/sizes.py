"""Arithmetic on sizes that are known only by name. What is not certain, or grows too long, is None."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import product as pairs

from onnxlab.graph.ops import types

_MOST_TERMS = 4
_MOST_FACTORS = 4
_LONGEST_TEXT = 80

Names = tuple[str, ...]  # sorted factors; none for a plain number


@dataclass(frozen=True)
class Formula:
    """A sum of products of dimensions, such as 12*batch or past+length. No dimension is negative."""

    terms: tuple[tuple[Names, int], ...]


Size = int | Formula | None


def named(name: str) -> Formula:
    return Formula((((name,), 1),))


def add(a: Size, b: Size) -> Size:
    return None if a is None or b is None else _total([*_terms(a), *_terms(b)])


def subtract(a: Size, b: Size) -> Size:
    return add(a, multiply(b, -1))


def multiply(a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    return _total((tuple(sorted(x + y)), m * n) for (x, m), (y, n) in pairs(_terms(a), _terms(b)))


def product(factors: Iterable[Size]) -> Size:
    one: Size = 1
    return reduce(multiply, factors, one)


def divide(a: Size, b: Size) -> Size:
    """The quotient, where it has no remainder or both are plain counts."""
    if a is None or b is None or b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a // b
    if a == b:
        return 1
    (divisor, by), *more = _terms(b)
    if more or any(times % by or Counter(divisor) - Counter(names) for names, times in _terms(a)):
        return None
    return _total((tuple((Counter(x) - Counter(divisor)).elements()), n // by) for x, n in _terms(a))


def equal(a: Size, b: Size) -> Size:
    """1 or 0. Exporters compare each size with -1 before an Expand."""
    gap = subtract(a, b)
    if isinstance(gap, int):
        return int(gap == 0)
    return 0 if is_count(subtract(gap, 1)) or is_count(subtract(-1, gap)) else None


def is_count(size: Size) -> bool:
    """Whether it is sure not to be negative."""
    return size is not None and all(times >= 0 for _, times in _terms(size))


def shown(size: Size) -> int | str | None:
    """A size as a shape holds it; None if it depends on a dimension that has no name."""
    if not isinstance(size, Formula):
        return size
    if any(types.is_nameless(name) for names, _ in size.terms for name in names):
        return None
    match size.terms:
        case [((name,), 1)]:
            return name
    terms = sorted(size.terms, key=lambda term: not term[0])
    text = "+".join(_term_text(names, times) for names, times in terms).replace("+-", "-")
    return f"({text})" if len(text) <= _LONGEST_TEXT else None


def _term_text(names: Names, times: int) -> str:
    factors = [name if name.isidentifier() else f"({name})" for name in names]
    return "*".join(factors if factors and times == 1 else [str(times), *factors])


def _terms(size: int | Formula) -> tuple[tuple[Names, int], ...]:
    return size.terms if isinstance(size, Formula) else (((), size),)


def _total(terms: Iterable[tuple[Names, int]]) -> Size:
    sums: Counter[Names] = Counter()
    for names, times in terms:
        sums[names] += times
    kept = sorted((names, times) for names, times in sums.items() if times)
    if len(kept) > _MOST_TERMS or any(len(names) > _MOST_FACTORS or abs(n) >= 2**63 for names, n in kept):
        return None
    return Formula(tuple(kept)) if any(names for names, _ in kept) else sums[()]


@dataclass(frozen=True)
class Clipped(Formula):
    """The length of `table[:wanted]`, as of position embeddings. It has a name of its own."""

    wanted: Size


def clipped(wanted: Size, limit: int) -> Size:
    name = f"min({shown(wanted)},{limit})"
    if shown(wanted) is None or len(name) > _LONGEST_TEXT or limit < 1:
        return None
    return Clipped(named(name).terms, wanted)


def broadcast(a: Size, b: Size) -> Size:
    """Two different names give None, since either may be 1."""
    for one, other in ((a, b), (b, a)):
        # A clipped size fits the wanted one only if it is equal to it or 1.
        if other in (1, one) or (isinstance(other, Clipped) and other.wanted == one):
            return one
    return next((size for size in (a, b) if isinstance(size, int)), None)

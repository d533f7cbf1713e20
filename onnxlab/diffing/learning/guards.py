"""Find what a rule must ask of a match: the weakest facts about its region that keep failing cases out."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxlab.diffing.learning import terms, variations
from onnxlab.diffing.learning.excerpts import Excerpt, NoRule, is_light
from onnxlab.diffing.learning.trials import Case, Trials
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import types
from onnxlab.patterns.language import spelling

KEEP, TIE = "keep", "tie"
_LARGE = 1 << 20  # elements
_COMBINATIONS = 40  # of several variations at once


class Guard(NamedTuple):
    """A condition with `{0}` and `{1}` for its keys. KEEP keeps a literal, and TIE shares a capture."""

    text: str
    keys: tuple[str, ...]
    admits: Callable[[Case], bool]
    narrowness: int = 0  # 1 if it asks for a fixed size, and 2 if for one that other models will not have
    apart: str = ""  # what it says of its first key once the second is a literal


def find(excerpt: Excerpt, explained: Mapping[str, terms.Term], trials: Trials, own: Case) -> list[Guard]:
    """Raises `NoRule` if a case fails that no condition can tell from the region's own."""
    options = list(_options(excerpt, own))
    chosen: list[Guard] = []
    passed: list[tuple[variations.Variation, Case]] = []

    def is_admitted(case: Case) -> bool:
        return all(guard.admits(case) for guard in chosen)

    def learn_from(tried: list[variations.Variation]) -> None:
        failed = []
        for vary in tried:
            if is_admitted(case := vary(own)) and (outcome := trials.run(case)).ran:
                failed.append(case) if outcome.fault else passed.append((vary, case))
        for case in filter(is_admitted, failed):
            useful = [guard for guard in options if not guard.admits(case)]
            if not useful:
                raise NoRule("it is wrong for some sizes or weights, and no condition can rule those out")
            good = [each for _, each in passed if is_admitted(each)]
            chosen.append(max(useful, key=lambda guard: (-guard.narrowness, sum(map(guard.admits, good)))))

    every = list(variations.variations(excerpt, own))
    learn_from(every)
    chosen += _precautions(excerpt, explained, options, [case for _, case in passed if is_admitted(case)])
    # Two changes may be harmless one by one, and one may make another possible.
    draw, harmless = random.Random(0), [vary for vary, case in passed if is_admitted(case)]
    if harmless:
        pairs = [
            (draw.choice(harmless), draw.choice(every if n % 2 else harmless)) for n in range(_COMBINATIONS)
        ]
        learn_from([partial(_both, *pair) for pair in pairs])
    return _without_needless(chosen)


def _precautions(
    excerpt: Excerpt, explained: Mapping[str, terms.Term], options: list[Guard], passed: list[Case]
) -> Iterator[Guard]:
    """What no trial has varied with success is not known to be free."""
    used = {key for term in explained.values() for key in terms.leaves(term)}
    computed = (term for term in explained.values() if isinstance(term, terms.Apply))
    derived = {key for term in computed for key in terms.leaves(term)}
    # A fused operator first does what the plain one did, whatever the attributes are.
    fused = [key for key in excerpt.keys("b") if excerpt.reader(key)[0].op.startswith("Fused")]
    passed_on = {explained[key] for key in fused}
    for guard in options:
        key = guard.keys[0]
        if guard.text == TIE and not used.issuperset(guard.keys):
            yield guard  # B drops one of two like nodes, and their being alike is the likeliest reason.
        is_literal = guard.text == KEEP and not (key[0] == "a" and key in passed_on)
        is_rank = guard.text.startswith("rank({0}) == ") and key in derived
        is_alias = is_literal and key.endswith("_axis") and _is_one_axis(key, excerpt.value(key), passed)
        # An axis that B has no use for decides which size the change rests on.
        is_lost = is_literal and key not in used and excerpt.operand(key) in ("axis", "axes")
        if is_alias or is_lost or ((is_literal or is_rank) and all(map(guard.admits, passed))):
            yield guard


def _is_one_axis(key: str, own: int | None, passed: list[Case]) -> bool:
    """Whether the only other value that passed may be the same axis, counted from the other end."""
    others = {case[key] for case in passed} - {own}
    return own is not None and len(others) == 1 and (others.pop() < 0) != (own < 0)


def _both(first: variations.Variation, second: variations.Variation, case: Case) -> Case:
    """Two long axes together would take longer than all other trials, so then there is one change."""
    both = second(first(case))
    return both if all(getattr(each, "size", 1) <= _LARGE for each in both.values()) else second(case)


def _without_needless(guards: list[Guard]) -> list[Guard]:
    unique = {(guard.text, guard.keys): guard for guard in guards}
    kept = {guard.keys[0] for guard in guards if guard.text == KEEP}
    exact = {(each.text.split(" == ")[0], each.keys) for each in guards if " == " in each.text}

    def is_implied(guard: Guard) -> bool:
        if guard.text.startswith("scalar"):
            return guard.keys[1] in kept
        if guard.text.startswith(("floating", "not known_double")):
            return ("dtype({0})", guard.keys) in exact
        if guard.text.endswith(") > 1"):
            return (guard.text.removesuffix(" > 1"), guard.keys) in exact
        return guard.text.startswith(("rank({0}) >", "rank({0}) <")) and ("rank({0})", guard.keys) in exact

    return [guard for guard in unique.values() if not is_implied(guard)]


def keep(key: str, value: Any) -> Guard:
    """The value stays a literal, which has no type of its own. A weight of equal elements has no shape."""
    if not isinstance(value, np.ndarray):
        return Guard(KEEP, (key,), lambda case: terms.equal(case[key], value))
    items = value.ravel().tolist() if terms.is_spellable(value) else value.ravel()[:1].tolist()

    def admits(case: Case) -> bool:
        given = case[key]
        if not terms.is_spellable(value):
            return terms.is_uniform(given) and spelling.equals(items[0], np.asarray(given.flat[0]))
        return given.shape == value.shape and spelling.equals(items, given.ravel())

    return Guard(KEEP, (key,), admits)


def can_keep(value: Any) -> bool:
    return terms.is_spellable(value) or terms.is_uniform(value)


def _options(excerpt: Excerpt, own: Case) -> Iterator[Guard]:
    """What is true of the region. Among equally weak ones, the first is chosen."""
    light = [key for key in excerpt.keys("c") if is_light(excerpt.tensors[key])]
    for key in light:
        step = next(step for step in excerpt.form.left if key in step.inputs)
        if own[key].size == 1 and step.label in traits.BROADCASTING and step.inputs[0][0] in "xt":
            limit = max((own[each].ndim for each in excerpt.keys("x")), default=0)
            yield Guard(
                "scalar({0}, {1})",
                (step.inputs[0], key),
                lambda case, key=key, limit=limit: case[key].size == 1 and case[key].ndim <= max(limit, 1),  # type: ignore[misc]
            )
    for first, *others in variations.twins(excerpt, own):
        for key in others:
            yield Guard(TIE, (first, key), partial(_are_equal, first, key))
    shaped = [key for key in excerpt.keys("xc") if key not in light]
    for key in shaped:
        yield from _about_type(excerpt, own, key)
    yield from _about_shapes(excerpt, own, shaped)
    yield from (keep(key, own[key]) for key in excerpt.keys("ca") if can_keep(excerpt.value(key)))
    if not shaped:  # Literals have no type, but the result has.
        end, dtypes = excerpt.form.ends[0][0], [own[key].dtype for key in light]
        if element := excerpt.known(end).element_type:
            text = f"dtype({{0}}) == {types.dtype_name(element)}"
            yield Guard(text, (end,), lambda case: [case[key].dtype for key in light] == dtypes)


def _are_equal(first: str, second: str, case: Case) -> bool:
    return terms.equal(case[first], case[second])


def _about_type(excerpt: Excerpt, own: Case, key: str) -> Iterator[Guard]:
    dtype = own[key].dtype
    if dtype != np.float64:
        yield Guard("not known_double({0})", (key,), lambda case: case[key].dtype != np.float64)
    if element := excerpt.known(key).element_type:
        if terms.is_float(own[key]):
            yield Guard("floating({0})", (key,), lambda case: terms.is_float(case[key]))
        yield Guard(
            f"dtype({{0}}) == {types.dtype_name(element)}", (key,), lambda case: case[key].dtype == dtype
        )


def _about_shapes(excerpt: Excerpt, own: Case, keys: list[str]) -> Iterator[Guard]:
    known = {key: excerpt.known(key) for key in keys}
    ranks = {key: own[key].ndim for key in keys if known[key].rank is not None}
    for key, rank in ranks.items():
        yield Guard(f"rank({{0}}) == {rank}", (key,), partial(_has_rank, key, rank, rank))
        for least in range(1, rank + 1):
            yield Guard(f"rank({{0}}) >= {least}", (key,), partial(_has_rank, key, least, 99))
        yield Guard(f"rank({{0}}) <= {rank}", (key,), partial(_has_rank, key, 0, rank))
    # Axes count from the end, as broadcasting does.
    sizes = {(key, axis): known[key].size(axis) for key in ranks for axis in range(-1, -ranks[key] - 1, -1)}
    for (first, size), (second, other) in itertools.combinations(sizes.items(), 2):
        if size is not None and size == other:
            text = f"dim({{0}}, {first[1]}) == dim({{1}}, {second[1]})"
            apart = f"dim({{0}}, {first[1]}) == {size}"
            yield Guard(text, (first[0], second[0]), partial(_have_one_size, first, second), apart=apart)
    for place, size in sizes.items():
        if isinstance(size, int):
            text = f"dim({{0}}, {place[1]}) == {size}"
            yield Guard(text, place[:1], partial(_has_size, place, _size(place, own)), 1 + (size > 1))
            if size > 1:
                yield Guard(f"dim({{0}}, {place[1]}) > 1", place[:1], partial(_is_long, place), 1)


def _has_rank(key: str, least: int, most: int, case: Case) -> bool:
    return least <= case[key].ndim <= most


def _size(place: tuple[str, int], case: Case) -> int | None:
    key, axis = place
    return case[key].shape[axis] if -axis <= case[key].ndim else None


def _has_size(place: tuple[str, int], size: int | None, case: Case) -> bool:
    return _size(place, case) == size


def _is_long(place: tuple[str, int], case: Case) -> bool:
    return (_size(place, case) or 0) > 1


def _have_one_size(first: tuple[str, int], second: tuple[str, int], case: Case) -> bool:
    return _size(first, case) == _size(second, case) is not None

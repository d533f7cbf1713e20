"""Name a set of blocks as a person would: "embeddings, and layers 1 and 4"."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from onnxlab.graph.blocks import paths

# What a series is called in words. Any other is named as the model spells it, such as `features.3`.
_NOUNS = {"": "layer", "h": "layer"} | {
    spelling: noun for noun in ("layer", "block", "stage", "part") for spelling in (noun, f"{noun}s")
}
_MOST_ITEMS = 6


def phrase(chosen: Iterable[str], everything: Iterable[str]) -> str:
    """`chosen` in words, in the order given. `everything` holds all blocks of the model. Empty for none."""
    chosen = list(dict.fromkeys(chosen))
    if not any(chosen):
        return ""
    layers = set(map(paths.layer_of, everything)) - {""}
    holders = {block for layer in layers for block in paths.lineage(layer)}
    groups: dict[tuple[str, str | None], list[str]] = {}
    for block in chosen:
        groups.setdefault(_series(block) or (_top(block, holders), None), []).append(block)
    if len(groups) > _MOST_ITEMS:
        return _listed([_module(block, set()) for block in _branches(chosen)])
    all_series = set(filter(None, map(_series, layers)))
    items = []
    for (parent, series), blocks in groups.items():
        if series is None:
            items.append(_module(paths.common(blocks), holders))
        else:
            namesakes = sum(_NOUNS.get(other, other) == _NOUNS.get(series, series) for _, other in all_series)
            items.append(_layers(series, blocks) + (f" of {parent}" if parent and namesakes > 1 else ""))
    return _listed(items)


def _branches(chosen: list[str]) -> list[str]:
    """The coarsest blocks that tell these apart."""
    depth = len(paths.lineage(paths.common(chosen)))
    return list(dict.fromkeys("/".join(paths.parts(block)[:depth]) for block in chosen))


def _series(block: str) -> tuple[str, str] | None:
    """The parent and the series of the layer that holds a block."""
    parent, _, name = paths.layer_of(block).rpartition("/")
    member = paths.numbered(name)
    return (parent, member.series) if member else None


def _top(block: str, holders: set[str]) -> str:
    """The largest block around this one that holds no layers."""
    return next((each for each in paths.lineage(block)[1:] if each not in holders), block)


def _module(block: str, holders: set[str]) -> str:
    if not block:
        return "the top level"
    return f"{block} itself" if block in holders else block


def _layers(series: str, blocks: list[str]) -> str:
    names = {paths.layer_of(block).rpartition("/")[2] for block in blocks}
    spelled = {member.number: name for name in names if (member := paths.numbered(name))}
    noun = _NOUNS.get(series)
    text = _runs({number: str(number) if noun else name for number, name in spelled.items()})
    if len(spelled) > 1:
        return f"{noun}s {text}" if noun else text
    inside = paths.common(blocks).removeprefix(paths.layer_of(blocks[0])).lstrip("/")
    return (f"{noun} {text}" if noun else text) + (f" ({inside})" if inside else "")


def _runs(names: dict[int, str]) -> str:
    """Such as "0 to 3, 5 and 6"."""
    items = []
    for _, run in groupby(enumerate(sorted(names)), key=lambda each: each[1] - each[0]):
        members = [names[number] for _, number in run]
        items += members if len(members) < 3 else [f"{members[0]} to {members[-1]}"]
    return _listed(items)


def _listed(items: Sequence[str]) -> str:
    if len(items) > _MOST_ITEMS:
        items = [*items[: _MOST_ITEMS - 1], "others"]
    if len(items) < 2:
        return "".join(items)
    last = ", and " if any(" and " in item for item in items) else " and "
    return ", ".join(items[:-1]) + last + items[-1]

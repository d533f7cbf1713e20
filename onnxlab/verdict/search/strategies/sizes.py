"""Unusual sizes of the dynamic dimensions."""

from collections.abc import Iterator

from onnxlab.verdict.search.edge_cases import MOST_ALONE, Attempt, EdgeCase
from onnxlab.verdict.search.input_space import InputSpace

LONG = 131  # tokens: odd, and past the common block sizes of 64 and 128
_LONG_IF_COSTLY = 67
_LONG_IMAGE = 416
_LARGE_BATCH = 17
_SMALL = (2, 3, 7, 12, 23)  # about one for each halving, down from the ordinary sizes


def edges(space: InputSpace) -> Iterator[EdgeCase]:
    sizes, small = space.sizes, space.small_batch()
    lengths = space.dims("other", "image", "audio")
    # Equal sizes stay equal, since the models may need that.
    odd = {name: sizes[name] + 1 + sizes[name] % 2 for name in lengths}
    uneven = {name: sizes[name] + 6 for name in space.dims("image", "audio")}
    attempts = [Attempt("{0} {1} odd", sizes=odd), Attempt("{0} {1} no multiple of 4", sizes=uneven)]
    yield EdgeCase(
        "odd sizes", "strides and halving must round them", [each for each in attempts if each.sizes]
    )
    ones = Attempt("{0} {1} 1", sizes={name: 1 for name, size in sizes.items() if size != 1})
    alone = ones.parts()[:MOST_ALONE] if space.is_cheap or len(lengths) > 1 else []
    yield EdgeCase(
        "size 1", "an axis of size 1 can be squeezed or broadcast", [*alone, ones] if ones.sizes else []
    )
    few = [Attempt(f"{{0}} {{1}} {size}", sizes=dict.fromkeys(lengths, size)) for size in _SMALL if lengths]
    yield EdgeCase("small sizes", "behind a few strides, they become an axis of size 1", few)
    caches = {name: 0 for name in sizes if space.feeds.dimensions.is_cache(name)}
    first_step = [Attempt("the cache is empty", sizes=caches)] if caches else []
    yield EdgeCase("empty cache", "a decoder's first step has nothing cached", first_step)
    long = LONG if space.is_cheap else _LONG_IF_COSTLY
    longer = [
        {name: long for name in space.dims("other") if sizes[name] < long},
        {name: _LONG_IMAGE for name in space.dims("image")[-1:] if sizes[name] < _LONG_IMAGE},
    ]
    attempts = [
        Attempt("{0} {1} large", sizes=each, beside=small, is_just_large=True) for each in longer if each
    ]
    if space.is_cheap and (
        batches := {n: _LARGE_BATCH for n in space.dims("batch") if sizes[n] < _LARGE_BATCH}
    ):
        attempts.append(Attempt("{0} {1} large", sizes=batches, is_just_large=True))
    yield EdgeCase("long sizes", "an export may have kept a length from its example input", attempts)


def empty(space: InputSpace) -> list[Attempt]:
    names = [name for name in space.sizes if not space.feeds.dimensions.is_cache(name)]
    return [Attempt("{0} {1} 0", sizes={name: 0}) for name in names[:MOST_ALONE]]

"""The edges that need no look at the graphs: those that real data has, and doubtful ones that it may have."""

import itertools
from collections.abc import Iterator

import numpy as np

from onnxlab.inputs.generate import integer_range
from onnxlab.verdict.search import tracing
from onnxlab.verdict.search.edge_cases import (
    Attempt,
    EdgeCase,
    each,
    filled,
    first_row,
    literal,
    scaled,
    sprinkled,
)
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import images
from onnxlab.wording import quote, shorten

LONG = 131  # tokens: odd, and past the common block sizes of 64 and 128
_LONG_IF_COSTLY = 67
_LONG_IMAGE = 416
_LARGE_BATCH = 17
_MOST_COMBINED = 3  # conditions
_MOST_ALONE = 4  # dimensions

ORDINARY = Attempt("other ordinary values are drawn")


def real(space: InputSpace) -> Iterator[EdgeCase]:
    """In the order in which one is least likely to stumble on what another is for."""
    if space.is_cheap:
        yield EdgeCase("more samples", "a fault may show on one sample in ten", [ORDINARY])
    yield EdgeCase("conditions", "each branch of an If must run", list(_conditions(space)))
    yield from _values(space)
    yield images.edge(space)
    yield from _indices(space)
    yield from _masks(space)
    yield from _sizes(space)
    yield from _structures(space)


def doubtful(space: InputSpace) -> Iterator[EdgeCase]:
    why = "nothing suggests that it occurs, so a difference is only a warning"
    floats = [port for port in space.ports("float") if port not in space.sizing]
    integers = [port for port in space.ports("integer") if port not in space.sizing]
    unbounded = [port for port in space.ports("position") if not space.feeds.specs[port].bounds]
    masks, indices = space.ports("mask"), space.ports("index")
    attempts = {
        "large values": each(floats, "there are large values in {0}", scaled(100)),
        "small values": each(floats, "there are only tiny values in {0}", scaled(1e-3)),
        "NaN": each(floats, "there is NaN in {0}", sprinkled(np.nan, share=0.05)),
        "infinity": each(floats, "there is an infinity in {0}", sprinkled(np.inf, -np.inf, share=0.05)),
        "large integers": each(
            integers, "there are large integers in {0}", sprinkled(2**24 + 1, 1_700_000_001)
        ),
        "far positions": each(unbounded, "the positions in {0} pass 1,000", lambda array, _: array + 1000),
        "index −1": each(indices, "there is an index of −1 in {0}", sprinkled(-1), leaves_bounds=True),
        "empty mask row": empty_mask_row(space),
        "mask with holes": each(masks, "there are holes in {0}", _with_holes),
        "empty tensor": empty(space),
    }
    if not space.pair.has_two_graphs:
        # A function runs in the user's own process, and on a GPU a bad index spoils that for good.
        del attempts["index −1"], attempts["empty tensor"]
    return (EdgeCase(name, why, tried, "doubtful", is_extreme=True) for name, tried in attempts.items())


def empty_mask_row(space: InputSpace) -> list[Attempt]:
    return each(space.ports("mask", "flags"), "a row of {0} is all zero", first_row(0))


def empty(space: InputSpace) -> list[Attempt]:
    names = [name for name in space.sizes if not space.feeds.dimensions.is_cache(name)]
    return [Attempt("{0} {1} 0", sizes={name: 0}) for name in names[:_MOST_ALONE]]


def _conditions(space: InputSpace) -> Iterator[Attempt]:
    ports = space.ports("condition")
    if len(ports) <= _MOST_COMBINED:
        settings = list(itertools.product((False, True), repeat=len(ports))) if ports else []
    else:
        settings = [tuple((other is port) == on for other in ports) for port in ports for on in (True, False)]
    for setting in settings:
        chosen = dict(zip(ports, setting, strict=True))
        when = " and ".join(f"{quote(port.name)} is {str(on).lower()}" for port, on in chosen.items())
        yield Attempt(literal(shorten(when, 200)), {port: filled(on) for port, on in chosen.items()})


def _values(space: InputSpace) -> Iterator[EdgeCase]:
    floats, numbers = space.ports("float"), space.ports("float", "integer")
    free = [port for port in floats if port not in space.sizing]
    signed = each(numbers, "{0} {1} all negative", lambda array, _: -np.abs(array), is_whole=True)
    signed += each(numbers, "{0} {1} all positive", lambda array, _: np.abs(array), is_whole=True)
    yield EdgeCase("one sign", "padding or a start value of zero can win a maximum or a minimum", signed)
    wider = each(free, "there are values a few times the usual size in {0}", scaled(4))
    yield EdgeCase("wider values", "data is seldom exactly standard normal", wider, is_extreme=True)
    tied = each(numbers, "there are equal values in {0}", _whole_but_not_zero, _two_values)
    yield EdgeCase("ties", "equal values show which of them an operator prefers", tied)
    halves = each(floats, "there are exact halves in {0}", _halves)
    yield EdgeCase("halves", "they show which way an operator rounds", halves)
    zeros = each(numbers, "there are exact zeros in {0}", sprinkled(0))
    zeros += each(numbers, "a row of {0} is all zero", first_row(0), is_whole=True)
    zeros += each(numbers, "{0} {1} all zero", filled(0), is_whole=True)
    yield EdgeCase("zeros", "padding, silence and missing features are exact zeros", zeros)
    ends = [
        attempt
        for port, (low, high) in space.feeds.ranges.items()
        if port in floats
        for attempt in each(
            [port], "{0} reaches the ends of its range", sprinkled(low, high - 1e-6 * (high - low))
        )
    ]
    yield EdgeCase("ends of the range", "ranges says that they occur", ends[:_MOST_ALONE])


def _indices(space: InputSpace) -> Iterator[EdgeCase]:
    ways = (_two_values, _one_value) if space.is_cheap else (_two_values,)
    repeated = each(space.ports("index"), "an index is repeated in {0}", *ways)
    yield EdgeCase("repeated indices", "a scatter may add them up or overwrite them", repeated)
    late = []
    for port in space.ports("position"):
        if (spec := space.feeds.specs[port]).bounds:
            last = integer_range(spec, space.sizes)[1] - 1
            late += each([port], "{0} reaches the last position", lambda a, _, n=last: a - a.max() + n)  # type: ignore[misc]
        late += each([port], "the rows of {0} start at different positions", _staggered)
    yield EdgeCase("late positions", "generation goes on, and a batch holds texts of several lengths", late)
    unknown = each(space.ports("text"), "there is an empty or unknown string in {0}", _unknown_words)
    unknown += each(space.ports("category"), "there is an unknown category in {0}", _unknown_category)
    yield EdgeCase("unknown labels", "data holds labels that training never saw", unknown)


def _masks(space: InputSpace) -> Iterator[EdgeCase]:
    masks = space.ports("mask")
    left = each(
        masks, "{0} {1} padded on the left", lambda array, _: np.flip(array, -1) if array.ndim else array
    )
    if masks and any(map(tracing.counts_from_first_column, space.models)):
        # Fusions for such encoders turn the mask into a length, as their operators' documents say.
        why = "the model counts positions from the first column, so it is not meant to be padded on the left"
        yield EdgeCase("left padding", why, left, "doubtful")
    else:
        yield EdgeCase("left padding", "decoders pad their prompts on the left", left)
    extreme = each(space.ports("mask", "flags"), "there is no padding in {0}", filled(1))
    extreme += each(masks, "a row of {0} has only one token", _one_token)
    yield EdgeCase("mask lengths", "a batch may have no padding, or hardly anything else", extreme)


def _sizes(space: InputSpace) -> Iterator[EdgeCase]:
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
    alone = ones.parts()[:_MOST_ALONE] if space.is_cheap or len(lengths) > 1 else []
    yield EdgeCase(
        "size 1", "an axis of size 1 can be squeezed or broadcast", [*alone, ones] if ones.sizes else []
    )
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


def _structures(space: InputSpace) -> Iterator[EdgeCase]:
    forms = {port: space.feeds.specs[port].types[0].WhichOneof("value") for port in space.feeds.inputs}
    absent = Attempt(
        "{0} {1} absent", replaced={p: None for p, form in forms.items() if form == "optional_type"}
    )
    attempts = [*absent.parts()[:_MOST_ALONE], absent] if absent.replaced else []
    yield EdgeCase("absent inputs", "they are declared optional", attempts)


def _whole_but_not_zero(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return (
        np.where(array < 0, np.floor(array), np.floor(array) + 1)
        if array.dtype.kind == "f"
        else array // 50 * 2 + 1
    )


def _halves(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Some stay close to the ordinary values, in case the user's range is narrow."""
    return np.floor(array * random.choice([1, 3], array.shape)) + 0.5


def _two_values(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return random.choice(random.choice(array.reshape(-1), 2), array.shape)


def _one_value(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return np.full(array.shape, random.choice(array.reshape(-1)))


def _staggered(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return array + random.integers(1, 20, (*array.shape[:-1], 1))


def _one_token(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    result = first_row(0)(array, random)
    result.flat[0] = 1
    return result


def _with_holes(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    keeps = (random.random(array.shape) < 0.6).astype(array.dtype)
    if array.ndim:
        keeps[..., [0, -1]] = 1
    return keeps


def _unknown_words(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    result = array.copy()
    places = random.choice(array.size, min(array.size, 3), replace=False)
    result.flat[places] = random.permutation(["", "Unheard of", str(array.flat[0]).swapcase()])[
        : len(places)
    ].tolist()
    return result


def _unknown_category(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return sprinkled(int(array.max()) + 97)(array, random)

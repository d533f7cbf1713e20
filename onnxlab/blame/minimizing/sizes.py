"""Shrink a repro's tensors.

No operator's rules are known here. A move cuts all axes of one size alike, along with the numbers that state
that size, and a move that makes no valid model is refused like any other that loses the fault.
"""

from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto

from onnxlab.blame.minimizing.draft import Draft
from onnxlab.graph import walk

_LARGEST_AXIS = 7  # A greater number in a setting may be a size that no input has, such as that of a result.
_MOST_TRIES = 400
_STATING_SIZES = ("hidden_size", "group", "split", "output_shape", "shape", "num_groups", "K", "N", "k")

Resize = Callable[[int], int]


def shrunk(draft: Draft, settings: Collection[str], keeps_fault: Callable[[Draft], bool]) -> Draft:
    """`settings` are the arrays that hold sizes, axes and the like, and so are never cut."""
    tries, refused = 0, set[tuple[object, ...]]()

    def first_kept() -> Draft | None:
        nonlocal tries
        for key, candidate in _candidates(draft, settings):
            if key not in refused and tries < _MOST_TRIES:
                tries += 1
                if keeps_fault(smaller := candidate()):
                    return smaller
                refused.add(key)
        return None

    while smaller := first_kept():
        draft = smaller
    return draft


def _candidates(
    draft: Draft, settings: Collection[str]
) -> Iterator[tuple[tuple[object, ...], Callable[[], Draft]]]:
    """Each move with a key that stays the same while other sizes change. The boldest come first."""
    tensors = {name: array for name, array in draft.arrays.items() if name not in settings}
    axes = {(name, axis): size for name, array in tensors.items() for axis, size in enumerate(array.shape)}
    stated = (
        int(each)
        for name in settings
        if draft.arrays[name].dtype == np.int64
        for each in draft.arrays[name].flat
    )
    sizes = {size for size in axes.values() if size > 1} | {
        size for size in stated if _LARGEST_AXIS < size < 2**31 - 1
    }
    for old in sorted(sizes, reverse=True):
        equal = [place for place, size in axes.items() if size == old]
        # A recurrent layer stacks its gates, so its weights hold multiples of the hidden size.
        multiples = [place for place, size in axes.items() if size % old == 0]
        groups = [(equal, True), (equal, False), *[(multiples, True)] * (multiples != equal)]
        groups += [([place], False) for place in equal if len(equal) > 1]
        is_stated = _states(draft, settings, old)
        for new, from_end in _smaller(old):
            for places, restates in groups:
                if (is_stated or places != equal) if restates else places:
                    key = (tuple(places), restates, old, new, from_end)
                    yield (
                        key,
                        partial(_moved, draft, settings if restates else None, places, old, new, from_end),
                    )


def _smaller(size: int) -> list[tuple[int, bool]]:
    """New sizes, each with whether it keeps the end of the axis. Some faults need an odd size, or an even."""
    half = (size + 1) // 2
    sizes = dict.fromkeys(new for new in (1, 2, 3, 4, half, half + 1) if new < size)
    return [*((new, False) for new in sizes), (half, True)]


def _states(draft: Draft, settings: Collection[str], size: int) -> bool:
    """Whether a number in the graphs may stand for this size."""
    restated = _moved(draft, settings, [], size, 1, False)
    same = (np.array_equal(restated.arrays[name], draft.arrays[name]) for name in settings)
    return restated.graphs != draft.graphs or not all(same)


def _moved(
    draft: Draft,
    settings: Collection[str] | None,
    places: Collection[tuple[str, int]],
    old: int,
    new: int,
    from_end: bool,
) -> Draft:
    """With the axes at these places cut, and with the numbers in `settings` and in attributes to match."""
    arrays = dict(draft.arrays)
    for name, axis in places:
        size = arrays[name].shape[axis]
        kept = np.arange(size).reshape(-1, old)[:, slice(old - new, None) if from_end else slice(new)]
        arrays[name] = arrays[name].take(kept.reshape(-1), axis)
    for name, array in arrays.items():
        # Indices must stay within the table that shrank.
        is_index = name in draft.inputs and array.dtype in (np.int32, np.int64) and array.size > 0
        if is_index and new <= array.max() < old and all(name != cut for cut, _ in places):
            arrays[name] = np.asarray(array % new)
    if settings is None:
        return replace(draft, arrays=arrays)

    def resize(number: int) -> int:
        return number // old * new if number > 0 and number % old == 0 else number

    for name in settings:
        if arrays[name].dtype in (np.int32, np.int64):
            arrays[name] = np.vectorize(resize, [arrays[name].dtype])(arrays[name])
    return replace(draft, arrays=arrays, graphs=tuple(_restated(each, resize) for each in draft.graphs))


def _restated(source: ModelProto, resize: Resize) -> ModelProto:
    proto = deepcopy(source)
    for body in walk.bodies(proto):
        for attribute in (
            each for node in body.node for each in node.attribute if each.name in _STATING_SIZES
        ):
            if attribute.type == AttributeProto.INT:
                attribute.i = resize(attribute.i)
            attribute.ints[:] = list(map(resize, attribute.ints))
        if isinstance(body, GraphProto) and body is not proto.graph:
            for value in (*body.input, *body.output):
                for dim in value.type.tensor_type.shape.dim:
                    if dim.HasField("dim_value"):
                        dim.dim_value = resize(dim.dim_value)
    return proto

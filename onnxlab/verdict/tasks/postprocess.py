"""The outputs that are judged: the models' own, or what the user's `postprocess` makes of them."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from onnxlab.errors import OptionError, RunError
from onnxlab.graph.ports import Port
from onnxlab.metrics import elements
from onnxlab.verdict.pair import Letter, Pair, chosen_outputs
from onnxlab.verdict.records import Outputs


def judged(pair: Pair, letter: Letter, outputs: Outputs) -> Outputs:
    """One function serves both sides, so it gets B's outputs by A's names. It may change them in place."""
    if pair.options.postprocess is None or not outputs:
        return outputs
    names = {port.b: port.name for port in pair.outputs} if letter == "B" else {}
    given = {names.get(name, name): value for name, value in deepcopy(outputs).items()}
    try:
        made = pair.options.postprocess(given)
    except Exception as error:  # the user's own code
        raise OptionError(f"postprocess failed on {letter}'s outputs: {error!r}") from error
    if not isinstance(made, Mapping) or not made:
        raise OptionError(f"postprocess returned {made!r:.60}. Return a dict of arrays by name")
    return {str(name): _plain(name, value) for name, value in made.items()}


def of_both(
    pair: Pair, a: Outputs, b: Outputs, errors: dict[Letter, RunError], where: str
) -> tuple[Outputs, Outputs]:
    """A function that fails on A's outputs is broken. One that fails only on B's has found a fault.

    That goes into `errors`, and so does A's failure on an unusual input, for which `where` is empty.
    """
    made: list[Outputs] = []
    for side, outputs in zip(pair.sides, (a, b), strict=True):
        try:
            made.append(judged(pair, side.letter, outputs))
        except OptionError as error:
            if side.letter == "A" and where:
                raise OptionError(f"In {where}, {error}.") from error.__cause__
            errors[side.letter] = RunError(str(error))
            made.append({})
    return made[0], made[1]


def ports(pair: Pair, a: Outputs, b: Outputs) -> list[Port]:
    """The names under which these judged outputs are compared."""
    if pair.options.postprocess is None or not (a or b):
        return pair.outputs
    return chosen_outputs([Port(name, name) for name in a | b], pair.options.outputs)


def _plain(name: object, value: Any) -> Any:
    """An array, or a list of arrays, such as each image's boxes."""
    if isinstance(value, list | tuple) and any(
        isinstance(each, list | tuple) or np.ndim(each) for each in value
    ):
        items = [_plain(name, each) for each in value]
        is_regular = not hasattr(value[0], "shape") and len({elements.shape(each) for each in items}) == 1
        return np.array(items) if is_regular else items
    array = elements.as_array(value)
    if array.dtype == object and not all(isinstance(each, str) for each in array.flat):
        raise OptionError(
            f"postprocess returned a {type(value).__name__} as {name!r}. Give arrays, numbers or text"
        )
    return array

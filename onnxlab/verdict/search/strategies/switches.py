"""Each setting of the boolean inputs, and each optional input left out."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from onnxlab.verdict.search.edge_cases import MOST_ALONE, Attempt, EdgeCase, filled, literal, scaled
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.wording import quote, shorten

_MOST_COMBINED = 3  # conditions


def conditions(space: InputSpace) -> EdgeCase:
    return EdgeCase("conditions", "each branch of an If must run", list(_settings(space)))


def mirrored(space: InputSpace) -> EdgeCase:
    """A region's few recorded values may all have the one sign on which its branches agree."""
    floats = dict.fromkeys(space.free_ports("float"), scaled(-1))
    attempts = [replace(each, changes={**each.changes, **floats}) for each in _settings(space) if floats]
    return EdgeCase("conditions", "each branch must meet values of either sign", attempts)


def _settings(space: InputSpace) -> Iterator[Attempt]:
    ports = space.ports("condition")
    if len(ports) <= _MOST_COMBINED:
        settings = list(itertools.product((False, True), repeat=len(ports))) if ports else []
    else:
        settings = [tuple((other is port) == on for other in ports) for port in ports for on in (True, False)]
    for setting in settings:
        chosen = dict(zip(ports, setting, strict=True))
        when = " and ".join(f"{quote(port.name)} is {str(on).lower()}" for port, on in chosen.items())
        yield Attempt(literal(shorten(when, 200)), {port: filled(on) for port, on in chosen.items()})


def absent_inputs(space: InputSpace) -> EdgeCase:
    forms = {port: space.feeds.specs[port].types[0].WhichOneof("value") for port in space.feeds.inputs}
    absent = Attempt(
        "{0} {1} absent", replaced={p: None for p, form in forms.items() if form == "optional_type"}
    )
    attempts = [*absent.parts()[:MOST_ALONE], absent] if absent.replaced else []
    return EdgeCase("absent inputs", "they are declared optional", attempts)

"""Which input or output of one model stands for which of the other. The diff and the run must agree on it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Port(NamedTuple):
    """An input or output by its name on each side; None on a side that lacks it."""

    a: str | None
    b: str | None
    by_position: bool = False

    @property
    def name(self) -> str:
        return self.a if self.a is not None else self.b or ""


def pair_names(
    in_a: Sequence[str], in_b: Sequence[str], names: Mapping[str, str], by_position: bool = True
) -> list[Port]:
    """By `names`, then by equal name, then by position among the rest. A's come first, in order."""
    in_a, free = list(dict.fromkeys(in_a)), dict.fromkeys(in_b)
    ports: dict[str, Port] = {}
    for partner_of in (names.get, lambda name: name):
        for name in in_a:
            if name not in ports and (partner := partner_of(name)) is not None and partner in free:
                ports[name] = Port(name, partner)
                del free[partner]
    rest = [name for name in in_a if name not in ports] if by_position else []
    for name, partner in zip(rest, list(free), strict=False):
        ports[name] = Port(name, partner, by_position=True)
        del free[partner]
    return [ports.get(name, Port(name, None)) for name in in_a] + [Port(None, name) for name in free]

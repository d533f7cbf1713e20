"""How much each layer with weights harms an output, at a cost that does not grow with their number."""

from collections.abc import Sequence
from contextlib import closing
from statistics import median

from onnxlab.blame import impact
from onnxlab.blame.case import Case
from onnxlab.repairing.parts import BROKEN, Part

_MOST_MEASURED = 40  # Each takes a run of the model.


def of_weights(parts: Sequence[Part], case: Case) -> dict[str, float]:
    """By tensor, the error of an output when that layer alone is B's.

    Past the likeliest, it is the layer's own error, grown as that of like layers was seen to grow.
    """
    weighty = [part for part in parts if part.is_restored and part.is_culprit and not part.is_free]
    weighty.sort(key=lambda part: -part.error / part.cost)
    firsts = {part.role: part for part in reversed(weighty)}
    measured = {
        part.layer: part for part in list(dict.fromkeys([*firsts.values(), *weighty]))[:_MOST_MEASURED]
    }
    harm, growth = dict[str, float](), dict[object, list[float]]()
    with closing(impact.one_by_one(measured, impact.first_differing(case))) as impacts:
        for each in impacts:
            part = measured[each.layer]
            harm[part.name] = min(each.gap.badness, BROKEN) if each.gap else BROKEN
            for kind in (part.role, None):
                growth.setdefault(kind, []).append(harm[part.name] / (part.error**0.5 or 1))
    rest = (part for part in weighty if part.name not in harm)
    return harm | {part.name: part.error**0.5 * median(growth.get(part.role, growth[None])) for part in rest}

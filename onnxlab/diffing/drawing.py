"""The figures of `Diff.draw`."""

from numbers import Integral
from typing import TYPE_CHECKING

from onnxlab.alignment.alignment import Alignment
from onnxlab.diffing.overview import overview
from onnxlab.diffing.places import Places
from onnxlab.errors import OptionError
from onnxlab.wording import suggest

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure(
    alignment: Alignment, region: int | str | None, block: str | None, node: int | None, weight: int | None
) -> "Figure":
    """One region, node or weight with A beside B; or else the map, of one block or of the whole model."""
    from onnxlab.views.drawing.graph_figure import draw

    if sum(each is not None for each in (region, block, node, weight)) > 1:
        raise OptionError("Give one of region, block, node and weight.")
    places = Places(alignment)
    title = " → ".join(places.labels)
    if region == "overview":
        return draw(overview(alignment), title)
    if region is not None:
        shown = places.region(checked_region(alignment, region))
        return draw(shown.graph, shown.caption, places.labels)
    if node is None and weight is None:
        blocks = places.map
        if block and block not in blocks.blocks:
            raise OptionError(f"There is no block {block!r}; see `blocks`.{suggest(block, blocks.blocks)}")
        level = blocks.way_to_block(block or "")[-1]
        return draw(blocks.picture(blocks.parts(level)), block or title)
    if weight is None:
        place = places.of_node(_checked_row("nodes", node, places.node_count))
    else:
        place = places.of_weight(_checked_row("weights", weight, len(alignment.weights)))
    shown = places.surroundings(place)
    return draw(shown.graph, shown.caption, places.labels, focus=place.box)


def checked_region(alignment: Alignment, region: object) -> int:
    count = len(alignment.regions)
    if not (isinstance(region, Integral) and 0 <= int(region) < count):
        known = f"Regions count from 0 to {count - 1}" if count else "No nodes differ"
        raise OptionError(f"There is no region {region!r}. {known}; see `regions`.")
    return int(region)


def _checked_row(table: str, row: object, count: int) -> int:
    if not (isinstance(row, Integral) and 0 <= int(row) < count):
        raise OptionError(f"`{table}` has no row {row!r}. Give a number from its index.")
    return int(row)

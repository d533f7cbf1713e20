"""With `steps=True`, read the user's samples as the steps of one stream."""

import itertools

from onnxlab import progress
from onnxlab.errors import OptionError
from onnxlab.inputs import state
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds
from onnxlab.inputs.sources.data import Data
from onnxlab.verdict.options import MOST_STEPS
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.steps.recording import Recording
from onnxlab.verdict.steps.sequences import Chunk

GENERATED_STEPS = 32


def record(pair: Pair, data: Data, feeds: Feeds, choice: Choice) -> Recording[Chunk]:
    """What a later sample leaves out stays as the first one gave it, such as a sample rate."""
    wanted = pair.options.samples
    if data.is_single:
        (batch,) = data
        if not wanted and not feeds.missing(batch.values):
            raise OptionError(
                "steps=True takes a sample for each step, but inputs is a single one. Give a list of dicts, "
                "or cut the arrays into steps with batch_size=1."
            )
        batches, known = itertools.repeat(batch, wanted or GENERATED_STEPS), wanted or 0
    else:
        batches, known = data.first(wanted), min(wanted or data.count, data.count)  # type: ignore[assignment]
    chunks, first, settings = Recording[Chunk](), None, dict[str, object]()
    for step, batch in enumerate(batches):
        if max(step + 1, known) > MOST_STEPS:
            raise OptionError(f"A stream has at most {MOST_STEPS:,} steps. Take its start with samples=.")
        progress.report("Reading the stream", step, known)
        feed = feeds.make(step, choice, {**settings, **batch.values}, first and first.sizes)
        if first is None:
            first = feed
            given = (port for port, why in feed.why.items() if why == "given" and port in feeds.inputs)
            settings = {port.name: feed.value(port) for port in given}
            check_wiring(pair, feed)
        chunks.append(Chunk(feed, batch.labels))
    if first is None:
        raise OptionError("inputs holds no sample. If it is an iterator, it may have been used up.")
    return chunks


def check_wiring(pair: Pair, feed: Feed) -> None:
    """An input that was left out and that an output could feed must not get noise in place of state."""
    is_given = any(why == "given" for why in feed.why.values())
    for side in pair.sides if is_given and pair.options.state is None else ():
        interface = pair.interfaces.of(side.letter)
        logits = interface.decoder.logits if interface.decoder else None
        outputs = [
            name for name in side.model.main.outputs if name not in interface.wiring and name != logits
        ]
        drawn = (port.a if side.letter == "A" else port.b for port, why in feed.why.items() if why != "given")
        fitting = {
            name: found for name in drawn if name and (found := state.feeders(side.model, name, outputs))
        }
        if fitting:
            raise state.ambiguous(fitting, interface.wiring)

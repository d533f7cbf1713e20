"""A short run of steps. A fault in how state is handed on can pass every single call."""

from onnxlab.inputs.feeds import Feed
from onnxlab.verdict.search.edge_cases import EdgeCase
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.steps.recording import Recording
from onnxlab.verdict.steps.sequences import Chunk, Length

EDGE = EdgeCase("steps", "an error in the state adds up from step to step", [])
CLAUSE = "each model is fed its own state"

_STEPS, _STEPS_IF_COSTLY = 48, 12


def short_run(space: InputSpace, number: int) -> tuple[Feed, Length]:
    """The feed to start from, without any state, and how the sequence goes on. `number` seeds its values."""
    interfaces, count = space.pair.interfaces, _STEPS if space.is_cheap else _STEPS_IF_COSTLY
    generates = all(each.decoder for each in interfaces)

    def start(step: int) -> Feed:
        feed = space.ordinary(number + step, {})
        is_left_out = interfaces.is_driven if generates else lambda port: port in space.feeds.state
        values = {port: value for port, value in feed.values().items() if not is_left_out(port)}
        return space.feeds.assemble(values, {port: feed.why[port] for port in values}, feed.sizes)

    if generates:
        return start(0), count
    chunks = Recording(Chunk(start(step)) for step in range(count))
    return chunks[0].feed, chunks

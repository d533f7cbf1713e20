"""`cache`: a prompt that is read at once gives what it gives token by token."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxlab.checking import sizes
from onnxlab.checking.examinee import Examinee, Values, row_of
from onnxlab.checking.finding import Finding, Skipped, name_of
from onnxlab.checking.refeeding import ALL, Call, Places, Way, examine
from onnxlab.errors import RunError
from onnxlab.graph import Node
from onnxlab.graph.analysis import traits
from onnxlab.inputs.feeds import Feed
from onnxlab.runners import ModelRunner, OutOfMemory, Timeout
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.steps.sequences import Generation

_LENGTHS = (2, 7, 35)  # of the prompts; the shortest that fails shows the fault before it spreads


@dataclass
class TokenByToken(Way):
    """The last token's call is compared, as all others went into its cache; and the first, which has none."""

    pair: Pair
    name = "one token at a time"
    latest: Values | None = None  # the feed that was made last, for when the model refuses it

    def calls(self, feed: Values, runner: ModelRunner) -> Iterator[Call]:
        generation = _generation(self.pair, feed)
        state = generation.first_state("A")
        *earlier, last = generation.calls("A", 0, has_state=True, singly=True)
        for call in earlier:
            self.latest = call.feed | state
            if call is earlier[0]:
                yield Call(self.latest, partial(_places, slice(1)))
            state = self.pair.interfaces.a.carry.after(self.latest, runner.run(self.latest))
        self.latest = last.feed | state
        yield Call(self.latest, partial(_places, slice(-1, None)))

    def judges(self, name: str, plain: np.ndarray, other: np.ndarray) -> bool:
        return name not in self.pair.interfaces.a.wiring

    def origin(self, node: Node) -> Node:
        """A node that only appends to a wrong cache is not at fault. The one that made the cache is."""
        producers = node.scope.producers
        made_as = {link.input: link.output for link in self.pair.interfaces.a.links}
        for name in node.inputs if node.op == "Concat" else ():
            while name in producers and producers[name].op in traits.ADAPTERS:
                name = producers[name].inputs[0]
            if name in made_as:
                return producers.get(made_as[name], node)
        return node


def _places(token: slice, size: int, single: int) -> list[tuple[Places, Places]]:
    return [(ALL, ALL)] if size == single else [(token, ALL)] if single == 1 < size else []


def _generation(pair: Pair, feed: Values) -> Generation:
    return Generation(pair, Feed(feed, feed, {}, {}), 1)


def as_prompt(examinee: Examinee, feed: Values, length: int | None = None) -> Values:
    """A decoder's feed with an empty cache and no padding. Its tokens are repeated or cut to `length`."""
    interface = examinee.pair.interfaces.a
    assert interface.decoder
    tokens = feed[interface.decoder.tokens]
    tokens = tokens.take(range(length or tokens.shape[1]), axis=1, mode="wrap")
    given = {name: value for name, value in feed.items() if name not in interface.driven}
    generation = _generation(examinee.pair, given | {interface.decoder.tokens: tokens})
    return generation.calls("A", 0, has_state=False)[0].feed | generation.first_state("A")


def check(examinee: Examinee) -> Finding:
    interface = examinee.pair.interfaces.a
    if not (interface.links and interface.decoder):
        raise Skipped("The model is no decoder with a cache.")
    if length := interface.decoder.inputs["tokens"].fixed_length:
        raise Skipped(f"The number of tokens in a call is fixed at {length}.")
    row = row_of(examinee.samples[0], examinee.row_axes, 0)
    prompts = {length: as_prompt(examinee, row, length) for length in _LENGTHS}
    prompts = {length: feed for length, feed in prompts.items() if not sizes.outcome(examinee, feed).error}
    if not prompts:
        raise Skipped("The model does not read several tokens with an empty cache.")
    way = TokenByToken(examinee.pair)
    holds = f"Prompts of up to {max(prompts)} tokens give the same at once as token by token."
    try:
        return examine(examinee, way, list(prompts.values()), holds, "Token by token")
    except (Timeout, OutOfMemory):
        raise
    except RunError as error:
        assert way.latest
        node = sizes.failing_node(examinee.session, way.latest)
        detail = f"A prompt is read at once, but fails token by token: {error}."
        return Finding("fails", detail, name_of(node), examinee.experiment(examinee.model, [way.latest]))

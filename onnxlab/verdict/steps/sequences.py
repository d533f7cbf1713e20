"""The two kinds of sequence: a generation from a prompt, and a stream of the user's samples."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.graph.ops import types
from onnxlab.inputs import ports, prompts
from onnxlab.inputs.decoder import Decoder, Role, Text
from onnxlab.inputs.feeds import Feed
from onnxlab.verdict.pair import Letter, Pair
from onnxlab.verdict.steps.recording import Recording

_Values = dict[str, Any]
_TIME = re.compile(r"seq|time|len|frame|step|sample|^t$", re.IGNORECASE)


class Call(NamedTuple):
    """What one side is fed in one call, apart from its state."""

    feed: _Values
    last: np.ndarray | None = None  # the place of each row's last token, counted from the end


class Chunk(NamedTuple):
    """One step of a stream."""

    feed: Feed
    labels: np.ndarray | None = None


Length = int | Recording[Chunk]  # how many tokens to generate, or the stream itself


class _Sequence:
    """`first` is the feed that the user gave or that was generated, which may hold a first state."""

    def __init__(self, pair: Pair, first: Feed, rows: int) -> None:
        self.pair, self.first, self.rows = pair, first, rows

    def first_state(self, letter: Letter) -> _Values:
        fed, model = self._fed(self.first, letter), self.pair.side(letter).model
        sizes = {
            name: size
            for input, value in fed.items()
            if isinstance(value, np.ndarray)
            for name, size in zip(
                types.shape(ports.input_type(model, input)) or (), self._shared(value), strict=False
            )
            if isinstance(name, str)
        }
        links = self.pair.interfaces.of(letter).links
        return {
            link.input: fed[link.input] if link.input in fed else link.start(self.rows, sizes)
            for link in links
        }

    def _shared(self, value: np.ndarray) -> tuple[int, ...]:
        """The sizes of an input that its namesakes in the state have too."""
        return value.shape

    def _fed(self, feed: Feed, letter: Letter) -> _Values:
        return feed.a if letter == "A" else feed.b

    def _without_state(self, feed: Feed, letter: Letter) -> _Values:
        state = set(self.pair.interfaces.of(letter).wiring.values())
        return {name: value for name, value in self._fed(feed, letter).items() if name not in state}


class Generation(_Sequence):
    """A prompt, and the tokens that follow it. Whoever runs it adds the next with `choose`."""

    def __init__(self, pair: Pair, first: Feed, count: int) -> None:
        self.pair, self.first, self.count = pair, first, count
        ids = self._given("tokens")
        if np.ndim(ids) != 2 or not ids.size:
            raise OptionError(f"The prompt has the shape {np.shape(ids)}. Give rows of at least one token.")
        super().__init__(pair, first, len(ids))
        self.text = Text.left_padded(ids, self._mask(ids))
        self._prompt_length, self._ends = ids.shape[1], prompts.end_tokens(pair.options.tokenizer)
        tags = self._given("tag")
        self._tag = 0 if tags is None else int(tags[0, 0])
        self._constants = {letter: self._without_state(first, letter) for letter in ("A", "B")}
        self._last_steps = np.full(self.rows, count - 1)  # of each row

    @property
    def tokens(self) -> np.ndarray:
        """Those that were chosen so far, in rows."""
        return self.text.ids[:, self._prompt_length :]

    def rows_of_tokens(self) -> list[list[int]]:
        """Each up to its end token."""
        return [row[: last + 1].tolist() for row, last in zip(self.tokens, self._last_steps, strict=True)]

    def alone(self, row: int) -> "Generation":
        """One row without its padding, and with the tokens that it has so far."""
        is_real = self.text.mask[row, -self.text.ids.shape[1] :][: self._prompt_length]

        def of_row(letter: Letter) -> _Values:
            decoder, fed = self.decoder(letter), self._fed(self.first, letter)
            rows = {
                name: value[row : row + 1] if np.shape(value)[:1] == (self.rows,) else value
                for name, value in fed.items()
                if name not in decoder.names
            }
            return rows | {decoder.tokens: self.text.ids[row : row + 1, : self._prompt_length][:, is_real]}

        alone = Generation(self.pair, self.first._replace(a=of_row("A"), b=of_row("B")), self.count)
        for step, token in enumerate(self.tokens[row]):
            alone.append(step, np.array([token]))
        return alone

    def decoder(self, letter: Letter) -> Decoder:
        found = self.pair.interfaces.of(letter).decoder
        assert found
        return found

    def calls(self, letter: Letter, step: int, has_state: bool, singly: bool = False) -> list[Call]:
        """Without state, a side reads all that came before. Some read even a prompt one token at a time."""
        decoder, stop = self.decoder(letter), self._prompt_length + step
        start = stop - 1 if has_state and step else 0
        is_single = has_state and (singly or decoder.reads_singly)
        spans = [(place, place + 1) for place in range(start, stop)] if is_single else [(start, stop)]
        feeds = (decoder.feed(self.text, first, end, self._tag) for first, end in spans)
        return [Call(self._constants[letter] | feed, last) for feed, last in feeds]

    def choose(self, step: int, letter: Letter, outputs: Mapping[str, Any]) -> None:
        """Go on with one side's greedy token. A row that has ended repeats its end token."""
        scores = outputs[self.decoder(letter).logits]
        tokens = scores.reshape(self.rows, -1).argmax(axis=1)
        self.append(step, np.where(self.active(step), tokens, self.tokens[:, -1]) if step else tokens)

    def append(self, step: int, tokens: np.ndarray) -> None:
        self.text = self.text.then(tokens[:, None].astype(self.text.ids.dtype))
        self._last_steps[np.isin(tokens, self._ends) & self.active(step)] = step

    def active(self, step: int) -> np.ndarray:
        """Which rows have not ended before this step."""
        return step <= self._last_steps

    def has(self, step: int) -> bool:
        return bool(self.active(step).any())

    def labels(self, step: int) -> None:
        return None

    def judged(self, step: int, a: _Values, b: _Values) -> tuple[_Values, _Values, int]:
        """The outputs of the rows that go on, and how many those are."""
        in_a, in_b = a.get(self.decoder("A").logits), b.get(name := self.decoder("B").logits)
        if in_a is not None and in_b is not None and in_a.size == in_b.size:
            b = b | {name: in_b.reshape(in_a.shape)}  # One side may leave out the axis of the tokens.
        if (active := self.active(step)).all():
            return a, b, self.rows
        a, b = (
            {
                name: each[active] if np.shape(each)[:1] == active.shape else each
                for name, each in side.items()
            }
            for side in (a, b)
        )
        return a, b, int(active.sum())

    def _shared(self, value: np.ndarray) -> tuple[int, ...]:
        return value.shape[:1]  # A cache may be named after the sequence's length, and still starts empty.

    def _given(self, role: Role) -> Any:
        for letter in ("A", "B"):
            each = self.decoder(letter).inputs.get(role)
            if each and each.name in (fed := self._fed(self.first, letter)):
                return fed[each.name]
        return None

    def _mask(self, ids: np.ndarray) -> np.ndarray:
        growing = (
            link
            for link in self.pair.interfaces.a.links
            if link.axis is not None and link.input in self.first.a
        )
        past = next((self.first.a[link.input].shape[link.axis] for link in growing), 0)
        if (mask := self._given("mask")) is None:
            return np.ones((len(ids), past + ids.shape[1]), bool)
        if mask.shape != (len(ids), past + ids.shape[1]):
            raise OptionError(
                f"The mask has the shape {types.shape_text(mask.shape)}, but the prompt has "
                f"{types.shape_text(ids.shape)} tokens, and the cache holds {past}. Let the mask span both."
            )
        if not mask[:, past:].any(axis=1).all():
            raise OptionError(
                "A row of the mask is all zeros, so it has no token to go on from. Leave it out."
            )
        if not mask.all() and any("mask" not in self.decoder(each).inputs for each in ("A", "B")):
            raise OptionError(
                "The prompts are padded, but one model takes no mask. Feed one prompt at a time."
            )
        return mask


class Stream(_Sequence):
    """Samples that follow each other in time."""

    def __init__(self, pair: Pair, chunks: Recording[Chunk], rows: int) -> None:
        super().__init__(pair, chunks[0].feed, rows)
        self.count, self._chunks = len(chunks), chunks
        self._current = 0, chunks[0]
        self._so_far: dict[Letter, tuple[int, _Values]] = {}  # for a side without state, up to which step

    def calls(self, letter: Letter, step: int, has_state: bool, singly: bool = False) -> list[Call]:
        if has_state:
            return [Call(self._without_state(self._chunk(step).feed, letter))]
        done, whole = self._so_far.get(letter, (step + 1, {}))
        if done > step:
            done, whole = 0, self._without_state(self.first, letter)
        for later in range(done + 1, step + 1):
            feed = self._without_state(self._chunk(later).feed, letter)
            axes = self._time_axes[letter]
            whole = feed | {name: np.concatenate([whole[name], feed[name]], axes[name]) for name in axes}
        self._so_far[letter] = step, whole
        return [Call(whole)]

    def choose(self, step: int, letter: Letter, outputs: Mapping[str, Any]) -> None:
        """What comes next does not depend on the outputs."""

    def has(self, step: int) -> bool:
        return step < self.count

    def labels(self, step: int) -> np.ndarray | None:
        return self._chunk(step).labels

    def judged(self, step: int, a: _Values, b: _Values) -> tuple[_Values, _Values, int]:
        """Of what a side without state makes of the whole stream, the end counts."""
        a, b = dict(a), dict(b)
        for port in self.pair.outputs if self._so_far else ():
            if port.a in a and port.b in b:
                whole, name, like = (a, port.a, b[port.b]) if "A" in self._so_far else (b, port.b, a[port.a])
                if np.ndim(whole[name]) == np.ndim(like):
                    ends = zip(np.shape(whole[name]), np.shape(like), strict=True)
                    whole[name] = whole[name][
                        tuple(slice(max(long - short, 0), None) for long, short in ends)
                    ]
        return a, b, self.rows

    def _chunk(self, step: int) -> Chunk:
        if self._current[0] != step:
            self._current = step, self._chunks[step]
        return self._current[1]

    @cached_property
    def _time_axes(self) -> dict[Letter, dict[str, int]]:
        """For each input that changes over the stream, the axis along which its steps are joined."""
        found: dict[Letter, dict[str, int]] = {}
        for side in self.pair.sides:
            fed = self._without_state(self.first, side.letter)
            shapes = {
                name: types.shape(ports.input_type(side.model, name)) or (None,) * value.ndim
                for name, value in fed.items()
                if np.ndim(value)
            }
            longest = max(map(len, shapes.values()), default=0)
            found[side.letter] = {
                name: _time_axis(shape) for name, shape in shapes.items() if len(shape) == longest
            }
        return found


def _time_axis(shape: types.Shape) -> int:
    """The dynamic axis that is named for time; or else the first dynamic one after the batch."""
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    named = [axis for axis in dynamic if _TIME.search(str(shape[axis]))]
    return next(iter(named or [axis for axis in dynamic if axis]), min(1, len(shape) - 1))


def of(pair: Pair, feed: Feed, length: Length, rows: int) -> Generation | Stream:
    return Stream(pair, length, rows) if isinstance(length, Recording) else Generation(pair, feed, length)

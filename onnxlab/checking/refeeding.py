"""Compare a model with itself when the same data is fed in another way, and find where the two part.

A `Way` turns one feed into other calls, and says which part of a tensor each call stands for. That one rule
serves twice: on the outputs, which `compare` then judges, and on the inner tensors, to name the node.
"""

import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnxlab.checking.examinee import Examinee, Session, Values
from onnxlab.checking.finding import Finding, Skipped, holding, name_of, starting_at
from onnxlab.errors import RunError
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, precision, traits
from onnxlab.graph.editing import cutting
from onnxlab.metrics import elements, measure
from onnxlab.metrics.rounding import coarsest, float_format
from onnxlab.runners import ModelRunner
from onnxlab.wording import quoted

Places = slice | np.ndarray
ALL = slice(None)
_BLOCKING = 1e4  # Scores of this size are a mask's, and would drown the others in a norm.


class Call(NamedTuple):
    """One call of the other way.

    `places` takes an axis' size in the plain run and in this one, and gives the places in each that stand for
    each other: several guesses where the layout is unknown, and none where they do not correspond.
    """

    feed: Values
    places: Callable[[int, int], Sequence[tuple[Places, Places]]]

    def parts(self, plain: Any, other: Any) -> Iterator[tuple[Any, Any]]:
        """The indices into both values of a tensor, for each guess."""
        if isinstance(plain, np.ndarray) and isinstance(other, np.ndarray) and plain.ndim == other.ndim:
            for guess in itertools.product(*map(self.places, plain.shape, other.shape)):
                yield _index(plain, [each[0] for each in guess]), _index(other, [each[1] for each in guess])


def _index(array: np.ndarray, places: Sequence[Places]) -> Any:
    if all(isinstance(each, slice) for each in places):
        return (*places, ...)
    return np.ix_(*(np.arange(size)[each] for size, each in zip(array.shape, places, strict=True)))


class Way:
    """Another way to feed the same data."""

    name: str  # in place of B's

    def calls(self, feed: Values, runner: ModelRunner) -> Iterator[Call]:
        raise NotImplementedError

    def judges(self, name: str, plain: np.ndarray, other: np.ndarray) -> bool:
        """Whether the property is about this output."""
        return True

    def origin(self, node: Node) -> Node:
        """The node at fault, given the first whose result differs."""
        return node


class Refed:
    """B of the comparison: the model's outputs, with the results of the way's calls in their places."""

    def __init__(self, session: Session, way: Way) -> None:
        self._session, self._way, self.__name__ = session, way, way.name
        self._made: dict[bytes, Values] = {}
        self.judged = list(session.model.main.outputs)

    def __call__(self, /, **feed: Any) -> Values:
        if (key := _digest(feed)) not in self._made:
            with self._session.running() as runner:
                self._made[key] = self._outputs(feed, runner)
        return self._made[key]

    def _outputs(self, feed: Values, runner: ModelRunner) -> Values:
        outputs = runner.run(feed)
        for call in self._way.calls(feed, runner):
            for name, other in runner.run(call.feed).items():
                part = _likeliest(list(call.parts(outputs[name], other)), outputs[name], other)
                if part and self._way.judges(name, outputs[name], other):
                    outputs[name] = outputs[name].copy()
                    outputs[name][part[0]] = other[part[1]]
                elif name in self.judged:
                    self.judged.remove(name)
        return outputs


def _likeliest(guesses: Sequence[tuple[Any, Any]], plain: Any, other: Any) -> tuple[Any, Any] | None:
    """Where the layout is unknown, it is the one under which the two differ least."""
    if len(guesses) < 2:
        return next(iter(guesses), None)
    return min(guesses, key=lambda guess: measure(plain[guess[0]], other[guess[1]]).badness)


def _digest(feed: Values) -> bytes:
    """A feed that is not known again only costs a run."""
    return hashlib.sha256(b"".join(pickle.dumps(feed[name]) for name in sorted(feed))).digest()


def examine(examinee: Examinee, way: Way, samples: Sequence[Values], holds: str, fails: str) -> Finding:
    """`holds` is the sentence for a match, and `fails` the clause that the effect follows."""
    refed = Refed(examinee.session, way)
    for feed in samples:  # Within `compare` the worker is taken, so this spares a second one.
        refed(**feed)
    if not refed.judged:
        raise Skipped(f"No output has a part that corresponds to {way.name}.")
    experiment = examinee.experiment(refed, samples, outputs=refed.judged, **_strictness(examinee))
    if experiment.comparison:
        others = [name for name in examinee.model.main.outputs if name not in refed.judged]
        return holding(f"{holds} Outputs left out: {quoted(others)}." if others else holds, experiment)
    if experiment.comparison.verdict != "mismatch":
        return Finding("skipped", experiment.comparison.reason, "", experiment)
    table = experiment.comparison.samples
    wrong = table[table.status == "mismatch"]
    wrong = wrong[wrong["sample"] == wrong["sample"].min()]
    node = None
    with suppress(RunError, IndexError):  # The failure stands even if the inner tensors cannot be had.
        node = _first_to_part(examinee.session, way, samples[wrong["sample"].iloc[0]], list(wrong.name_a))
    return Finding("fails", f"{fails}, {experiment.effect()}.{starting_at(node)}", name_of(node), experiment)


def _strictness(examinee: Examinee) -> dict[str, float]:
    """A scale that follows the data tips steps as rounding does, so the referee would excuse its effect."""
    is_dynamic = any(node.op in traits.DYNAMIC_QUANTIZERS for node in examinee.model.nodes)
    is_given = any(examinee.options.get(name) is not None for name in ("atol", "rtol", "max_rel_l2"))
    return {"rtol": float_format("float32").rtol} if is_dynamic and not is_given else {}


def _first_to_part(session: Session, way: Way, feed: Values, outputs: Sequence[str]) -> Node | None:
    model = session.flat
    names = _varying(model, outputs)
    with session.running() as runner:
        calls = list(way.calls(feed, runner))
    with session.tapped(names) as runner:
        plain = runner.run(feed)
        found = (_traced(model, call, plain, runner.run(call.feed), outputs) for call in calls)
        node = min(filter(None, found), key=model.main.rank.__getitem__, default=None)
    return node and way.origin(node)


def _varying(model: Model, outputs: Sequence[str]) -> list[str]:
    """The tensors on the way to these outputs, except those that are made from weights alone."""
    needed, varying = set(cutting.upstream(model, outputs, ()).nodes), dict.fromkeys(model.fed_inputs)
    for node in filter(needed.__contains__, model.main.order):
        if any(name in varying for name in node.reads):
            varying |= dict.fromkeys(filter(None, node.outputs))
    return [name for name in varying if name in model.main.producers]


def _traced(model: Model, call: Call, plain: Values, other: Values, outputs: Sequence[str]) -> Node | None:
    """The first node from which a difference reaches these outputs. One that cancels on the way is none."""
    from_values = flow.from_inputs(model)
    pending, seen, differing = list(outputs), set(), []
    while pending:
        if (name := pending.pop()) in seen or name not in plain:
            continue
        seen.add(name)
        x, y = plain[name], other[name]
        if (model.main, name) not in from_values and elements.shape(x) == elements.shape(y):
            continue  # It holds sizes, which are meant to differ.
        eps = coarsest(precision.floats(model, name) or ["float32"]).eps
        agreements = [_agree(x[in_x], y[in_y], eps) for in_x, in_y in call.parts(x, y)]
        if not any(agreements):
            node = model.main.producers[name]
            pending += node.reads
            differing += [node] if agreements else []
    return min(differing, key=model.main.rank.__getitem__, default=None)


def _agree(x: np.ndarray, y: np.ndarray, eps: float) -> bool:
    if elements.kind(x.dtype) == "float":
        is_open = (x > -_BLOCKING) | (y > -_BLOCKING)
        x, y = np.asarray(x[is_open]), np.asarray(y[is_open])
    return measure(x, y, eps).rounding

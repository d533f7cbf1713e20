"""Run both sides of an excerpt on one case, and say whether they agree."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxlab import progress
from onnxlab.diffing.learning import draws, terms
from onnxlab.diffing.learning.draws import Effort, Feed, Hints
from onnxlab.diffing.learning.excerpts import Excerpt, Step
from onnxlab.errors import RunError
from onnxlab.graph import Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.ranges import Range
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.ops import schemas
from onnxlab.patterns.language import spelling
from onnxlab.patterns.rewriting import literals
from onnxlab.patterns.rewriting.inference import Unfit
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.process.worker import Worker

# A value for each of A's constants and attributes. An input's array only gives its type and its shape.
Case = dict[str, Any]

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ROUNDINGS = 64  # how many units in the last place of the largest result two spellings may differ by
_HALF_ROUNDINGS = 8
_RUNTIME = Runtime("none", threads=1)  # Starting threads would take longer than a trial.


class Outcome(NamedTuple):
    """`ran` is false where A's side does not take the case, which then shows nothing."""

    ran: bool
    fault: str = ""

    @property
    def agrees(self) -> bool:
        return self.ran and not self.fault


class Trials(ExitStack):
    """All tensors are fed, so that one session serves all cases with the same attributes and types.

    The inputs that have `limits` keep to them.
    """

    def __init__(
        self,
        excerpt: Excerpt,
        explained: Mapping[str, terms.Term],
        worker: Worker,
        limits: Mapping[str, Range] | None = None,
    ) -> None:
        super().__init__()
        self._excerpt, self._explained, self._worker, self._limits = excerpt, explained, worker, limits or {}
        self.has_felt = False  # whether the two sides have ever given other results
        self._drawn: tuple[Any, list[tuple[str, Feed]]] = None, []
        self._sides: dict[Any, ModelRunner | RunError] = {}
        # Where B computes in 16 bits, their rounding is part of the change.
        targets = [node.attributes.get("to") for node in excerpt.right if node.op == "Cast"]
        self._narrowed = [helper.tensor_dtype_to_np_dtype(to) for to in _HALVES if to in targets]
        nodes = (*excerpt.left, *excerpt.right)
        self._decides = any(map(traits.decides, nodes))
        self._tests_for_nan = any(
            x.op in ("IsNaN", "IsInf", "Equal") or x.domain == "ai.onnx.ml" for x in nodes
        )
        self._written = [term.value for term in explained.values() if isinstance(term, terms.Fixed)]
        self._adds_one = any(
            traits.has(x.op, Trait.ADDS_ONE) or x.op in ("Exp", "Tanh", "Cos") for x in nodes
        )
        # How well a normalization's kernel copes is up to the runtime.
        self._may_shift = not any(x.op.endswith("Normalization") for x in excerpt.right)
        # Exporters and optimizers disregard empty tensors, except with the attribute that is about them.
        before, after = (
            any(x.attributes.get("allowzero") for x in side) for side in (excerpt.left, excerpt.right)
        )
        self._may_be_empty = before != after and any(x.op == "Reshape" for x in excerpt.right)

    def run(self, case: Case, effort: Effort = Effort.USUAL, rewritten: ModelProto | None = None) -> Outcome:
        """`rewritten` stands in for B's side."""
        progress.tick()
        taken = self._taken(case, effort)
        if not taken:
            return Outcome(False)
        feeds = [feed for _, feed, _ in taken]
        try:
            if rewritten:
                results = [list(each.values()) for each in self._loaded(rewritten).run_each(feeds)]
            else:
                results = self._results(1, case | self._derived(case), feeds)
        except (RunError, Unfit, ValueError):
            return Outcome(True, "does not run")
        for (name, feed, expected), got in zip(taken, results, strict=True):
            if fault := self._fault(case, feed, expected, got):
                self.has_felt = True
                return Outcome(True, fault if name == draws.ORDINARY else f"{fault} for {name}")
        return Outcome(True)

    def specimen(self, case: Case) -> ModelProto:
        """A's side as a model like any other, with shapes and stored constants."""
        proto = self._model(0, case)
        del proto.graph.input[:]
        for key in self._excerpt.keys("x"):
            proto.graph.input.append(_declared(key, case[key], case[key].shape))
        proto.graph.initializer.extend(
            numpy_helper.from_array(case[key], key) for key in self._excerpt.keys("c")
        )
        return proto

    def _taken(self, case: Case, effort: Effort) -> list[tuple[str, Feed, list[np.ndarray]]]:
        """The inputs of which A's side makes numbers, each with its name and its results."""
        named, taken = self._feeds(case, effort), list[tuple[str, Feed, list[np.ndarray]]]()
        try:
            results = self._results(0, case, [feed for _, feed in named])
            taken += ((*each, made) for each, made in zip(named, results, strict=True))
        except (RunError, Unfit):  # Integers can be refused for their values, and then the others count.
            may_refuse = self._may_be_empty or any(x.dtype.kind in "iu" for x in named[0][1].values())
            for name, feed in named if may_refuse else ():
                with suppress(RunError, Unfit):
                    taken.append((name, feed, self._results(0, case, [feed])[0]))
        return [(name, feed, results) for name, feed, results in taken if not all(map(_is_void, results))]

    def _feeds(self, case: Case, effort: Effort) -> list[tuple[str, Feed]]:
        """Many cases in a row have the same, since they differ only in a weight or an attribute."""
        inputs = {key: case[key] for key in self._excerpt.keys("x")}
        is_half = self._unit(inputs.values()) > 1e-4
        hints = Hints(is_half, self._landmarks(case), self._may_shift, self._may_be_empty)
        if (key := ([(x.dtype, x.shape) for x in inputs.values()], effort, hints)) != self._drawn[0]:
            made = draws.feeds(inputs, effort, hints)
            self._drawn = key, [(name, self._within_limits(feed)) for name, feed in made]
        return self._drawn[1]

    def _within_limits(self, feed: Feed) -> Feed:
        clipped = {key: np.clip(feed[key].astype(float), *ends) for key, ends in self._limits.items()}
        return feed | {key: np.asarray(each).astype(feed[key].dtype) for key, each in clipped.items()}

    def _landmarks(self, case: Case) -> tuple[float, ...]:
        """The numbers that either side names. NaN and the infinities count where a node asks about them."""
        values = [*(case[key] for key in self._excerpt.keys("ca")), *self._written]
        arrays = (each for each in map(spelling.as_array, values) if each is not None)
        numbers = [float(n) for x in arrays if x.size <= 16 and x.dtype.kind in "fiu" for n in x.ravel()]
        finite = [each for each in dict.fromkeys(numbers) if math.isfinite(each)]
        return (*finite, *[math.nan, math.inf, -math.inf] * self._tests_for_nan)

    def _fault(self, case: Case, feed: Feed, expected: list[np.ndarray], got: list[np.ndarray]) -> str:
        for place, (a, b) in enumerate(zip(expected, got, strict=True)):
            if a.dtype != b.dtype or a.shape != b.shape:
                return f"gives another {'type' if a.dtype != b.dtype else 'shape'}"
            if np.array_equal(a, b):
                continue
            if not terms.is_float(a):
                return "gives other values"
            unit = self._unit([a, *feed.values()])
            size = float(np.abs(a).max(initial=0, where=np.isfinite(a)))
            allowed = unit * ((_HALF_ROUNDINGS if unit > 1e-4 else _ROUNDINGS) * size + 2 * self._adds_one)
            gap = _gap(a, b)
            if gap > allowed and gap > allowed + self._sensitivity(case, feed, place, a, unit):
                return "gives other values"
        return ""

    def _unit(self, arrays: Iterable[np.ndarray]) -> float:
        """The rounding of the narrowest float. Attributes are float32, so nothing is more exact than that."""
        dtypes = [np.float32, *self._narrowed, *(each.dtype for each in arrays if terms.is_float(each))]
        return max(map(_rounding, dtypes))

    def _derived(self, case: Case) -> Case:
        """B's values. A number that is written out takes the type of the floats around it."""
        found = {key: terms.evaluate(term, case.get) for key, term in self._explained.items()}
        usual = next((case[key].dtype for key in self._excerpt.keys("x") if terms.is_float(case[key])), None)
        for key in self._excerpt.keys("k"):
            found[key] = array = np.asarray(spelling.as_array(found[key]))
            is_written = not any(each[0] == "c" for each in terms.leaves(self._explained[key]))
            if usual and is_written and array.dtype == np.float32 and not self._narrowed:
                found[key] = array.astype(usual)
        return found

    def _sensitivity(self, case: Case, feed: Feed, place: int, result: np.ndarray, unit: float) -> float:
        """How far A's own result moves when its inputs and constants are rounded otherwise."""
        if self._decides:  # A jump would excuse any difference at a tie.
            return 0.0
        random = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            nudged = {
                key: x
                if _is_exponent(self._excerpt, key)
                else np.asarray(x * (1 + 4 * unit * random.choice([-1, 1], x.shape))).astype(x.dtype)
                for key, x in ({key: case[key] for key in self._excerpt.keys("c")} | feed).items()
                if terms.is_float(x)
            }
        try:
            moved = self._results(0, case, [feed | nudged])[0][place]
        except RunError:
            return 0.0
        gap = _gap(result, moved) if moved.shape == result.shape else 0.0
        return 4 * gap if math.isfinite(gap) else 0.0

    def _results(self, side: int, values: Case, feeds: list[Feed]) -> list[list[np.ndarray]]:
        key = side, *(value.dtype if name[0] in "xck" else repr(value) for name, value in values.items())
        if key not in self._sides:
            try:
                self._sides[key] = self._loaded(self._model(side, values))
            except RunError as error:
                self._sides[key] = error
        if isinstance(runner := self._sides[key], RunError):
            raise runner
        results = [list(each.values()) for each in runner.run_each([values | feed for feed in feeds])]
        if not all(isinstance(each, np.ndarray) for each in results[0]):
            raise RunError("It gives something other than tensors.")
        return results

    def _loaded(self, proto: ModelProto) -> ModelRunner:
        runner = self.enter_context(ModelRunner(self._worker, proto, _RUNTIME, lean=True))
        runner.load()
        return runner

    def _model(self, side: int, values: Case) -> ModelProto:
        excerpt, form = self._excerpt, self._excerpt.form
        steps = list(zip(form.left + form.right, excerpt.left + excerpt.right, strict=True))
        needed, nodes = {end[side] for end in form.ends}, list[NodeProto]()
        for step, node in reversed(steps):
            if not needed.isdisjoint(filter(None, step.outputs)) or (not side and step in form.left):
                needed.update(step.inputs)
                nodes.insert(0, _node(step, node, values))
        graph = GraphProto(name="trial", node=nodes)
        graph.input.extend(_declared(key, values[key]) for key in excerpt.keys("xck") if key in needed)
        for number, end in enumerate(form.ends):
            graph.node.append(helper.make_node("Identity", [end[side]], [f"y{number}"]))
            graph.output.add(name=f"y{number}")
        opsets = {"": excerpt.a.opsets.get("", schemas.DEFAULT_OPSET)}
        for node in (*excerpt.left, *excerpt.right) if side else excerpt.left:
            opsets[node.domain] = node.version or 1
        imports = [helper.make_opsetid(*each) for each in opsets.items()]
        return ModelProto(ir_version=schemas.DEFAULT_IR_VERSION, graph=graph, opset_import=imports)


def _node(step: Step, like: Node, values: Case) -> NodeProto:
    node = helper.make_node(like.op, step.inputs, step.outputs, domain=like.domain)
    kinds: dict[str, Any] = {each.name: each.type for each in like.proto.attribute}
    if schema := schemas.schema(like.domain, like.op, like.version):
        declared: Any = schema.attributes
        kinds |= {name: int(each.type) for name, each in declared.items()}
    for name, key in step.attributes:
        if values[key] is not None:
            node.attribute.append(literals.attribute(name, values[key], kinds.get(name)))
    node.attribute.extend(each for each in like.proto.attribute if each.name == "num_outputs")
    return node


def _declared(key: str, array: np.ndarray, shape: Any = None) -> Any:
    return helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _is_exponent(excerpt: Excerpt, key: str) -> bool:
    """A negative number has no power that is nearly whole."""
    node, place = excerpt.reader(key)
    return (node.op, place) == ("Pow", 1)


@cache
def _rounding(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _is_void(result: np.ndarray) -> bool:
    return terms.is_float(result) and result.size > 0 and not np.isfinite(result).any()


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference where A's result is a number. An infinity may be an overflow on the way."""
    with np.errstate(all="ignore"):
        gaps = np.abs(a.astype(np.float64) - b.astype(np.float64))[np.isfinite(a)]
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))

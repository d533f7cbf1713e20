"""Run both sides of an excerpt on one case, and say whether they agree."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from onnxlab import progress
from onnxlab.diffing.learning import terms
from onnxlab.diffing.learning.excerpts import Excerpt, Step
from onnxlab.errors import RunError
from onnxlab.graph import Node
from onnxlab.graph.ops import schemas
from onnxlab.patterns.rewriting import literals
from onnxlab.patterns.rewriting.inference import Unfit
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.process.worker import Worker

# A value for each of A's constants and attributes. An input's array only gives its type and its shape.
Case = dict[str, Any]
Feed = dict[str, np.ndarray]

# An epsilon shows among tiny values, and a limit among huge ones.
_SCALES = (1.0, 8.0, 1e-3, 1e3, 1e-6, 1e6)
EVERY_DRAW, _USUAL_DRAWS = len(_SCALES), 4
_ROUNDINGS = 64  # how many units in the last place of the largest result two spellings may differ by
_HALF_ROUNDINGS = 8


class Outcome(NamedTuple):
    """`ran` is false where A's side does not take the case, which then shows nothing."""

    ran: bool
    fault: str = ""

    @property
    def agrees(self) -> bool:
        return self.ran and not self.fault


class Trials(ExitStack):
    """All tensors are fed, so that one session serves all cases with the same attributes and types."""

    def __init__(self, excerpt: Excerpt, explained: Mapping[str, terms.Term], worker: Worker) -> None:
        super().__init__()
        self._excerpt, self._explained, self._worker = excerpt, explained, worker
        self._sides: dict[Any, ModelRunner | RunError] = {}

    def run(self, case: Case, draws: int = 0, rewritten: ModelProto | None = None) -> Outcome:
        """`draws` is the number of inputs to try. `rewritten` stands in for B's side."""
        progress.tick()
        taken = self._taken(case, draws)
        if not taken:
            return Outcome(False)
        feeds = [feed for feed, _ in taken]
        try:
            if rewritten:
                results = [list(each.values()) for each in self._loaded(rewritten).run_each(feeds)]
            else:
                derived = {key: terms.evaluate(term, case.get) for key, term in self._explained.items()}
                results = self._results(1, case | derived, feeds)
        except (RunError, Unfit, ValueError):
            return Outcome(True, "does not run")
        faults = (self._fault(case, *each, got) for each, got in zip(taken, results, strict=True))
        return Outcome(True, next(filter(None, faults), ""))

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

    def _taken(self, case: Case, draws: int) -> list[tuple[Feed, list[np.ndarray]]]:
        """The inputs of which A's side makes numbers, each with its results."""
        inputs = {key: case[key] for key in self._excerpt.keys("x")}
        has_integers = any(each.dtype.kind in "iu" for each in inputs.values())
        feeds = []
        for number in range((draws or (EVERY_DRAW if has_integers else _USUAL_DRAWS)) if inputs else 1):
            random = np.random.default_rng(number)
            feeds.append({key: _draw(like, number, random) for key, like in inputs.items()})
        taken: list[tuple[Feed, list[np.ndarray]]] = []
        # Only integers can be refused for their values.
        for batch in ([each] for each in feeds) if has_integers else [feeds]:
            with suppress(RunError, Unfit):
                taken += zip(batch, self._results(0, case, batch), strict=True)
        return [(feed, results) for feed, results in taken if not all(map(_is_void, results))]

    def _fault(self, case: Case, feed: Feed, expected: list[np.ndarray], got: list[np.ndarray]) -> str:
        for place, (a, b) in enumerate(zip(expected, got, strict=True)):
            if a.dtype != b.dtype or a.shape != b.shape:
                return f"gives another {'type' if a.dtype != b.dtype else 'shape'}"
            if not terms.is_float(a):
                if not np.array_equal(a, b):
                    return "gives other values"
                continue
            # Attributes are float32, so float64 is no more exact than that.
            arrays = (each for each in (a, *feed.values()) if terms.is_float(each))
            unit = max(*(float(ml_dtypes.finfo(each.dtype).eps) for each in arrays), 2.0**-23)
            size = float(np.abs(a).max(initial=0, where=np.isfinite(a)))
            allowed = unit * ((_ROUNDINGS if unit < 1e-4 else _HALF_ROUNDINGS) * size + 2)
            if (gap := _gap(a, b)) > allowed and gap > allowed + self._sensitivity(
                case, feed, place, a, unit
            ):
                return "gives other values"
        return ""

    def _sensitivity(self, case: Case, feed: Feed, place: int, result: np.ndarray, unit: float) -> float:
        """How far A's own result moves when its inputs are rounded otherwise."""
        random = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            nudged = {
                key: np.asarray(x * (1 + 4 * unit * random.choice([-1, 1], x.shape))).astype(x.dtype)
                for key, x in feed.items()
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
        runner = self.enter_context(ModelRunner(self._worker, proto, Runtime("none"), lean=True))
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
        kinds |= {name: each.type.value for name, each in schema.attributes.items()}
    for name, key in step.attributes:
        if values[key] is not None:
            node.attribute.append(literals.attribute(name, values[key], kinds.get(name)))
    node.attribute.extend(each for each in like.proto.attribute if each.name == "num_outputs")
    return node


def _declared(key: str, array: np.ndarray, shape: Any = None) -> Any:
    return helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _draw(like: np.ndarray, number: int, random: np.random.Generator) -> np.ndarray:
    """Integers may be sizes or indices, so several ranges are tried, of which A's side takes some."""
    values: Any
    if terms.is_float(like):
        # Sums of 16-bit floats overflow long before the largest scale.
        values = random.standard_normal(like.shape) * (
            _SCALES[number] if like.itemsize > 2 else _SCALES[number % 2]
        )
    elif like.dtype.kind == "b":
        values = random.integers(0, 2, like.shape) if like.size > 1 else np.full(like.shape, number % 2)
    else:
        low, high = ((1, 4), (0, 2), (1, 2), (0, 1), (-3, 4), (-1, 0) if like.size < 8 else (-300, 300))[
            number
        ]
        values = random.integers(low, high, like.shape)
    return np.asarray(values).astype(like.dtype)


def _is_void(result: np.ndarray) -> bool:
    return terms.is_float(result) and result.size > 0 and not np.isfinite(result).any()


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference where A's result is a number. An infinity may be an overflow on the way."""
    with np.errstate(all="ignore"):
        gaps = np.abs(a.astype(np.float64) - b.astype(np.float64))[np.isfinite(a)]
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))

"""Spell an excerpt as a rule, as a person would write it."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnxlab.diffing.learning import terms
from onnxlab.diffing.learning.excerpts import Excerpt, Step, is_light
from onnxlab.diffing.learning.guards import KEEP, TIE, Guard
from onnxlab.diffing.learning.terms import Apply, Term
from onnxlab.graph import Node
from onnxlab.graph.ops import schemas, types
from onnxlab.patterns import writer
from onnxlab.patterns.language import spelling
from onnxlab.patterns.rewriting import opsets

_WIDTH = 88  # of a line of conditions
_VAGUE = {"a", "b", "c", "x", "y", "input", "inputs", "data", "data_0"}
# ONNX calls these operands only A and B, or X and Y.
_ROLES = {"Add": "bias", "Sub": "offset", "Mul": "factor", "Div": "divisor", "Pow": "exponent", "MatMul": "w"}


def write(excerpt: Excerpt, explained: Mapping[str, Term], guards: Collection[Guard]) -> str:
    return _Writer(excerpt, explained, guards).rule()


class _Writer:
    """Lines are written in order, and each key gets its name when it is first needed."""

    def __init__(self, excerpt: Excerpt, explained: Mapping[str, Term], guards: Collection[Guard]) -> None:
        self._excerpt, self._form, self._explained, self._guards = excerpt, excerpt.form, explained, guards
        self._leaders = {guard.keys[1]: guard.keys[0] for guard in guards if guard.text == TIE}
        kept = {self._leaders.get(guard.keys[0], guard.keys[0]) for guard in guards if guard.text == KEEP}
        self._kept = {key for key in excerpt.keys("ca") if self._leaders.get(key, key) in kept}
        self._names: dict[str, str] = {}
        self._taken = set(writer.RESERVED)
        self._right: list[str] = []
        self._helpers: dict[str, str] = {}  # the name for each expression that has a line
        self._heir = self._find_heir()
        passed_on = self._inherited(self._heir[1]) if self._heir else ()
        used = (
            key for name, term in explained.items() if name not in passed_on for key in terms.leaves(term)
        )
        self._used = {*used, *self._leaders, *self._leaders.values()}

    def rule(self) -> str:
        for old, _ in self._form.ends:
            self._names[old] = self._fresh("y")
        for old, new in self._form.ends:
            if new[0] == "u":
                self._names.setdefault(new, self._names[old])
        left = [self._left_line(place) for place in range(len(self._form.left))]
        for place in range(len(self._form.right)):
            self._right.append(self._right_line(place))
        for old, new in self._form.ends:
            if (source := self._right_operand(new)) != self._names[old]:
                self._right.append(f"{self._names[old]} = {source}")
        return "\n".join([*left, *self._conditions(), "=>", *self._right])

    def _find_heir(self) -> tuple[int, int] | None:
        """The one left and right line that get `<...>`: those between which most open attributes pass."""
        options = {}
        for place, node in enumerate(self._excerpt.right):
            if (old := terms.ancestor(self._excerpt, node)) is not None:
                keys = {key for _, key in self._form.left[old].attributes} - self._kept
                passing = {self._explained[key] for key in self._inherited(place, old)}
                named = {name for name, _ in self._form.right[place].attributes}
                lost = {name for name, key in self._form.left[old].attributes if key in keys} - named
                if keys & passing and (not lost or node.op != self._excerpt.left[old].op):
                    options[old, place] = len(keys & passing)
        return max(options, key=options.__getitem__, default=None)

    def _inherited(self, place: int, old: int | None = None) -> list[str]:
        """The attributes of a right line that have the value of their namesakes."""
        old = terms.ancestor(self._excerpt, self._excerpt.right[place]) if old is None else old
        return [
            key
            for name, key in self._form.right[place].attributes
            if self._explained[key] == f"a{old}_{name}"
        ]

    def _left_line(self, place: int) -> str:
        step, is_open = self._form.left[place], bool(self._heir and self._heir[0] == place)
        passing = {self._explained[key] for key in self._inherited(self._heir[1])} if self._heir else set()
        attributes = [
            f"{name}={self._left_value(key)}"
            for name, key in step.attributes
            if key in self._kept or key in self._used or (is_open and key not in passing)
        ]
        inputs = [self._left_value(key) if key else '""' for key in step.inputs]
        return self._line(step, self._excerpt.left[place], attributes + ["..."] * is_open, inputs)

    def _left_value(self, key: str) -> str:
        if key in self._kept and terms.is_spellable(value := self._excerpt.value(key)):
            return _literal(value, key)
        return self._name(key)

    def _right_line(self, place: int) -> str:
        step, node = self._form.right[place], self._excerpt.right[place]
        is_heir = bool(self._heir and self._heir[1] == place)
        inherited, defaults = self._inherited(place), schemas.defaults(node.domain, node.op, node.version)
        attributes = []
        for name, key in step.attributes:
            term = self._explained[key]
            if self._is_settled(term):
                value = self._excerpt.value(key)
                if value is not None and value != defaults.get(name):
                    attributes.append(f"{name}={_literal(value, key, exact=True)}")
            elif not (is_heir and key in inherited and term not in self._used):
                attributes.append(f"{name}={self._term(term, name, captured=True)}")
        inputs = [self._right_operand(key) if key else '""' for key in step.inputs]
        return self._line(step, node, attributes + ["..."] * is_heir, inputs)

    def _right_operand(self, key: str) -> str:
        if key[0] != "k":
            return self._left_value(key)
        term = self._explained[key]
        if self._is_settled(term) and terms.is_spellable(value := self._excerpt.value(key)):
            return self._shaped_literal(value)
        return self._term(term, f"new_{self._word(key)}", captured=False)

    def _shaped_literal(self, value: np.ndarray) -> str:
        text = _literal(value, "", exact=True)
        if value.ndim > 1:
            return self._helper(f"Reshape({text}, {[1] * value.ndim})", "constant", captured=False)
        return text

    def _is_settled(self, term: Term) -> bool:
        return self._kept.issuperset(terms.leaves(term))

    def _term(self, term: Term, stem: str, captured: bool) -> str:
        """A function gets a line of its own, which computes a `$value` for an attribute."""
        if isinstance(term, str):
            is_literal = term in self._kept and terms.is_spellable(value := self._excerpt.value(term))
            return _literal(value, term, exact=True) if is_literal else self._name(term)
        if not isinstance(term, Apply):
            return _literal(term.value, "", exact=True)
        operands = [
            self._term(each, each.op.lower() if isinstance(each, Apply) else "", captured)
            for each in term.operands
        ]
        settings = ", ".join(
            f"{name}={_literal(value, f'_{name}')}" for name, value in term.attributes.items()
        )
        return self._helper(
            f"{term.op}{f'<{settings}>' * bool(settings)}({', '.join(operands)})", stem, captured
        )

    def _helper(self, expression: str, stem: str, captured: bool) -> str:
        if expression not in self._helpers:
            self._helpers[expression] = "$" * captured + self._fresh(stem)
            self._right.append(f"{self._helpers[expression]} = {expression}")
        return self._helpers[expression]

    def _line(self, step: Step, node: Node, attributes: list[str], inputs: list[str]) -> str:
        for key in filter(None, step.outputs):
            if key not in self._names:
                self._names[key] = self._fresh(_short(node.op))
        outputs = ", ".join(self._names[key] if key else "?" for key in step.outputs)
        settings = f"<{', '.join(attributes)}>" if attributes else ""
        op = writer.operator(node)
        if (
            step in self._form.right
            and op in schemas.EARLY_OPERATORS
            and not schemas.schema("", op, node.version)
        ):
            op = f"{opsets.RUNTIME}.{op}"
        return f"{outputs} = {op}{settings}({', '.join(inputs)})"

    def _conditions(self) -> list[str]:
        excerpt, texts = self._excerpt, []
        for key in excerpt.keys("c"):
            if key in self._kept and not terms.is_spellable(value := excerpt.value(key)):
                texts.append(f"filled({self._name(key)}, {_literal(np.asarray(value.ravel()[0]), '')})")
            elif key not in self._kept and not is_light(excerpt.tensors[key]):
                texts.append(f"const({self._name(key)})")
        for guard in self._guards:
            # A literal has said all there is to say about its constant.
            is_moot = any(key in self._kept and key not in self._names for key in guard.keys)
            if guard.text not in (KEEP, TIE) and not is_moot:
                texts.append(guard.text.format(*map(self._name, guard.keys)))
            elif is_moot and guard.apart and guard.keys[0] not in self._kept:
                texts.append(guard.apart.format(self._name(guard.keys[0])))
        lines: list[str] = []
        for text in dict.fromkeys(texts):
            if lines and len(lines[-1]) + len(text) < _WIDTH:
                lines[-1] += f", {text}"
            else:
                lines.append(f"where {text}")
        return lines

    def _name(self, key: str) -> str:
        key = self._leaders.get(key, key)
        if key not in self._names:
            is_capture = key[0] == "a" or (key[0] == "c" and is_light(self._excerpt.tensors[key]))
            self._names[key] = "$" * is_capture + self._fresh(self._word(key))
        return self._names[key]

    def _word(self, key: str) -> str:
        """ONNX's word for an operand, by choice at the node that it ends up in."""
        heirs = [name for name, term in self._explained.items() if term == key]
        places = [self._excerpt.reader(each) for each in (*heirs, key)]
        words = [self._excerpt.operand(each) for each in (*heirs, key)]
        if word := next((each for each in words if each not in _VAGUE), ""):
            return word
        if key[0] == "x":
            return "x"
        if any(node.op.endswith(("Conv", "Gemm", "Normalization")) and place == 2 for node, place in places):
            return "bias"
        return _ROLES.get(places[-1][0].op, "value" if is_light(self._excerpt.tensors[key]) else "w")

    def _fresh(self, stem: str) -> str:
        stem = re.sub(r"[^a-z_]", "", stem.lower()) or "t"
        names = (f"{stem}{number if number > 1 else ''}" for number in range(1, len(self._taken) + 2))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name


def _short(op: str) -> str:
    return "norm" if op.endswith("Normalization") else op.removeprefix("Reduce").removeprefix("Global")


def _literal(value: Any, key: str, exact: bool = False) -> str:
    """`exact` keeps the point of a whole float, which tells its type where no schema does."""
    if value is None:
        return '""'
    if key.endswith("_to") and value in types.dtypes().values():
        return types.dtype_name(value)
    array = spelling.as_array(value)
    assert array is not None
    if array.dtype.kind == "O":
        return json.dumps(array.tolist())
    if array.dtype.kind == "V":  # ml_dtypes prints too few digits to tell its values apart
        array = array.astype(np.float32)
    items = [spelling.spell(each) for each in array.ravel()]
    if exact and terms.is_float(array):
        items = [f"{each}.0" if each.lstrip("-").isdigit() else each for each in items]
    return f"[{', '.join(items)}]" if array.ndim == 1 else items[0]

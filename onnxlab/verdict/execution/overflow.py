"""Find the overflow that float16 hardware would meet in B, and that the CPU hides."""

from functools import cached_property

from onnxlab.metrics import measure
from onnxlab.verdict.execution import float16
from onnxlab.verdict.execution.sides import Sides
from onnxlab.verdict.execution.task import Task
from onnxlab.verdict.pair import Pair, Side
from onnxlab.verdict.records import Outputs
from onnxlab.wording import quote


class Overflow:
    def __init__(self, pair: Pair, sides: Sides) -> None:
        self._pair, self._sides = pair, sides

    @cached_property
    def is_possible(self) -> bool:
        a, b = self._pair.sides
        return self._uses_float16(b) and not (self._pair.is_one_model and a.runtime == b.runtime)

    def _uses_float16(self, side: Side) -> bool:
        return side.is_onnx and any("float16" in side.floats(name) for name in side.model.main.outputs)

    def find(self, task: Task, a: Outputs, b: Outputs) -> tuple[Outputs | None, str]:
        """B's outputs in real float16 and what went wrong there, if an overflow spoils them."""
        ports = [port for port in self._pair.outputs if port.a in a and port.b in b]
        held = self._sides.run_altered(self._pair.b, task, "float16", float16.held)
        changed = [port for port in ports if float16.differs_grossly(b[port.b or ""], held[port.b or ""])]
        if changed and self._uses_float16(self._pair.a):  # An overflow that A shares is no difference.
            held_a = self._sides.run_altered(self._pair.a, task, "float16", float16.held)
            changed = [p for p in changed if float16.differs_grossly(held_a[p.name], held[p.b or ""])]
        if not changed:
            return None, ""
        model = self._sides.seeder.model(self._pair.b, task.draw)
        sums = self._sides.run_altered(self._pair.b, task, "float16 sums", float16.with_sums)
        if name := float16.first_overflow(model, sums):
            return held, f"{quote(name)} overflows"
        is_lost = any(measure(b[port.b or ""], held[port.b or ""]).unmatched for port in changed)
        return (held, "a tensor overflows") if is_lost else (None, "")

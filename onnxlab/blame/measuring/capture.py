"""Capture a model's inner tensors in the worker, and find the nodes at which it fails."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.analysis import traits
from onnxlab.graph.editing.tapping import shape_of, tap
from onnxlab.graph.ops import types
from onnxlab.runners import ModelRunner, Run, Timeout, retry_after_crash
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.sessions import TensorInfo
from onnxlab.runners.process.tensor_store import Held
from onnxlab.runners.process.worker import Worker

_MOST_FAILURES = 32  # Each one costs a binary search.

# Puts the values of these cut tensors in the tensor store, and says where they are.
Supplier = Callable[[list[str]], Mapping[str, Held]]


class Capture:
    """One model on one sample, cut at the tensors in `cuts`, which `supply` then gives their values."""

    def __init__(
        self,
        worker: Worker,
        run: Run,
        group: str,
        cuts: Mapping[str, TypeProto] | None = None,
        supply: Supplier = lambda _: {},
    ) -> None:
        self._worker, self._run, self._group = worker, run, group
        self._cuts, self._supply = cuts or {}, supply
        self.failed: dict[str, str] = {}  # the tensors whose own nodes fail, with the error
        self.lost: set[str] = set()  # those, and all that depend on them
        self.found: dict[str, TensorInfo] = {}  # what each tensor turned out to be

    def at(self, name: str) -> Held:
        return Held(self._group, name)

    def parts(self, names: Sequence[str], shapes_only: bool = False) -> Iterator[list[str]]:
        """Compute these tensors, which are in graph order. Each list that is yielded is then stored.

        That is one list, unless the model fails. A crash names no node, so the names are then halved until
        the first tensor that cannot be had stands alone.
        """
        pending = [list(dict.fromkeys(names))]
        while pending:
            if not (part := [name for name in pending.pop() if name not in self.lost]):
                continue
            if (error := self._attempt(part, shapes_only)) is None:
                yield part
            elif len(self.failed) >= _MOST_FAILURES:
                self.lost.update(part)
            elif len(part) > 1:
                pending += [part[len(part) // 2 :], part[: len(part) // 2]]
            else:
                self.failed[part[0]] = error
                self._lose(part[0])

    def together(self, names: Sequence[str]) -> list[str]:
        """Put as many of these tensors as can be computed in the tensor store at once, and say which."""
        parts = list(self.parts(names))
        computed = [name for part in parts for name in part]
        if (computed and len(computed) < len(set(names))) or len(parts) > 1:
            return next(self.parts(computed), [])
        return computed

    def values(self, names: Collection[str]) -> dict[str, Any]:
        """As many of these tensors as can be computed, brought over from the worker."""
        made = self.together(in_graph_order(self._run.model, names))
        return dict(zip(made, self._worker.call(tensor_store.fetch, list(map(self.at, made))), strict=True))

    def shapes(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """The shapes of these tensors, from a run that keeps none of them."""
        found: dict[str, tuple[int, ...]] = {}
        for part in self.parts([name for name in names if is_tensor(self._run.model, name)], True):
            shapes = self._worker.call(tensor_store.fetch, [self.at(name) for name in part])
            found |= {name: tuple(shape.tolist()) for name, shape in zip(part, shapes, strict=True)}
        return found

    def drop(self) -> None:
        self._worker.call(tensor_store.drop, self._group)

    def _attempt(self, names: list[str], shapes_only: bool) -> str | None:
        """Run once, and return the error if there is one."""
        run = partial(self._capture, names, shapes_only)
        try:
            # Several names get their second chance after a crash when they are halved.
            found = retry_after_crash(run) if len(names) == 1 else run()
        except Timeout:
            raise
        except RunError as error:
            return str(error).rstrip(".")
        if not shapes_only:
            self.found |= found
        return None

    def _capture(self, names: list[str], shapes_only: bool) -> dict[str, TensorInfo]:
        proto = tap(self._run.model, names, self._cuts, shape_of if shapes_only else None)
        overrides = self._supply([value.name for value in proto.graph.input if value.name in self._cuts])
        with ModelRunner(self._worker, proto, self._run.runtime, lean=True) as runner:
            return runner.capture(self._group, names, self._run.feed, overrides)

    def _lose(self, name: str) -> None:
        main = self._run.model.main
        pending = list(main.producers[name].outputs) if name in main.producers else [name]
        while pending:
            if (name := pending.pop()) and name not in self.lost:
                self.lost.add(name)
                if name not in self._cuts:
                    pending += [output for node in main.consumers.get(name, ()) for output in node.outputs]


def tensor_type(dtype: np.dtype) -> TypeProto:
    """The type of a cut: any shape, since the two models need not agree on that."""
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)


def inferred_dtype(model: Model, name: str) -> np.dtype | None:
    element_type = types.element_type(model.type_of(name))
    return helper.tensor_dtype_to_np_dtype(element_type) if element_type else None


def byte_size(model: Model, name: str, shape: tuple[int, ...]) -> int:
    """A bound on a tensor's bytes. It counts as float32 at least, since it may be converted to that."""
    dtype = inferred_dtype(model, name)
    return math.prod(shape) * max(4, 0 if dtype is None else dtype.itemsize)


def is_tensor(model: Model, name: str) -> bool:
    """False for a sequence, a map or an optional."""
    if (type_ := model.type_of(name)) is not None:
        return type_.HasField("tensor_type")
    return name not in model.main.producers or model.main.producers[name].op not in traits.CONTAINERS


def computed_from_inputs(model: Model) -> list[str]:
    """The inputs and the tensors that depend on them, in graph order."""
    found = dict.fromkeys(model.fed_inputs)
    for node in model.main.order:
        if any(name in found for name in node.reads):
            found.update(dict.fromkeys(filter(None, node.outputs)))
    return list(found)


def in_graph_order(model: Model, names: Collection[str]) -> list[str]:
    main = model.main
    return sorted(names, key=lambda name: main.producers[name].index if name in main.producers else -1)

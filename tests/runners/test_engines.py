import os
import signal

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import parse

from onnxlab import RunError, Runtime, compare
from onnxlab.graph import as_model
from onnxlab.runners import Crash, ModelRunner, OutOfMemory, engines, retry_after_crash
from onnxlab.runners.engines.engine import Description, Engine, Session
from onnxlab.runners.pool import borrow
from onnxlab.runners.process import tensor_store
from onnxlab.runners.process.tensor_store import Held


class Evaluated(Session):
    def __init__(self, proto):
        self.evaluator = ReferenceEvaluator(proto)

    def run(self, feed):
        return self.evaluator.run(None, feed)


class Evaluator(Engine):
    def describe(self):
        return Description("onnx's evaluator", "CPU")

    def load(self, model, lean):
        return Evaluated(onnx.load_from_string(model.model))


def test_an_engine_needs_only_load_and_run_for_a_verdict_and_blame(monkeypatch):
    monkeypatch.setattr(engines, "of", Evaluator)
    text = "g (float[4] x) => (float[4] y) {{ n = Neg(x) t = {}(n) y = Exp(t) }}"
    result = compare(parse(text.format("Tanh")), parse(text.format("Sin")))
    assert result.verdict == "mismatch" and list(result.culprits.name_a) == ["t"]


def test_a_model_can_be_fed_its_own_outputs_within_the_worker():
    model = as_model(parse("g (float[1] x) => (float[1] y) { y = Add(x, x) }"))
    with borrow(60) as worker:
        runner = ModelRunner(worker, model, Runtime())
        runner.capture("state", ["y"], {"x": np.ones(1, np.float32)}, {})
        for _ in range(3):
            runner.capture("state", ["y"], {}, {"x": Held("state", "y")})
        assert worker.call(tensor_store.fetch, [Held("state", "y")]) == [16]


@pytest.mark.parametrize("lean", [False, True])
def test_a_failed_allocation_is_out_of_memory(lean):
    model = as_model(parse("g (int64[2] s) => (float[N,M] y) { y = ConstantOfShape(s) }"))
    with borrow(60) as worker, pytest.raises(OutOfMemory):
        ModelRunner(worker, model, Runtime(), lean=lean).run({"s": np.array([1 << 25, 1 << 25])})


@pytest.mark.parametrize("name", ["/memory_attention/Add", "alloc", "a std::bad_alloc"])
def test_the_name_of_a_node_does_not_decide_the_type_of_an_error(name):
    proto = parse("g (float[N] x, float[M] z) => (float[N] y) { y = Add(x, z) }")
    proto.graph.node[0].name = name
    feed = {"x": np.ones(2, np.float32), "z": np.ones(3, np.float32)}
    with borrow(60) as worker, pytest.raises(RunError, match=name) as raised:
        ModelRunner(worker, proto, Runtime()).run(feed)
    assert raised.type is RunError


def test_errors_of_the_worker_keep_their_kind():
    with borrow(60) as worker:
        with pytest.raises(OutOfMemory):
            worker.call(bytearray, 1 << 60)
        with pytest.raises(Crash) as raised:
            worker.call(os.abort)
        assert raised.type is Crash
        if hasattr(signal, "SIGKILL"):  # That is how the system ends a process when memory runs out.
            with pytest.raises(OutOfMemory):
                worker.call(signal.raise_signal, signal.SIGKILL)


def test_a_crash_counts_only_when_it_happens_again():
    calls = iter([os.abort, os.getcwd, os.abort, os.abort])
    with borrow(60) as worker:
        assert retry_after_crash(lambda: worker.call(next(calls))) == os.getcwd()
        with pytest.raises(Crash):
            retry_after_crash(lambda: worker.call(next(calls)))

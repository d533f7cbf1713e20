import _thread
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import HEADER, parse

from onnxlab import compare, progress
from onnxlab.runners import Crash
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.worker import Worker

RELU_TEXT = "g (float[4] x) => (float[4] y) { y = Relu(x) }"
RELU = parse(RELU_TEXT)
ENDLESS_TEXT = """g (float[4] x) => (float[4] y) <int64 n = {9000000000000000000}, bool c = {1}>
    { y = Loop(n, c, x) <body = b (int64 i, bool d, float[4] v) => (bool e, float[4] w)
        { e = Identity(d) w = Neg(v) }> }"""
ENDLESS = parse(ENDLESS_TEXT)


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [
        child for child in children if child.status() != "zombie" and "serve()" in " ".join(child.cmdline())
    ]


def test_the_worker_stays_warm():
    compare(RELU, RELU)
    before = workers()
    compare(RELU, RELU)
    assert len(before) == 1 and workers() == before


def test_a_time_out_is_inconclusive_and_leaves_nothing_running():
    result = compare(RELU, ENDLESS, timeout=1)
    assert result.verdict == "inconclusive" and "B timed out" in result.reason and "timeout" in result.reason
    assert not workers() and compare(RELU, RELU)


def test_an_interrupt_stops_the_worker():
    compare(RELU, RELU)
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        compare(ENDLESS, ENDLESS)
    assert not workers() and compare(RELU, RELU)


def test_work_reports_progress_and_can_be_cancelled():
    steps, cancel = [], threading.Event()
    threading.Timer(0.5, cancel.set).start()
    with pytest.raises(progress.Cancelled), progress.watching(lambda *step: steps.append(step), cancel):
        compare(ENDLESS, ENDLESS)
    assert ("Running both models", 0, 3) in steps and compare(RELU, RELU)


def test_a_worker_that_was_killed_while_idle_is_replaced():
    compare(RELU, RELU)
    workers()[0].kill()
    assert compare(RELU, RELU)


def test_threads_do_not_disturb_each_other():
    neg = parse(RELU_TEXT.replace("Relu", "Neg"))
    with ThreadPoolExecutor(2) as pool:
        verdicts = list(pool.map(lambda b: compare(RELU, b).verdict, [RELU, neg] * 2))
    assert verdicts == ["match", "mismatch"] * 2 and len(workers()) == 1


def script(tmp_path, text, last_line):
    path = tmp_path / "script.py"
    path.write_text(f"import sys, onnx, onnxlab\nm = onnx.parser.parse_model({HEADER + text!r})\n{last_line}")
    return [sys.executable, path]


def test_a_script_needs_no_main_guard_and_never_imports_the_runtime(tmp_path):
    command = script(
        tmp_path, RELU_TEXT, "print(onnxlab.compare(m, m).verdict, 'onnxruntime' in sys.modules)"
    )
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("match False\n", "")


def test_the_worker_does_not_outlive_a_killed_caller(tmp_path):
    line = "onnxlab.compare(m, m, inputs=(print(flush=True) or {} for _ in range(2)), timeout=None)"
    line = f"r = onnx.parser.parse_model({HEADER + RELU_TEXT!r}); onnxlab.compare(r, r)\n{line}"
    with subprocess.Popen(script(tmp_path, ENDLESS_TEXT, line), stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        (worker,) = workers(caller.pid)
        caller.kill()
    _, alive = psutil.wait_procs([worker], timeout=10)
    assert not alive or worker.status() == "zombie"


def test_a_loan_that_outgrows_its_memory_is_stopped():
    with pytest.raises(Crash, match=r"more than 0\.1 GiB"), borrow(60, most_bytes=100 << 20) as worker:
        worker.call(exec, "import time; held = b'x' * (400 << 20); time.sleep(30)", {})
    assert compare(RELU, RELU)


@pytest.mark.parametrize(("users", "workers"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_says_otherwise(users, workers, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if users:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", users)
    worker = Worker()
    try:  # This call imports no runtime.
        assert worker.call(os.getenv, "ORT_DISABLE_TELEMETRY") == workers
    finally:
        worker.stop()
    assert os.getenv("ORT_DISABLE_TELEMETRY") == users

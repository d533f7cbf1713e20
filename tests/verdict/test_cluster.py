import os
import threading

import numpy as np
import onnx
import psutil
import pytest
from support import parse

from onnxlab import OptionError, RunError, compare, examples, repair

distributed = pytest.importorskip("distributed")

SAME = parse("g (float[N,3] x) => (float[N,3] y) { y = Identity(x) }")
BIASED = parse("g (float[N,3] x) => (float[N,3] y) <float[3] k = {0.5, 0, 0}> { y = Add(x, k) }")
ROWS = np.random.default_rng(0).standard_normal((300, 3), np.float32)


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def assert_equal_tables(remote, local):
    assert remote.reason == local.reason
    for table in ("outputs", "samples", "inputs", "scores", "flipped", "edges"):
        assert getattr(remote, table).equals(getattr(local, table)), table


def test_the_tables_equal_the_local_ones_and_nothing_stays_behind(client):
    options = {
        "inputs": ROWS,
        "batch_size": 2,
        "require": "top1 > 0.99",
        "metrics": {"top": lambda a, b: b.max()},
    }
    remote = compare(SAME, BIASED, client=client, **options)
    assert_equal_tables(remote, compare(SAME, BIASED, **options))
    assert remote.culprits.name_a.tolist() == ["y"]
    left = client.run(lambda dask_worker: [name for name in dask_worker.plugins if "onnxlab" in name])
    assert not any(left.values()) and not any(client.run(lambda: len(psutil.Process().children())).values())


def test_the_search_runs_there_too(client):
    a = parse("g (float[N,8] x) => (y) { y = ArgMax<axis = 1>(x) }")
    b = parse("g (float[N,8] x) => (y) { y = ArgMax<axis = 1, select_last_index = 1>(x) }")
    assert_equal_tables(compare(a, b, client=client), compare(a, b))


def test_the_workers_need_no_file_of_the_callers(client, tmp_path):
    onnx.save(examples.yolo(), path := tmp_path / "model.onnx", save_as_external_data=True)

    def samples():
        for file in tmp_path.iterdir():
            file.unlink()
        yield {"images": np.ones((1, 3, 64, 64), np.float32)}

    assert compare(path, path, inputs=samples(), client=client)


def test_few_samples_are_in_flight_and_a_killed_worker_costs_a_retry(client, tmp_path):
    log, ahead = tmp_path / "done", []
    log.touch()

    def logged(a, b):
        with open(log, "a") as file:
            file.write(".")
        return 0

    def samples():
        for number, row in enumerate(ROWS):
            ahead.append(number - log.stat().st_size)
            if number == 100:
                psutil.Process(next(iter(client.run(os.getpid).values()))).kill()
            yield {"x": row[None]}

    result = compare(SAME, BIASED, inputs=samples(), metrics={"logged": logged}, client=client)
    assert result.samples["sample"].tolist() == list(range(300)) and max(ahead) <= 50
    assert result.samples.max_abs.round(3).eq(0.5).all()
    client.wait_for_workers(2, timeout=60)


def test_errors_arrive_as_they_do_locally(client):
    with pytest.raises(RunError, match=r"cannot load B.*Frobnicate"):
        compare(SAME, parse("g (float[N,3] x) => (y) { y = Frobnicate(x) }"), client=client)
    with pytest.raises(OptionError, match="client is a str"):
        compare(SAME, SAME, client="my cluster")


def test_a_refilled_buffer_travels_as_it_was(client):
    a, b = (parse(f"g (float[N,3] x) => (y) {{ y = {op}(x) }}") for op in ("Relu", "Abs"))

    def refilled():
        buffer = np.empty((1, 3), np.float32)
        for value in (1, 2, -1, 3, 4):
            buffer[:] = value
            yield {"x": buffer}

    assert compare(a, b, inputs=refilled(), client=client).samples.max_abs.tolist() == [0, 0, 1, 0, 0]
    assert len(repair(a, b, inputs=refilled(), client=client).restored) == 1


def test_what_cannot_be_pickled_is_named(client):
    lock = threading.Lock()
    with pytest.raises(OptionError, match=r"metric 'locked' cannot be pickled.*lock"):
        compare(SAME, SAME, metrics={"locked": lambda a, b: lock.locked()}, client=client)
    with pytest.raises(OptionError, match="given as A cannot be pickled"):
        compare(lambda x: x + lock.locked(), SAME, client=client)

    class Stranger:
        def __call__(self, a, b):
            return 0

        def __reduce__(self):
            return open, ("a file that no worker has",)

    with pytest.raises(OptionError, match=r"worker cannot unpickle.*FileNotFoundError"):
        compare(SAME, SAME, metrics={"strange": Stranger()}, client=client)


def test_a_client_without_workers_or_a_closed_one_is_an_error():
    options = {"n_workers": 0, "processes": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster:
        with distributed.Client(cluster, set_as_default=False) as idle:
            with pytest.raises(RunError, match=r"no worker for 0\.5 s"):
                compare(SAME, SAME, client=idle, timeout=0.5)
            threading.Timer(0.5, idle.close).start()
            with pytest.raises(RunError, match="client was closed"):
                compare(SAME, SAME, client=idle, timeout=60)
        with pytest.raises(OptionError, match="client is clos"):
            compare(SAME, SAME, client=idle)

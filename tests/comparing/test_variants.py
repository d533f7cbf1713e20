import gc
import json
import re
import tracemalloc

import numpy as np
import onnx
import pytest
from support import parse, stateful

from onnxlab import ModelError, OptionError, Runtime, compare, compare_all
from onnxlab.cli import main
from onnxlab.comparing.variants.result import Variant
from onnxlab.views.variants_plot import frontier

LOGITS = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32)
OPTIONS = {"inputs": LOGITS, "batch_size": 2, "require": "top1 >= 0.9", "metrics": "kl"}


def biased(bias):
    return parse(f"g (float[N,3] x) => (float[N,3] y) <float[3] k = {{{bias}, 0, 0}}> {{ y = Add(x, k) }}")


A, NEAR, FAR = biased(0), biased(0.05), biased(2)
UNLOADABLE = parse("g (float[N,3] x) => (float[N,3] y) { y = NoSuchOperator(x) }")


@pytest.fixture
def paths(tmp_path):
    for name, model in {"a": A, "near": NEAR, "far": FAR}.items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    np.save(tmp_path / "x.npy", LOGITS)
    return [str(tmp_path / name) for name in ("a.onnx", "near.onnx", "far.onnx", "x.npy")]


def test_each_row_is_what_compare_gives():
    found = compare_all(A, {"near": NEAR, "far": FAR, "plain": Runtime()}, **OPTIONS)
    table = found.table
    assert list(table) == ["variant", "verdict", "kl", "top1", "file_bytes", "median_ms", "reason"]
    assert table.verdict.tolist() == ["match", "mismatch", "match"] and not found
    assert (table.median_ms > 0).all() and table.file_bytes[0] == NEAR.ByteSize() and table.kl[2] == 0
    alone = compare(A, FAR, **OPTIONS)
    assert found["far"].samples.equals(alone.samples) and table.reason[1] == alone.reason
    assert found["far"].culprits.name_a.tolist() == ["y"]
    assert repr(found).startswith("2 of 3 variants match") and "compare_all(" in found.to_html()
    assert {text.get_text() for text in found.plot("kl").axes[0].texts} == {"A", *found}


def test_a_runs_once_and_the_data_is_read_once():
    calls, buffer = [], np.zeros((1, 3), np.float32)

    def reference(x):
        calls.append(x)
        return x

    def rows():
        for row in (*LOGITS, *LOGITS[:5], LOGITS[4]):
            buffer[:] = row
            yield {"x": buffer}

    found = compare_all(reference, [NEAR, UNLOADABLE, FAR, A], inputs=rows(), require="top1 >= 0.9")
    assert len(calls) == 96 and found.table.verdict.tolist() == ["match", "error", "mismatch", "match"]


def test_a_variant_that_will_not_load_is_a_row(paths):
    found = compare_all(paths[0], ["missing.onnx", UNLOADABLE, paths[1]], **OPTIONS)
    assert found.table.verdict.tolist() == ["error", "error", "match"] and found["near.onnx"]
    assert "NoSuchOperator" in found.table.reason[1] and found.to_html()
    with pytest.raises(ModelError):
        found["missing.onnx"]
    with pytest.raises(KeyError, match="no variant"):
        found["other"]


def test_data_that_breaks_off_is_no_match_for_anyone():
    def fragile(number):
        return LOGITS[[number, 1 // (number - 70)]]

    with pytest.raises(OptionError, match="item 70"):
        compare_all(A, [A, NEAR], inputs=range(80), preprocess=fragile)
    for variants, options in (([], {}), ("b.onnx", {}), ([A], {"requires": ""})):
        with pytest.raises(OptionError):
            compare_all(A, variants, **options)


def test_without_data_each_variant_is_searched():
    late = parse("g (float[N,3] x) => (y) <float k = {500}> { y = Min(x, k) }")
    table = compare_all(A, {"same": A, "late": late}).table
    assert table.verdict.tolist() == ["match", "mismatch"] and table.rel_l2[0] == 0 < table.median_ms[0]


def test_an_input_that_only_one_variant_takes_reaches_it():
    extra = parse("g (float[N,3] x, float[N,3] z) => (y) { y = Add(x, z) }")
    assert compare_all(A, [A, extra], inputs={"x": LOGITS, "z": 0 * LOGITS}, batch_size=30)


def test_memory_does_not_grow_with_the_data():
    models = [parse(f"g (float[N,C] x) => (y) {{ y = {op}(x) }}") for op in ("Identity", "Relu", "Abs")]

    def peak(samples):
        gc.collect()
        tracemalloc.start()
        data = ({"x": np.full((1, 50_000), n, np.float32)} for n in range(samples))
        compare_all(models[0], [models[1], UNLOADABLE, models[2]], inputs=data)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 1.15 * peak(50)


def test_it_works_on_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    log = tmp_path / "calls"

    def reference(x):
        with log.open("a") as file:
            file.write("x")
        return x

    settings = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with distributed.Client(**settings) as client:
        table = compare_all(reference, [NEAR, UNLOADABLE, FAR], client=client, **OPTIONS).table
    assert table.verdict.tolist() == ["match", "error", "mismatch"] and table.median_ms[0] > 0
    assert table.top1[2] == compare(A, FAR, **OPTIONS).scores["mean"][1] and len(log.read_text()) == 45


def test_the_frontier_holds_what_nothing_beats():
    costs, quality = np.array([1, 2, 2, 3, np.nan]), np.array([0.5, 0.9, 0.8, 0.9, 1])
    assert frontier(costs, quality).tolist() == [True, True, False, False, False]


def test_the_command_prints_the_table(paths, capsys, tmp_path):
    a, near, far, data = paths
    flags = ["--inputs", data, "--require", "y: top1 >= 0.9"]
    assert (
        main([a, near, a, *flags, "--markdown"]) == 0 and "| variant | verdict |" in capsys.readouterr().out
    )
    assert main([a, near, far, *flags, "--json", "--html", str(tmp_path / "all.html")]) == 1
    rows = json.loads(capsys.readouterr().out)["variants"]
    assert [row["verdict"] for row in rows] == ["match", "mismatch"] and (tmp_path / "all.html").exists()
    assert main([a, near, "missing.onnx", *flags]) == 2 and "near.onnx" in capsys.readouterr().out
    assert main([a, near, far, "--layers"]) == 2


def test_the_command_takes_functions_from_a_file(paths, capsys, tmp_path):
    (script := tmp_path / "task.py").write_text(
        "import numpy\npreprocess = numpy.load\ndef rest(outputs): return {'rest': outputs['y'][:, 1:]}"
    )
    a, _, far, data = paths
    assert (
        main([a, far, "--inputs", data, "--preprocess", str(script), "--postprocess", f"{script}:rest"]) == 0
    )
    assert main([a, far, "--postprocess", str(script)]) == 2 and "no function" in capsys.readouterr().err


def test_steps_share_a_even_after_the_leading_variant_fails():
    models = {"same": stateful.decoder(), "noisy": stateful.decoder(noise=0.2)}
    options = {
        "inputs": [{"input_ids": [[3, 4, 5]]}, {"input_ids": [[7, 1]]}],
        "steps": 6,
        "require": "kl < 1e-6",
    }
    found = compare_all(models["same"], models, **options)
    assert found.table.verdict.tolist() == ["match", "mismatch"] and (found.table.median_ms > 0).all()
    assert found["noisy"].steps.equals(compare(*models.values(), **options).steps)

    a, leaky = stateful.detector(), stateful.detector(leak=0.3)
    stream = {"inputs": [{"chunk": np.full((1, 4), n, np.float32)} for n in range(8)], "steps": True}
    breaking = parse("""g (float[batch,4] chunk, float[batch,8] state)
        => (float[batch,1] y, float[batch,8] stateN)
        <float[3,1] t = {0, 0, 0}, int64 zero = {0}> { first = Gather<axis = 1>(chunk, zero)
        i = Cast<to = 7>(first) y = Gather(t, i) stateN = Identity(state) }""")
    found = compare_all(a, [breaking, leaky], **stream)
    first, second = (found[name].steps for name in found)
    assert len(first) == 4 and second.equals(compare(a, leaky, **stream).steps)


def test_a_stream_is_judged_after_postprocess_and_against_a_constant():
    a, leaky = stateful.detector(), stateful.detector(leak=0.01)
    stream = [{"chunk": chunk} for chunk in np.random.default_rng(0).normal(size=(30, 1, 4))]
    options = {"inputs": stream, "steps": True, "require": "decisions >= 0.9"}
    assert compare(a, leaky, **options, threshold=2).verdict == "inconclusive"
    options["require"] = "psnr >= 20"
    result = compare(a, leaky, **options, postprocess=lambda outputs: {"p": next(iter(outputs.values()))})
    assert result and set(result.steps.output) == {"p"}


def test_only_a_clear_lead_makes_a_variant_the_fastest():
    def timed(*seconds):
        return Variant(None, None, None, seconds)

    assert timed(*[1] * 6).outruns(timed(*[2] * 6))
    assert not timed(1, 3, 1, 3, 1, 1).outruns(timed(*[2] * 6))


def test_a_match_with_a_warning_is_marked_for_readers():
    fixed = parse("g (float[2,3] x) => (float[2,3] y) { y = Identity(x) }")
    variants = compare_all(A, {"fixed": fixed})
    assert variants["fixed"].reservations and variants.table.verdict.tolist() == ["match"]
    assert "match with a warning" in repr(variants)


def test_each_variant_in_memory_has_a_placeholder_of_its_own():
    call = compare_all(A, {"near": NEAR, "far": FAR}, **OPTIONS).to_html()
    assert len(set(re.findall(r"YOUR_\w*VARIANT\w*", call))) == 2

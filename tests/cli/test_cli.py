import hashlib
import html
import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt
from support import parse

from onnxlab import examples
from onnxlab.cli.command import main
from onnxlab.runners.process.worker import Worker

BODIES = {
    "a": "y = Relu(x)",
    "same": "t = Relu(x) y = Identity(t)",
    "near": "t = Relu(x) y = Mul(t, k)",
    "abs": "y = Abs(x)",
    "nan": "e = Exp(x) n = Neg(e) y = Log(n)",
    "custom": "y = Frobnicate(x)",
}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, body in BODIES.items():
        onnx.save(parse(f"g (float[N,8] x) => (float[N,8] y) <float k = {{1.01}}> {{ {body} }}"), name)
    np.savez("positive.npz", x=np.ones((1, 8)))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("a same", 0),
        ("a near", 1),
        ("nan nan", 2),
        ("a a --no-run", 0),
        ("a same --no-run", 1),
        ("a --rtol 0.1 near", 0),
        ("a near --atol 1", 0),
        ("a near --max-rel-l2 0.1", 0),
        ("a abs --max-rel-l2 9 --min-cosine 0.99", 1),
        ("a abs --inputs positive.npz", 0),
        ("a same --optimization all --seed 3", 0),
        ("--help", 0),
        ("--onnx_a=a --onnx_b same --struct 0 --ort=1 --detial 1 --random_seed=3", 0),
        ("--onnx_a a --onnx_b=same --ort 0 --detail=1", 1),
        ("a abs --input_mode ones", 0),
        ("a near --max_diff=1e-6", 0),
        ("a abs --max_diff 1e-6", 1),
    ],
)
def test_exit_status(arguments, status):
    assert main(arguments.split()) == status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "two models"),
        ("a --layers", "two models"),
        ("a --class-axis 1", "two models"),
        ("a a a --layers", "two models"),
        ("a nowhere", "no such file"),
        ("a a --dim N", "NAME=N"),
        ("a a --dim M=2", "'M'"),
        ("a a --bogus", "--bogus"),
        ("a a --layers --no-run", "--layers runs"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, capsys):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_tables_and_report(capsys, tmp_path):
    assert main(["a", "abs", "--layers", "--html", "report.html"]) == 1
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")
    assert printed.startswith("Difference detected")
    for part in ("Relu → Abs", "Mismatch", "Culprits"):
        assert part in printed and part in page
    assert 'src="http' not in page


def test_json_is_strict(capsys):
    assert main(["a", "nan", "--json", "--layers", "--dim", "N=5"]) == 1
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (result["verdict"], result["same_graph"], result["error"]) == ("mismatch", False, None)
    assert result["outputs"][0]["shape_a"] == [5, 8] and result["outputs"][0]["max_abs"] == "inf"
    assert result["summary"]["inputs"]["matched"] == 1 and result["culprits"][0]["name_a"] == "y"


def test_json_names_a_file_that_does_not_load(capsys):
    assert main(["a", "nowhere", "--json"]) == 2
    assert "no such file" in json.loads(capsys.readouterr().out)["error"]


def test_the_diff_stands_when_a_model_cannot_run(capsys):
    assert main(["a", "custom"]) == 2
    printed = capsys.readouterr()
    assert (
        "Relu → Frobnicate" in printed.out and "Frobnicate" in printed.err and "ONNX Runtime" in printed.err
    )


def modules_after(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_a_structural_diff_imports_nothing_heavy():
    modules = modules_after("from onnxlab.cli import main; main(['a', 'abs', '--no-run'])")
    assert "pandas" in modules and not modules & {"matplotlib", "ipywidgets", "onnxruntime"}


def test_importing_the_package_imports_no_dependency():
    assert not modules_after("import onnxlab") & {"onnx", "numpy", "pandas"}


def test_a_report_says_what_it_is_about(tmp_path):
    main(["a", "near", "--max-rel-l2", "0.3", "--seed", "7", "--optimization", "all", "--html", "r.html"])
    page = html.unescape((tmp_path / "r.html").read_text("utf-8"))
    hashes = [hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in ("a", "near")]
    for part in ("max_rel_l2=0.3", "seed=7", "optimization='all'", "onnxruntime 1.", "processor", *hashes):
        assert part in page


@pytest.mark.parametrize("target", ["near", "link.html"])
def test_a_report_replaces_no_model(target, tmp_path, capsys):
    (tmp_path / "link.html").symlink_to("near")
    before = (tmp_path / "near").read_bytes()
    assert main(["a", "near", "--html", target]) == 2
    assert (tmp_path / "near").read_bytes() == before and "is no report" in capsys.readouterr().err


def test_the_search_is_a_flag(tmp_path):
    body = "g (float[N] x) => (float[N] y) <float z = {{0}}> {{ c = {}(x, z) y = Cast<to=1>(c) }}"
    for op in ("Greater", "GreaterOrEqual"):
        onnx.save(parse(body.format(op)), op)
    flags = ([], ["--search", "0"], ["--search", "50"])
    assert [main(["Greater", "GreaterOrEqual", *each]) for each in flags] == [1, 0, 1]


def test_a_data_set_is_judged_by_a_requirement(capsys):
    rows = np.eye(8, dtype=np.float32)
    rows[7, 0] = -2  # Abs picks another class here
    np.savez("rows.npz", x=rows, right=np.arange(8))
    flags = ["a", "abs", "--inputs", "rows.npz", "--batch-size", "3", "--labels", "right", "--require"]
    assert [main([*flags, f"top1 >= {share}"]) for share in (0.8, 0.9)] == [0, 1]
    printed = capsys.readouterr().out
    assert "7 of 8" in printed and "Scores" in printed


def test_markdown_folds_its_tables(capsys):
    assert main(["a", "abs", "--markdown", "--layers"]) == 1
    page = MarkdownIt("commonmark").enable("table").render(capsys.readouterr().out)
    tags = {"p", "strong", "code", "pre", "details", "summary", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) == tags and "<strong>Mismatch</strong>" in page
    assert "<summary>Culprits (1)</summary>" in page and "<summary>Rules</summary>" in page
    assert page.count("<table>") + page.count("<pre>") == page.count("<details>")


def test_no_run_starts_no_engine_for_any_report(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Worker, "call", lambda *_: pytest.fail("something ran"))
    assert main(["a", "abs", "--no-run", "--markdown", "--detail", "1", "--html", "page.html"]) == 1
    assert "Rules" not in capsys.readouterr().out + (tmp_path / "page.html").read_text()


def test_detail_prints_the_full_report(capsys):
    for flags, expected in (([], False), (["--detail", "1"], True)):
        main(["a", "near", *flags])
        printed = capsys.readouterr().out
        assert ("\nInputs\n" in printed, "Tolerances" in printed) == (expected, expected)


def test_repair_saves_a_model_that_passes_and_replaces_no_input(tmp_path, capsys):
    assert main(["a", "near", "--repair", "out.onnx", "--html", "r.html"]) == 0
    assert "Saved as out.onnx" in capsys.readouterr().out and "Repaired" in (tmp_path / "r.html").read_text(
        "utf-8"
    )
    assert main(["a", "out.onnx"]) == 0
    (tmp_path / "link").symlink_to("a")
    before = [(tmp_path / name).read_bytes() for name in ("a", "near")]
    assert [main(["a", "near", "--repair", name]) for name in ("near", "link", "none/x.onnx")] == [2, 2, 2]
    assert before == [(tmp_path / name).read_bytes() for name in ("a", "near")]


def test_repair_takes_its_own_options(capsys):
    model = examples.transformer()
    onnx.save(model, "float.onnx")
    onnx.save(examples.quantized(model), "int8.onnx")
    flags = ["float.onnx", "int8.onnx", "--repair", "out.onnx", "--max-rel-l2", "0.005", "--json"]
    assert main([*flags, "--search", "0", "--restore-only"]) == 0
    assert {row["how"] for row in json.loads(capsys.readouterr().out)["repair"]["restored"]} == {"restored"}
    assert main(["a", "near", "--repair", "out.onnx", "--holdout", "2"]) == 2
    assert "holdout is 2.0" in capsys.readouterr().err


def test_profile_is_printed_and_in_the_json(capsys):
    main(["a", "near", "--profile"])
    assert "Largest changes in time" in capsys.readouterr().out
    main(["a", "near", "--profile", "--json"])
    assert [row["model"] for row in json.loads(capsys.readouterr().out)["profile"]["summary"]] == [
        "a",
        "near",
    ]

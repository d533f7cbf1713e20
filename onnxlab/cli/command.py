"""The `onnxdiff` command."""

import argparse
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from onnxlab.cli import git
from onnxlab.cli.flags import Parser, check_options, compare_options, refuse_for_variants
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.files import report_path, spare, typed_path
from onnxlab.wording import plain, quote

if TYPE_CHECKING:
    from onnxlab.graph import Model
    from onnxlab.views.report import Part

MATCH, MISMATCH, TROUBLE = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command on `arguments`, or on those of the process. Returns its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks → or × must not end the run
            stream.reconfigure(errors="replace")
    own, change = git.split(sys.argv[1:] if arguments is None else arguments)
    try:
        status = _status(own, change)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as a pager, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on exit.
        return TROUBLE if change is None else MATCH
    return status


def _status(arguments: Sequence[str], change: git.Change | None) -> int:
    parser, flags = _parser(), argparse.Namespace(json=False)
    try:
        flags = parser.parse_intermixed_args(arguments)
        if flags.help:
            parser.print_help()
            return MATCH
        if change is not None:
            return _run_for_git(change, flags)
        a, *others = _models(parser, flags)
        if not others:
            return _run_check(a, flags)
        return _run(a, others[0], flags) if len(others) == 1 else _run_variants(a, others, flags)
    except OnnxLabError as error:
        if flags.json:
            print(json.dumps({"error": str(error)}))
        _complain(error)
    except KeyboardInterrupt:
        _complain("interrupted")
    except BrokenPipeError:
        raise
    except Exception:  # Python would exit with 1, which means a mismatch
        traceback.print_exc()
    return TROUBLE


def _parser() -> Parser:
    parser = Parser(
        "onnxdiff",
        "Show what changed between two ONNX models, and whether they still compute the same. "
        "One model is checked against itself.",
        "Exit status: 0 on a match, 1 on a mismatch, 2 for trouble or an inconclusive run. "
        "With --no-run, 0 means the same graph. With several variants, 0 means that all match. "
        "With one model, 0 means that no property fails.",
    )
    parser.usage = "onnxdiff A [B ...] [options]"
    parser.add_argument("models", nargs="*", metavar="A B", help="the reference model, then any others")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON instead of tables")
    form("--markdown", action="store_true", help="print Markdown, for a pull request's comment")
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained report")
    parser.add_argument("--repair", metavar="FILE", help="mend B until it meets the tolerances, and save it")
    parser.add_argument("--holdout", type=float, metavar="SHARE", help="of the rows, to confirm a repair on")
    parser.add_argument("--restore-only", action="store_true", help="let a repair quantize no layer anew")
    parser.add_argument("--profile", action="store_true", help="also time both models")
    parser.add_argument("--minimize", metavar="FOLDER", help="on a mismatch, write a minimal bug report")
    parser.add_argument("--keep-weights", action="store_true", help="let it hold your weights and data")
    add = parser.add_argument_group("onnxdiffer's flags").add_argument
    switch: dict[str, Any] = {"type": int, "choices": (0, 1)}
    add("--onnx_a", metavar="A", help="the reference model")
    add("--onnx_b", metavar="B", help="the other model")
    add("--struct", **switch, default=1, help="0 leaves out the structural diff")
    add("--ort", **switch, default=1, help="0 is --no-run")
    add("--detail", "--detial", **switch, default=0, help="1 lists the nodes that differ, and the inputs")
    add("--input_mode", choices=("random", "zeros", "ones"), help="what generated inputs hold")
    add("--random_seed", dest="seed", type=int, metavar="N", help="is --seed")
    add("--max_diff", type=float, metavar="X", help="judge by cosine alone, which must be at least 1 - X")
    return parser


def _models(parser: Parser, flags: argparse.Namespace) -> list[str]:
    models = iter(flags.models)
    a, b = flags.onnx_a or next(models, None), flags.onnx_b or next(models, None)
    if a is None or (b is None and flags.onnx_a):
        parser.error("give one model to check, or two models or more to compare")
    return [a] if b is None else [a, b, *models]


def _run_check(model: str, flags: argparse.Namespace) -> int:
    from onnxlab.cli import checking

    passes = checking.run(model, check_options(flags, _options(flags)), flags, _printer(flags))
    return MATCH if passes else MISMATCH


def _run_variants(a: str, others: Sequence[str], flags: argparse.Namespace) -> int:
    from onnxlab.cli import variants

    refuse_for_variants(flags)
    verdicts = variants.run(a, others, _options(flags), flags, _printer(flags))
    return MATCH if verdicts == {"match"} else MISMATCH if verdicts <= {"match", "mismatch"} else TROUBLE


def _run_for_git(change: git.Change, flags: argparse.Namespace) -> int:
    """Any status but 0 would make git stop, and leave the other files unshown."""
    from onnxlab.graph import Graph
    from onnxlab.views.report import Sentence

    show = _printer(flags)
    title = change.path if change.path == change.new_path else f"{change.path} → {change.new_path}"
    try:
        with TemporaryDirectory() as folder:
            old = change.old and git.content(change.old, change.path, Path(folder, "old"))
            new = change.new and git.content(change.new, change.new_path, Path(folder, "new"))
            if old and new:
                show([Sentence("onnxdiff", title)])
                a, b = git.comparable(old, new)
                _run(a, b, flags)
            elif only := old or new:
                show([Sentence("Deleted" if old else "Added", f"{title}, {Graph(only)!r}")])
            else:
                show([Sentence("Unmerged", title, "warn")])
    except OnnxLabError as error:
        show([Sentence("Not compared", f"{title}: {error}", "bad")])
    return MATCH


def _printer(flags: argparse.Namespace) -> Callable[[Iterable["Part"]], None]:
    from onnxlab.views.report import as_markdown
    from onnxlab.views.report.to_terminal import Terminal

    if flags.markdown:
        return lambda parts: print(as_markdown(parts, flags.detail), end="")
    return partial(Terminal().show, full=flags.detail)


def _run(a: "str | Model", b: "str | Model", flags: argparse.Namespace) -> int:
    from onnxlab.cli.findings import Findings
    from onnxlab.graph import as_model

    run = flags.ort and not flags.no_run
    for flag in ("layers", "repair", "profile", "minimize"):
        if getattr(flags, flag) and not run:
            raise OptionError(f"--{flag} runs the models. Leave out --no-run.")
    models = as_model(a), as_model(b)
    # A path that will be refused is refused before the work.
    target = None if flags.repair is None else _repair_path(flags, models)
    if flags.html and report_path(flags.html) == target:
        raise OptionError("--html and --repair name the same file. Give each its own.")
    found, show = (
        Findings(*models, _options(flags) if run else None, flags.layers or bool(flags.minimize)),
        _printer(flags),
    )
    if not flags.json:
        if flags.struct or not run:
            show(found.structure(flags.detail, with_rules=flags.markdown))
        show(found.verdict(flags.detail))
    if flags.profile and found.comparison is not None and not found.error:
        found.time()
    if flags.minimize and found.comparison is not None and not found.error:
        found.minimize(flags.minimize, flags.keep_weights)
    if target and found.comparison is not None and not found.error:
        found.mend(target, not flags.restore_only, flags.holdout)
    if not flags.json:
        show(found.speed_and_repair(flags.detail))
    if flags.html:
        found.write_html(flags.html)
    if flags.json:  # last, so that an error on the way cannot add a second object
        print(found.as_json())
    if found.error:
        _complain(found.error)
        return TROUBLE
    if found.repair is not None:
        return MATCH if found.repair else MISMATCH
    if found.comparison is None:
        return MATCH if found.diff.same_graph else MISMATCH
    return {"match": MATCH, "mismatch": MISMATCH}.get(found.comparison.verdict, TROUBLE)


def _repair_path(flags: argparse.Namespace, models: Sequence["Model"]) -> Path:
    from onnxlab.comparing.subject import files_read

    target = typed_path(flags.repair)
    spare(files_read(*models, flags.inputs), target)
    if not target.parent.is_dir():
        raise OptionError(f"--repair cannot write {quote(flags.repair)}: there is no such folder.")
    return target


def _options(flags: argparse.Namespace) -> dict[str, Any]:
    options = compare_options(flags)
    if flags.input_mode:
        options["fill"] = flags.input_mode
    if flags.max_diff is not None:
        if not 0 <= flags.max_diff <= 2:
            raise OptionError(f"--max_diff is {flags.max_diff}. Give a number from 0 to 2.")
        if not options.keys() & {"atol", "rtol", "max_rel_l2"}:
            options["max_rel_l2"] = math.inf
        options.setdefault("min_cosine", 1 - flags.max_diff)
    return options


def _complain(error: object) -> None:
    print(f"onnxdiff: {plain(str(error))}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())

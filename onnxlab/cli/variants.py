"""The command with several variants."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onnxlab.cli.findings import jsonable
from onnxlab.comparing import compare_all
from onnxlab.files import report_path
from onnxlab.views.report import Part, describe


def run(
    a: str,
    others: Sequence[str],
    options: dict[str, Any],
    flags: argparse.Namespace,
    show: Callable[[Iterable[Part]], None],
) -> set[str]:
    """Compare and print. Returns the verdicts that were given."""
    if flags.html:
        report_path(flags.html)  # A path that will be refused is refused before the work.
    variants = compare_all(a, others, **options)
    table = variants.table
    if not flags.json:
        show(describe(variants, flags.detail))
    if flags.html:
        variants.to_html(flags.html)
    if flags.json:
        print(json.dumps(jsonable({"a": a, "all_match": bool(variants), "variants": table}), indent=2))
    return set(table.verdict)

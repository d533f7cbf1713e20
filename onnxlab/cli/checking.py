"""The command with one model."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any

from onnxlab.checking import check
from onnxlab.cli.findings import jsonable
from onnxlab.files import report_path
from onnxlab.views.report import Part, describe


def run(
    model: str, options: dict[str, Any], flags: argparse.Namespace, show: Callable[[Iterable[Part]], None]
) -> bool:
    """Check and print. Returns whether no property fails."""
    if flags.html:
        report_path(flags.html)  # A path that will be refused is refused before the work.
    result = check(model, **options)
    if not flags.json:
        show(describe(result, flags.detail))
    if flags.html:
        result.to_html(flags.html)
    if flags.json:
        fields = {"model": model, "passes": bool(result), "findings": result.findings}
        print(json.dumps(jsonable(fields | {"keep_float32": result.keep_float32}), indent=2))
    return bool(result)

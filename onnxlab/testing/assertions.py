"""Assertions whose message is enough to fix the bug."""

from typing import Any

from onnxlab.comparing import Comparison, compare
from onnxlab.comparing.report import brief_layers
from onnxlab.diffing import diff, headline, report
from onnxlab.errors import RunError
from onnxlab.graph import ModelLike
from onnxlab.views import text

__tracebackhide__ = True  # pytest shows the user's line, not ours


def assert_same_graph(a: ModelLike, b: ModelLike) -> None:
    """Fail unless the models are the same graph, whatever their inner names and order.

    Args:
        a: The expected model.
        b: The model under test.

    Raises:
        AssertionError: They differ. The message lists the changes.

    Example:
        >>> assert_same_graph(expected, my_pass(model))
    """
    result = diff(a, b)
    if not result.same_graph:
        tables = [("Changes", result.changes[["count", "kind"]]), *report.differences(result, full=True)]
        parts = [f"{title}:\n{text.table(table, 10)}" for title, table in tables if len(table)]
        raise AssertionError("\n\n".join([text.plain(": ".join(headline(result))), *parts]))


def assert_outputs_close(a: ModelLike, b: ModelLike, **options: Any) -> Comparison:
    """Fail unless `compare(a, b, **options)` is a match, and name the culprits.

    Args:
        a: The reference.
        b: The model under test.
        **options: Those of `compare`.

    Raises:
        AssertionError: The verdict is a mismatch, or inconclusive.

    Example:
        >>> assert_outputs_close(model, my_pass(model), rtol=1e-3)
    """
    result = compare(a, b, **options)
    if not result:
        parts = [
            repr(result),
            _culprits(result),
            *map(text.plain, result.notes),
            f"seed={options.get('seed', 0)}",
        ]
        raise AssertionError("\n\n".join(filter(None, parts)))
    return result


def _culprits(result: Comparison) -> str:
    try:
        culprits = result.culprits if result.verdict == "mismatch" else None
    except RunError as error:
        return f"No culprits could be found: {error}"
    return "" if culprits is None or culprits.empty else f"Culprits:\n{text.table(brief_layers(culprits), 5)}"

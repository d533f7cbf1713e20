"""Assertions whose message is enough to fix the bug."""

from typing import Any

from onnxlab.checking import Check, check
from onnxlab.comparing import Comparison, compare
from onnxlab.diffing import diff
from onnxlab.errors import RunError
from onnxlab.graph import ModelLike
from onnxlab.views.report import (
    Remark,
    Sentence,
    as_text,
    describe,
)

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
        raise AssertionError(as_text(describe(result, full=True), unfold=True))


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
        trouble = []
        try:
            if result.verdict == "mismatch":
                result.culprits  # noqa: B018  # The report names them once they are computed.
        except RunError as error:
            trouble.append(Sentence("No culprits could be found", str(error)))
        seed = Remark(f"seed={options.get('seed', 0)}")
        raise AssertionError(as_text([*describe(result), *trouble, seed]))
    return result


def assert_consistent(model: ModelLike, **options: Any) -> Check:
    """Fail if a property of `check(model, **options)` fails, and name its node. A risk is no failure.

    Args:
        model: The model under test.
        **options: Those of `check`.

    Raises:
        AssertionError: A property fails. The message has all findings.

    Example:
        >>> assert_consistent(export(module), properties=["sizes", "batch"])
    """
    result = check(model, **options)
    if not result:
        raise AssertionError(as_text([*describe(result), Remark(f"seed={options.get('seed', 0)}")]))
    return result

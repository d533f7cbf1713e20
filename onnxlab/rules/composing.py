"""Exporters vary the parts of an operation independently, so a rule's text is put together from parts."""

from collections.abc import Iterable
from textwrap import dedent

# ONNX Runtime runs most fused operators in float64 with the constants of float32, or not at all.
NOT_DOUBLE = "where not known_double(x)"


def lines(*parts: str) -> str:
    """The parts one below the other, without their indentation."""
    return "\n".join(dedent(part).strip() for part in parts if part)


def joined(heading: str, rules: Iterable[str]) -> str:
    """Several rules as one text, under a comment."""
    comment = "".join(f"# {line}\n" for line in lines(heading).splitlines())
    return comment + "\n---\n".join(map(lines, rules)) + "\n"

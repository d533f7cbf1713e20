"""Whether one model agrees with itself, however it is fed and run."""

from onnxlab.checking.checklist import check
from onnxlab.checking.result import Check

__all__ = ["Check", "check"]

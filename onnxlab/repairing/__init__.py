"""`repair`: put as few pieces of A into B as it takes for the two to agree."""

from onnxlab.repairing.repair import repair
from onnxlab.repairing.result import Repair

__all__ = ["Repair", "repair"]

"""`repair`: change B as little as it takes for it to agree with A."""

from onnxlab.repairing.repair import repair
from onnxlab.repairing.result import Repair

__all__ = ["Repair", "repair"]

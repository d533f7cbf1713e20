"""Whether two models compute the same, and if not, which node is at fault."""

from onnxlab.comparing.comparison import Comparison, compare
from onnxlab.comparing.optimizers import bisect_optimizers

__all__ = ["Comparison", "bisect_optimizers", "compare"]

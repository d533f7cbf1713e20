"""Whether two models compute the same, and if not, which node is at fault."""

from onnxlab.numerics.comparison import Comparison, compare
from onnxlab.numerics.optimizers import bisect_optimizers

__all__ = ["Comparison", "bisect_optimizers", "compare"]

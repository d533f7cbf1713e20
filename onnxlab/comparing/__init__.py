"""Whether two models compute the same, and if not, which node is at fault."""

from onnxlab.comparing.comparison import compare, prepare
from onnxlab.comparing.optimizers import bisect_optimizers
from onnxlab.comparing.result import Comparison
from onnxlab.comparing.variants.result import Variants
from onnxlab.comparing.variants.running import compare_all
from onnxlab.verdict.pair import is_reference

__all__ = ["Comparison", "Variants", "bisect_optimizers", "compare", "compare_all", "is_reference", "prepare"]

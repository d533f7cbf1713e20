"""How far apart two values are. Nothing here knows of ONNX."""

from onnxlab.metrics.distance import CHUNK, Distance, count_failing, typical
from onnxlab.metrics.gap import Gap, measure, measure_output

__all__ = ["CHUNK", "Distance", "Gap", "count_failing", "measure", "measure_output", "typical"]

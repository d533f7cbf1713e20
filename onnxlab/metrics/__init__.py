"""How far apart two values are. Nothing here knows of ONNX."""

from onnxlab.metrics.distance import CHUNK, Distance, failing, typical
from onnxlab.metrics.gap import Gap, measure, measure_output

__all__ = ["CHUNK", "Distance", "Gap", "failing", "measure", "measure_output", "typical"]

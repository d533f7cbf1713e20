"""How far apart two values are. Nothing here knows of ONNX."""

from onnxlab.metrics.distance import CHUNK, Distance, count_failing, typical

__all__ = ["CHUNK", "Distance", "count_failing", "typical"]

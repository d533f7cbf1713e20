"""Small, seeded models to try onnxlab on without a download, and variants of them worth diffing."""

from onnxlab.examples.models import transformer, yolo
from onnxlab.examples.scrambling import scrambled
from onnxlab.examples.variants import faulty, float16, quantized

__all__ = ["faulty", "float16", "quantized", "scrambled", "transformer", "yolo"]

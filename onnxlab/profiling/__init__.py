"""`profile`: whether B is faster than A, and where it is not."""

from onnxlab.profiling.result import Profile, profile

__all__ = ["Profile", "profile"]

"""Look for an input that tells two models apart, after the ordinary samples have agreed.

An edge is a kind of unusual input. `usual` lists those that any data may have, and `aims` those that the
graphs point to, which `tracing` follows back to the inputs. `space` turns an edge into feeds. Where the
models differ on one, `triage` decides whether that is a fault, and `shrinking` makes the input small.
"""

from onnxlab.verdict.search.search import Search

__all__ = ["Search"]

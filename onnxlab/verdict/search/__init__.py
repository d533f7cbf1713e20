"""Look for an input that tells two models apart, after the ordinary samples have agreed.

An edge case is a kind of unusual input. `strategies` lists them, and `tracing` follows what a graph points to
back to the inputs. `input_space` turns an edge case into feeds. Where the models differ on one, `triage`
decides whether that is a fault, and `shrinking` makes the counterexample small.
"""

from onnxlab.verdict.search.search import Search

__all__ = ["Search"]

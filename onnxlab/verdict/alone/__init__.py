"""Test each changed region where it is, with no learnt layer between the search and the change.

`cutting_out` takes a region from both models at tensors whose values agree, and `regions` runs the search on
that excerpt. If it differs there, `aiming` turns what was found into edge cases for the whole models.
`branches` brings changes in bodies to where they can be cut.
"""

from onnxlab.verdict.alone.regions import test_regions

__all__ = ["test_regions"]

"""Test each changed region where it is, with no learnt layer between the search and the change.

`regions` leads the way. `boundaries` and `cutting_out` take a region from both models at tensors whose values
agree, and `differences` runs the search on that excerpt. If it differs there, `aiming` sets the search of the
whole models on it. `routes` and `flattening` bring a change in a body to where it can be cut.
"""

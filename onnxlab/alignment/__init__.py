"""Pair the nodes and tensors of two models, whatever they are called.

`alignment` runs the steps, each of which builds on those before it:

1. `nameless_graph` turns each model into vertices and tensors, and `likeness` makes them comparable.
2. `nodes.pairing` gives vertices their partners. It guesses, from hashes of their neighbours.
3. `nodes.pair_differences` checks every pair exactly, so a bad guess can add differences but never hide one.
4. `tensors.counterparts` says which tensors hold the same value, and `regions` cuts the differences there.
5. `tensors.weight_pairs` pairs the weights through their consumers.
6. `blocks` names the module of each node.
"""

from onnxlab.alignment.alignment import Alignment, align

__all__ = ["Alignment", "align"]

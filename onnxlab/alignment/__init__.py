"""The structural diff: pair the nodes of two models, and explain what differs as regions.

`alignment` runs the steps, each of which builds on those before it:

1. `flow` turns each model into vertices and tensors, and `values` numbers their weights.
2. `pairing` gives vertices their partners. It guesses, from hashes of their `surroundings`.
3. `edits` checks every pair exactly, so a bad guess can add differences but never hide one.
4. `links` says which tensors hold the same value, and `regions` cuts the differences at those.
5. `weight_pairs` pairs the weights through their readers.

`result` makes the tables from that, and `report`, `pictures` and `overview` show them.
"""

from onnxlab.structure.alignment import Alignment, align
from onnxlab.structure.details import node_details
from onnxlab.structure.pictures import around
from onnxlab.structure.report import headline
from onnxlab.structure.result import Diff, diff

__all__ = ["Alignment", "Diff", "align", "around", "diff", "headline", "node_details"]

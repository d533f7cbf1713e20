"""Pictures, HTML and terminal text. Views know DataFrames and networkx graphs, and nothing of ONNX.

Import the module that you need: some load matplotlib, which a plain diff must not pay for.

A picture's source is a `networkx.DiGraph` with string keys and these attributes:

- on nodes: `op` (the box's label), `name`, `kind` (node, input, output, constant or collapsed), `side`
  (a, b or both) and `status` (same, renamed, reweighted, changed, added, removed, matched or context).
  Optional: `op_b` and `name_b` (B's, for a node on both sides), `region`, `note` (a short second line),
  and `scope`, `output_a` and `output_b` (what identifies the node in tables).
- on edges: `side`, `status` and `tensor`. Optional: `shape` and `shape_b` (text, such as "N×8×16").
"""

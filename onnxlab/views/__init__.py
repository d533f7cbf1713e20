"""Pictures, HTML and reports. Views know DataFrames and networkx graphs, and nothing of ONNX.

Import the module that you need: some load matplotlib, which a plain diff must not pay for.

A picture's source is a `networkx.DiGraph` with string keys, whose attributes `picture_data` describes.
"""

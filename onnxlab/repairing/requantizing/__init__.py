"""Quantize a layer anew, so that it errs less without growing.

`forms` reads how B computes a layer, and `calibration` records what A feeds it. `simulation` computes the
layer's error in NumPy under a recipe, and each of the `moves` proposes a better recipe. `activations` does
the same for the range of a tensor. The `requantizer` puts the chosen ones into B, by way of a `draft`.
"""

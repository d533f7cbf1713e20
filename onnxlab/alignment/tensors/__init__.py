"""Decide which tensors and weights of two aligned models are meant to hold the same values."""

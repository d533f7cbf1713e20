"""Find the layers that make the error, given which tensors of two models belong together."""

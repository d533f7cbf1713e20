"""A model as bytes on disk: loading without the weights, reading them in chunks, and saving."""

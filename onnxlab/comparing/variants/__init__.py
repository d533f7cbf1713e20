"""Several variants of one model against it, in one pass over the data."""

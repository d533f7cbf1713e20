"""Run both sides on a feed, here or on a cluster."""

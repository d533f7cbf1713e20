"""Decide which node of A stands for which node of B, and how the two differ."""

"""Lay a graph out, and paint it as SVG or as a matplotlib figure."""

"""Shrink a fault to a repro that can be posted: its nodes, then its sizes, then its values."""

"""Whether a difference is only rounding."""

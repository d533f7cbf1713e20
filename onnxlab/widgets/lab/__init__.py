"""The pattern lab."""

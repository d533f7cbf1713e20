"""Blame with a torch module as the reference."""

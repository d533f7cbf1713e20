"""Blame for an error that only the engine's optimizers make."""

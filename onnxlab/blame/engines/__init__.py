"""Blame for one model that two engines run differently."""

"""Edits. Each takes a model and gives a new one."""

"""The old name of `ModelRunner`, until the executor has moved on."""

"""Find where a pattern matches, or say why it does not."""

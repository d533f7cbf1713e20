"""The edge cases, with a file for each family."""

"""The text of patterns and rules: its grammar, its syntax tree and its literals."""

"""Run parts of both models, and measure what they make."""

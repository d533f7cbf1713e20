"""The diff explorer."""

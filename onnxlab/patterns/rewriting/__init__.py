"""Build a rule's right side, and put it in place of the matches."""

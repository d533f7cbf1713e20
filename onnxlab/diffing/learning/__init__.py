"""Learn rewrite rules from the regions of a diff.

`excerpts` cuts a region out of both models, and `terms` explains B's constants by A's. `variations` makes
other cases of the excerpt, `trials` runs them, and `guards` finds the conditions that keep the failing ones
out. `writing` spells the rule, and `lessons` does all this once for each distinct change.
"""

"""What a model's outputs mean for its task: classes, a score, or boxes.

`postprocess` makes the outputs that are judged, `subjects` tells which of them a metric is about, and
`scoring` measures those.
"""

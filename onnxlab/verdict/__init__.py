"""Run two models on the same samples, and judge whether their outputs agree.

`gathering` leads the way: `sampling` has the `executor` run the ordinary samples, `search` looks for an
unusual one, and the result is the `Evidence` in `records`. `criteria` judges one output of one sample,
`judging` adds those up to a verdict, and `reason` and `notes` put it into words.
"""

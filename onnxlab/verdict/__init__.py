"""Run two models on the same samples, and judge whether their outputs agree.

`pipeline` leads the way: `sampling` has the executor in `execution` run the ordinary samples, `search` looks
for an unusual one, and `alone` tests each changed region. The result is the `Evidence` in `records`. The
`referee` says what is only rounding, and `judging` adds the rest up to a verdict and puts it into words.
"""

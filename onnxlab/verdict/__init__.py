"""Run two models on the same samples, and judge whether their outputs agree."""

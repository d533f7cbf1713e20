"""The `onnxdiff` command."""

from onnxlab.cli.command import main

__all__ = ["main"]

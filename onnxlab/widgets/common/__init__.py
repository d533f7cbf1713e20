"""The parts that the explorer and the pattern lab are both built from."""

from pathlib import Path

STATIC = Path(__file__).parent.with_name("static")  # the scripts and the style sheet

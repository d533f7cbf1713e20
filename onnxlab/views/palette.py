"""The colour and mark of each status, in hues that colour-blind readers tell apart (after Okabe and Ito)."""

from typing import NamedTuple


class Look(NamedTuple):
    """A colour, and a mark that says the same without colour."""

    colour: str
    mark: str


GREY, GREEN, BLUE, ORANGE, RED, PURPLE = "#8a939e", "#009e73", "#2b8fd0", "#d99100", "#d55e00", "#c466a0"
INK, MUTED, PAPER = "#1f2328", "#636c76", "#ffffff"  # in SVG these three follow the notebook's theme

TONES = {
    "good": Look(GREEN, "✓"),
    "bad": Look(RED, "✗"),
    "warn": Look(ORANGE, "!"),
    "neutral": Look(GREY, "•"),
}

STATUSES = {
    "same": Look(GREY, "="),
    "renamed": Look(GREY, "≈"),
    "reweighted": Look(PURPLE, "Δ"),
    "changed": Look(ORANGE, "≠"),
    "added": Look(BLUE, "+"),
    "removed": Look(RED, "−"),
    "matched": Look(GREEN, "✓"),
    "near miss": Look(ORANGE, "?"),
    "selected": Look(BLUE, "✓"),
    "context": Look(GREY, "•"),
    "match": TONES["good"],
    "mismatch": TONES["bad"],
    "inconclusive": Look(ORANGE, "?"),
    "culprit": Look(RED, "!"),
    "inherited": Look(BLUE, "↓"),
    **dict.fromkeys(("harmless", "cancelled"), Look(GREY, "≈")),
    **dict.fromkeys(("agrees", "holds"), TONES["good"]),
    **dict.fromkeys(("warning", "risk", "match with a warning", "holds with a warning"), TONES["warn"]),
    "unreached": Look(ORANGE, "?"),
    **dict.fromkeys(("error", "failed", "fails", "shape", "type", "nonfinite", "differs"), TONES["bad"]),
}


def look(status: str) -> Look:
    return STATUSES.get(status, TONES["neutral"])

"""Small pairs of models with their right verdicts."""

import tomllib
from pathlib import Path

from support import parse

CASES = {
    name: case
    for file in sorted((Path(__file__).parents[1] / "verdict").glob("*.toml"))
    for name, case in tomllib.loads(file.read_text()).items()
}


def models(name):
    return parse(CASES[name]["a"]), parse(CASES[name]["b"])


def right_verdicts(name):
    verdict = CASES[name]["verdict"]
    return ("mismatch", "inconclusive") if verdict == "not match" else (verdict,)

"""A function of the user's, named on the command line."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxlab.errors import OptionError
from onnxlab.wording import quote


def load(text: str, option: str) -> Callable[..., Any]:
    """From FILE.py:NAME, or from FILE.py alone if the function is called like the option."""
    file, name = (text, option) if text.endswith(".py") or ":" not in text else text.rsplit(":", 1)
    if not (path := Path(file).expanduser()).is_file():
        raise OptionError(f"--{option} names {quote(file)}, which is no file. Give FILE.py or FILE.py:NAME.")
    try:
        function = runpy.run_path(str(path)).get(name)
    except Exception as error:  # the user's own code
        raise OptionError(f"--{option} cannot run {quote(file)}: {error!r}.") from error
    if not callable(function):
        raise OptionError(f"{quote(file)} has no function {quote(name)}. Give --{option} FILE.py:NAME.")
    return function

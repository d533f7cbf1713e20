"""The static form of a view: what a reader without the kernel sees, and how to reproduce it."""

import os
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from importlib import metadata
from numbers import Number
from pathlib import Path
from typing import Any

import onnxlab
from onnxlab import progress
from onnxlab.graph import Model
from onnxlab.runners import Runtime
from onnxlab.views import html
from onnxlab.views.tables import frame
from onnxlab.widgets.common import markup
from onnxlab.wording import plain, shorten

_MOST_BYTES = 440_000  # the notebook's JSON adds a tenth at most
_LONGEST_CODE = 8_000
_hashes: dict[object, str] = {}  # by a model's files and their stamps, so that a cell's next run reads none
# Where the live widget cannot be shown, the output above the snapshot says "model not found".
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .onnxlab-snapshot)"
    ":not(:has(.onnxlab, .onnxlab-snapshot)){display:none}"
)


def wrapped(content: str, key: str, revision: int) -> str:
    return (
        f'<div class="onnxlab-snapshot {key} tex2jax_ignore mathjax_ignore" data-revision="{revision}"'
        f' style="font-size:13px"><style>{_HIDE_DEAD_WIDGET}</style>{content}</div>'
    )


def fitted(parts: Iterable[html.Html], source: html.Html) -> html.Html:
    """As many of the parts as a notebook can bear, then the source."""
    room, kept, left_out = _MOST_BYTES - len(source.encode()), [], False
    for part in parts:
        if (size := len(part.encode())) <= room:
            room -= size
            kept.append(part)
        else:
            left_out = True
    note = html.bullets(["Parts were left out to keep the notebook small."] * left_out)
    return html.join(*kept, note, source)


def source(code: Iterable[str], models: html.Html) -> html.Html:
    lines = shorten("\n".join(code), _LONGEST_CODE)
    return html.section("To reproduce", html.join(html.code(lines), models, markup.muted(_versions())))


@progress.shown()
def identities(models: Mapping[str, Model]) -> html.Html:
    """Enough for a reader to tell whether they hold the same files."""
    rows = ((role, model.name, size(model), _sha256(model)) for role, model in models.items())
    return html.table(frame(rows, dict.fromkeys(("", "model", "size", "sha256"), "string")))


def _sha256(model: Model) -> str:
    """Gigabytes take seconds, so another thread reads them while this one shows progress."""
    files = tuple(model._files()) if model.path else None
    if files in _hashes:
        return _hashes[files]
    pool = ThreadPoolExecutor(1)
    hashing = pool.submit(lambda: model.sha256)
    pool.shutdown(wait=False)  # an interrupt must not wait for it
    while wait([hashing], timeout=0.2).not_done:
        progress.report(f"Hashing {plain(model.name)}")
    if files:
        _hashes[files] = hashing.result()
    return hashing.result()


def size(model: Model) -> str:
    units = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
    return next((f"{model.size / n:.1f} {unit}" for n, unit in units if model.size >= n), f"{model.size} B")


def call(function: str, *arguments: str, **options: object) -> str:
    keywords = (f"{name}={spell(value, name)}" for name, value in options.items() if value is not None)
    return f"onnxlab.{function}({', '.join([*arguments, *keywords])})"


def spell(value: Any, variable: str) -> str:
    """A value as Python code; or the variable, for what has no short spelling, such as arrays."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value)):
        return repr(_discreet(Path(value)))
    if isinstance(value, Runtime):
        return f"onnxlab.{value!r}"
    return repr(value) if _is_literal(value) and len(repr(value)) < 400 else variable


def _discreet(path: Path) -> str:
    """A shared notebook need not tell where its author keeps things. The hash identifies a model."""
    if not path.is_absolute():
        return path.as_posix()
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name


def _is_literal(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | Number)


@cache
def _versions() -> str:
    found = {"onnxlab": onnxlab.__version__}
    for name in ("onnx", "onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return ", ".join(map(" ".join, [*found.items(), ("Python", sys.version.split()[0])]))

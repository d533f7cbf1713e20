"""What a verdict is about: the two models, the options, the versions and the processor.

The live view, its snapshot, a report and the call that reproduces them are all written from this record.
"""

import math
import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import onnxlab
from onnxlab import progress
from onnxlab.errors import ModelError
from onnxlab.graph import Model
from onnxlab.graph.storage import data_folders
from onnxlab.inputs.sources import files as array_files
from onnxlab.inputs.sources import preprocessing
from onnxlab.runners import Runtime
from onnxlab.views import naming
from onnxlab.views.report import (
    Code,
    Remark,
    Section,
    Table,
)
from onnxlab.views.tables import frame
from onnxlab.wording import plain, shorten

_LONGEST_VALUE, _LONGEST_CODE = 400, 8_000
_LIBRARIES = ("onnx", "onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "numpy")
_PLACEHOLDER = re.compile(r"\bYOUR_[A-Z_0-9]+")
_hashes: dict[object, str] = {}  # by a model's files and their stamps, so that a cell's next run reads none


@dataclass(frozen=True)
class Identity:
    """One model, or whatever stood in its place: a module, a function or a folder of stored outputs."""

    name: str
    path: Path | None
    code: str  # Python for it: a path, the user's variable, or a placeholder
    model: Model | None = field(default=None, repr=False)

    @property
    def size(self) -> str:
        return naming.file_size(self.model.size) if self.model else ""

    @property
    def sha256(self) -> str:
        """Computed on first use. Empty for what is no model."""
        try:
            return _sha256(self.model) if self.model else ""
        except ModelError:
            return "unknown: the file has changed since"


def sources(given: Mapping[str, Any]) -> list[Identity]:
    """A source for each model, named so that they can be told apart. A key is the word for a placeholder."""
    found = [_source(each, f"YOUR_{role.upper()}") for role, each in given.items()]
    paths = [each.path for each in found if each.path]
    return [
        replace(each, name=label, code=repr(naming.discreet(each.path, paths)) if each.path else each.code)
        for each, label in zip(found, naming.labels(found), strict=True)
    ]


def distinct_names(models: Sequence[Any]) -> list[str]:
    """A name for each model, or for a `Runtime` that stands for one."""
    names: list[str] = []
    for place, source in enumerate(sources({str(place): each for place, each in enumerate(models)})):
        name = repr(models[place]) if isinstance(models[place], Runtime) else source.name
        names.append(f"{name} ({place + 1})" if name in names else name)
    return names


def spell_variants(variants: Mapping[str, Any]) -> dict[str, str]:
    """Python code for each model or `Runtime`, or a placeholder of its own."""
    found = sources({f"variant_{place}": each for place, each in enumerate(variants.values(), 1)})
    return {
        name: spell(each, "runtime") if isinstance(each, Runtime) else source.code
        for (name, each), source in zip(variants.items(), found, strict=True)
    }


def as_dict(code: Mapping[str, str]) -> str:
    """Python code for a dict, given that for its values."""
    return "{" + ", ".join(f"{name!r}: {each}" for name, each in code.items()) + "}"


def files_read(*given: Any) -> frozenset[str]:
    """The real paths of the files behind some models and data, none of which a result may replace."""
    found: set[str] = set()
    for each in given:
        if isinstance(each, Model):
            found |= each.origin.sources
        elif isinstance(each, str | os.PathLike):
            path = Path(os.path.expanduser(each))
            with suppress(OSError):  # Reading the data says what is wrong with it.
                listings = data_folders.files, array_files.listed, preprocessing.media
                inside = [file for listing in listings for file in listing(path)] if path.is_dir() else [path]
                found.update(map(os.path.realpath, inside))
    return frozenset(found)


@dataclass(frozen=True)
class Subject:
    """What was compared, and how. `options` holds Python code for each option that is not at its default."""

    a: Identity
    b: Identity
    options: Mapping[str, str]
    files: frozenset[str] = field(default=frozenset(), repr=False)  # of the models and the data

    @classmethod
    def of(
        cls, a: Any, b: Any, options: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> "Subject":
        """The seed is kept even at its default, since every figure depends on it."""
        usual = {name: spell(value, name) for name, value in (defaults or {}).items()}
        spelled = {name: spell(value, name) for name, value in options.items() if value is not None}
        unusual = {name: code for name, code in spelled.items() if code != usual.get(name)}
        source_a, source_b = sources({"model_a": a, "model_b": b})
        return cls(source_a, source_b, {"seed": "0"} | unusual, files_read(a, b, options.get("inputs")))

    def with_options(self, **options: Any) -> "Subject":
        """None restores an option's default."""
        changed = {**self.options, **{name: spell(value, name) for name, value in options.items()}}
        return replace(self, options={name: code for name, code in changed.items() if code != "None"})

    def with_variables(self, variables: Mapping[str, str]) -> "Subject":
        """With the names of the user's variables for `a`, `b` and options, in place of placeholders."""
        a, b = (
            replace(source, code=variables.get(side, source.code))
            for side, source in (("a", self.a), ("b", self.b))
        )
        options = {name: _named(code, variables.get(name)) for name, code in self.options.items()}
        return replace(self, a=a, b=b, options=options)

    @property
    def title(self) -> str:
        return f"{self.a.name} → {self.b.name}"

    def call(self, function: str = "compare") -> str:
        """Such as `onnxlab.compare('a.onnx', 'b.onnx', seed=0)`."""
        keywords = [f"{name}={code}" for name, code in self.options.items()] if function != "diff" else []
        return f"onnxlab.{function}({', '.join([self.a.code, self.b.code, *keywords])})"

    def reproduction(self, function: str = "compare") -> Section:
        """The closing section of a page."""
        return reproduction([self.call(function)], identities({"A": self.a, "B": self.b}))


def reproduction(code: Sequence[str], models: pd.DataFrame) -> Section:
    """Code that runs in a new notebook, and all that a reader needs to tell why their figures differ."""
    return Section("To reproduce", [Code(program(code)), Table(models), Remark(environment())])


def program(code: Sequence[str]) -> str:
    """The lines with their import, and a reminder of what the reader must fill in."""
    text = "\n".join(code)
    lines = ["import onnxlab"]
    if placeholders := dict.fromkeys(_PLACEHOLDER.findall(text)):
        lines.append(f"# First define {', '.join(placeholders)}, which cannot be written out here.")
    if f"'{naming.ELIDED}/" in text:
        lines.append(f"# Complete each path that starts with {naming.ELIDED}. The hashes identify the files.")
    return shorten("\n".join([*lines, text]), _LONGEST_CODE)


@progress.shown()
def identities(models: Mapping[str, Identity]) -> pd.DataFrame:
    """Enough for a reader to tell whether they hold the same files."""
    rows = ((role, each.name, each.size, each.sha256) for role, each in models.items())
    return frame(rows, dict.fromkeys(("", "model", "size", "sha256"), "string"))


@cache
def environment() -> str:
    """The versions, and the processor, on which int8 figures depend."""
    found = [f"onnxlab {onnxlab.__version__}"]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return f"{', '.join(found)}, Python {sys.version.split()[0]}; processor: {_processor()}"


def spell(value: Any, role: str) -> str:
    """A value as Python code; or a placeholder, for what has no short spelling, such as arrays."""
    # A text that names no file is a prompt, of which a path would drop or hide parts.
    is_path = role == "inputs" and isinstance(value, str) and os.path.exists(os.path.expanduser(value))
    code = _literal(Path(value) if is_path else value)
    return code if code and len(code) < _LONGEST_VALUE else f"YOUR_{role.upper()}"


def _named(code: str, variable: str | None) -> str:
    return variable if variable and _PLACEHOLDER.fullmatch(code) else code


def _literal(value: Any) -> str | None:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(naming.discreet(Path(os.path.expanduser(value))))
    if isinstance(value, Runtime):
        code = f"onnxlab.{value!r}"
        if callable(value.engine):
            code = code.replace(repr(value.engine), "YOUR_ENGINE")
        for library in filter(None, (*value.custom_op_libraries, value.python)):
            code = code.replace(repr(library), repr(naming.discreet(Path(library))))
        return code
    if not isinstance(value, dict | list | tuple) or len(value) > _LONGEST_VALUE:
        return None
    keys = [_literal(key) for key in value]
    values = [_literal(each) for each in value.values()] if isinstance(value, dict) else []
    if None in keys or None in values:
        return None
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {each}" for key, each in zip(keys, values, strict=True)) + "}"
    items = ", ".join(map(str, keys))
    return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"


def _source(given: Any, placeholder: str) -> Identity:
    if isinstance(given, Model):
        return Identity(given.name, given.path, placeholder, given)
    if isinstance(given, str | os.PathLike):
        path = Path(os.path.expanduser(given)).absolute()
        return Identity(path.name, path, placeholder)
    return Identity(getattr(given, "__name__", type(given).__name__), None, placeholder)


@progress.shown()
def _sha256(model: Model) -> str:
    """Gigabytes take seconds, so another thread reads them while this one shows progress."""
    files = tuple(model.files) if model.path else None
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


def _processor() -> str:
    """Linux also says which of the instructions it has that change ONNX Runtime's int8 results."""
    with suppress(OSError):
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        flags = set(facts.get("flags", facts.get("Features", "")).split())
        known = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
        features = [platform.machine(), *(name for name in known if name in flags)]
        return f"{facts.get('model name', '')} ({', '.join(features)})".strip()
    return platform.processor() or platform.machine()

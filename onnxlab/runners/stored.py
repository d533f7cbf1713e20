"""The outputs stored in an ONNX test-data folder, as a runner that knows only the inputs stored with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.storage import data_folders
from onnxlab.metrics import elements
from onnxlab.runners.runner import Signature


class StoredRunner:
    """A `Runner` that looks its results up. The `model` says what the stored values are called."""

    def __init__(self, folder: Path, model: Model) -> None:
        self._folder, self._model = folder, model
        declared = model.main.declared
        self.signature = Signature({name: declared[name] for name in model.fed_inputs}, model.main.outputs)
        self._data_sets: dict[int, list[Path]] = {}  # by the digest of their inputs
        for data_set in data_folders.data_sets(folder):
            digest = self._digest(data_folders.read(data_set, "input", model))
            self._data_sets.setdefault(digest, []).append(data_set)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not (data_sets := self._data_sets.get(self._digest(feed))):
            raise OptionError(
                f"{self._folder} stores no outputs for these inputs. Leave out inputs and batch_size, and "
                "check that each data set has an input_N.pb for every input."
            )
        data_sets.append(data_set := data_sets.pop(0))  # Data sets with equal inputs take turns.
        return data_folders.read(data_set, "output", self._model)

    def close(self) -> None:
        """Nothing stays open."""

    def _digest(self, feed: Mapping[str, Any]) -> int:
        hasher = xxhash.xxh3_128()
        for name in self.signature.inputs:
            structure, row = elements.flatten(feed.get(name))
            is_text = elements.kind(row.dtype) == "string"
            hasher.update(repr(structure).encode())
            hasher.update(repr(row.tolist()).encode() if is_text else row.astype(complex).tobytes())
        return hasher.intdigest()

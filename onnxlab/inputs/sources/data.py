"""The user's data, in whatever form it is held, as a stream of samples by input name."""

import itertools
import os
import sys
from collections import UserList
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from difflib import SequenceMatcher
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.ops import types
from onnxlab.graph.storage import data_folders
from onnxlab.inputs.feeds import Feeds
from onnxlab.inputs.sources import files, preprocessing
from onnxlab.inputs.sources.preprocessing import Prepared, Preprocess
from onnxlab.inputs.sources.sharing import Reader, Source
from onnxlab.metrics import elements
from onnxlab.wording import count, quote, quoted

Inputs = Mapping[str, Any] | Iterable[Any] | np.ndarray | pd.DataFrame | str | os.PathLike[str]

_FORMS = (
    "Pass a dict by input name, an iterable of such dicts, a DataFrame, a DataLoader, a data set, an .npz or "
    ".npy file or a folder of them, or an ONNX test-data folder. Anything else needs preprocess."
)
_LIKENESS = 0.75  # of two spellings, from which one is taken for a slip of the other


class Batch(NamedTuple):
    """What the user gave for one sample."""

    values: Mapping[str, Any]  # by input name
    labels: np.ndarray | None
    files: tuple[str, ...] = ()  # the name of each row's file, or of the one behind all rows


class Data:
    """The samples in `inputs`. Iterate over it once; only the current sample is held."""

    def __init__(
        self,
        inputs: Inputs | Reader | None,
        model: Model,
        feeds: Feeds,
        batch_size: int | None,
        labels: str | None,
        preprocess: Preprocess | None = None,
    ) -> None:
        self._model, self._feeds, self._batch_size, self._labels = model, feeds, batch_size, labels
        self._preprocess = preprocess
        self.left_out: dict[str, None] = {}  # the entries that no model takes, as far as they were seen
        if isinstance(inputs, Reader):
            self._for_others = inputs.shared.wanted
            source = inputs.shared.source(inputs, self._read_for_all)
        else:
            self._for_others = frozenset()
            source = self._read(inputs)
        self._samples, self.count, self.is_single, self.note = source

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, self._samples)

    def first(self, samples: int | None) -> Iterator[Batch]:
        """At most that many samples."""
        return _first(self, samples)

    def _read_for_all(self, inputs: Any) -> Source:
        source = self._read(inputs)
        return source._replace(samples=map(_copied, source.samples))

    def _read(self, inputs: Any) -> Source:
        if self._preprocess is not None:
            return self._preprocessed(preprocessing.items(inputs), self._preprocess)
        if isinstance(inputs, str | os.PathLike):
            path = Path(os.path.expanduser(inputs))
            if path.is_dir():
                return self._folder(path)
            self._refuse_media(path)
            return self._one(files.arrays(path))
        if inputs is None or isinstance(inputs, Mapping | pd.DataFrame) or _is_array(inputs):
            return self._one(self._entries({} if inputs is None else inputs))
        if _is_data_set(inputs):
            size = self._batch_size or 1
            return Source(inputs.iter(batch_size=size), -(-preprocessing.length(inputs) // size))
        if not isinstance(inputs, Iterable):
            raise OptionError(f"inputs is a {type(inputs).__name__}. {_FORMS}")
        if isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], Mapping | tuple):
            if isinstance(inputs[0], str | os.PathLike) and os.path.isfile(inputs[0]):
                self._refuse_media(Path(inputs[0]))
            # The items might be rows, samples, or one value for each input.
            raise OptionError(f"inputs holds a {type(inputs[0]).__name__} where a dict is expected. {_FORMS}")
        return self._many(map(self._entries, inputs), preprocessing.length(inputs))

    def _one(self, entries: Mapping[str, Any]) -> Source:
        entries = self._selected(entries)
        if self._batch_size is None:
            return Source([entries], 1, is_single=True)
        return Source(self._cut(entries), -(-self._rows(entries) // self._batch_size))

    def _many(self, samples: Iterable[Mapping[str, Any]], length: int) -> Source:
        if self._batch_size is None:
            return Source(samples, length)
        return Source(itertools.chain.from_iterable(self._cut(self._selected(each)) for each in samples))

    def _folder(self, folder: Path) -> Source:
        paths = files.listed(folder)
        if data_folders.holds(folder, "input") or not (paths or self._model.fed_inputs):
            data_sets = data_folders.data_sets(folder)
            return self._many(
                (data_folders.read(each, "input", self._model) for each in data_sets), len(data_sets)
            )
        if not paths:
            self._refuse_media(folder)
            raise OptionError(f"{folder} holds no input_0.pb, and no .npz or .npy file. {_FORMS}")
        if any(path.suffix == ".npy" and self._feeds.takes(path.stem) for path in paths):
            return self._one({path.stem: files.StoredArray(path) for path in paths if path.suffix == ".npy"})
        return self._many(map(files.arrays, paths), len(paths))

    def _refuse_media(self, path: Path) -> None:
        for port in self._feeds.inputs[:1]:
            preprocessing.refuse_media(path, port.name, self._declared(port.name))

    def _preprocessed(self, items: preprocessing.Items, preprocess: Preprocess) -> Source:
        made = (
            Prepared(self._as_rows(preprocessing.apply(preprocess, item, number)), [item.file])
            for number, item in enumerate(items.each)
        )
        if self._batch_size is None:
            return Source(made, items.size, note=items.note)
        pieces = (
            (Prepared(piece, each.files * self._rows(piece)), self._with_rows(piece))
            for each in made
            for piece in self._cut(each)
        )
        return Source(preprocessing.stacked(pieces, self._batch_size), note=items.note)

    def _as_rows(self, made: Any) -> dict[str, Any]:
        """What `preprocess` made of one item, which may lack the batch's axis."""
        entries = _copied(self._selected(self._entries(made)))
        for name, value in entries.items():
            if name == self._labels and not self._feeds.takes(name):
                entries[name] = np.array(value, ndmin=1)
            elif self._feeds.takes(name) and (declared := self._declared(name)):
                with suppress(ValueError):  # The feed's own check says what is wrong with ragged rows.
                    array = np.asarray(value)
                    entries[name] = array[None] if array.ndim == len(declared) - 1 else array
        return entries

    def _entries(self, item: Any) -> Mapping[str, Any]:
        """One item of the data by name. A tuple holds the inputs in order, and then the labels."""
        if isinstance(item, Mapping):
            return item
        if isinstance(item, pd.DataFrame):
            return self._columns(item)
        if _is_array(item):
            return {files.UNNAMED: item}
        if not isinstance(item, list | tuple) or not item:
            raise OptionError(f"inputs holds a {type(item).__name__} where a dict is expected. {_FORMS}")
        if isinstance(item[0], Mapping):
            entries, rest = dict(item[0]), item[1:]
        else:
            taken = min(len(self._feeds.inputs), len(item) - bool(self._labels))
            entries = {
                port.name: value for port, value in zip(self._feeds.inputs, item[:taken], strict=False)
            }
            rest = item[taken:]
        names = [self._labels] if self._labels else []
        names += [f"item {position}" for position in range(len(item) - len(rest) + len(names), len(item))]
        return entries | dict(zip(names, rest, strict=False))

    def _columns(self, table: pd.DataFrame) -> dict[str, Any]:
        """A column for each input; or, for a model with one input, all columns but the labels together."""
        entries = {str(name): _column(values) for name, values in table.items()}
        if len(self._feeds.inputs) == 1 and not any(map(self._feeds.takes, entries)):
            labels = {name: entries.pop(name) for name in list(entries) if name == self._labels}
            return {files.UNNAMED: np.stack(list(entries.values()), axis=1) if entries else [], **labels}
        for name, values in entries.items():
            if self._feeds.takes(name) and len(self._declared(name) or ()) == 2 and values.ndim == 1:
                entries[name] = values[:, None]
        return entries

    def _batch(self, entries: Mapping[str, Any]) -> Batch:
        names = entries.files if isinstance(entries, Prepared) else ()
        values = self._selected(entries)
        for name in [name for name in values if name != self._labels and not self._feeds.takes(name)]:
            del values[name]  # It is for another comparison's model.
        if self._labels is None:
            return Batch(values, None, names)
        labels = values[self._labels] if self._feeds.takes(self._labels) else values.pop(self._labels)
        return Batch(values, np.array(elements.as_array(labels), ndmin=1), names)

    def _selected(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs and the labels, without the entries that no model takes."""
        entries = dict(entries)
        if self._labels is not None and self._labels not in entries:
            raise OptionError(f"labels names {self._labels!r}, but the data has {quoted(list(entries))}.")
        if files.UNNAMED in entries and not any(map(self._feeds.takes, entries)):
            if len(self._feeds.inputs) != 1:
                raise OptionError(f"inputs holds an array without a name. {self._feeds.listing()} Name each.")
            entries[self._feeds.inputs[0].name] = entries.pop(files.UNNAMED)
        known = {self._labels, *self._for_others}
        if strangers := [name for name in entries if not self._feeds.takes(name) and name not in known]:
            self._refuse_slips(strangers, entries)
            self.left_out |= dict.fromkeys(strangers)
        return {name: value for name, value in entries.items() if name not in self.left_out}

    def _refuse_slips(self, strangers: Sequence[str], entries: Mapping[str, Any]) -> None:
        """An input that the user meant to give must not be generated behind their back."""
        missing = [port.name for port in self._feeds.missing(entries)]
        for stranger, name in itertools.product(strangers, missing):
            if _resembles(str(stranger), name):
                raise OptionError(
                    f"inputs names {stranger!r}, which is no input. Did you mean {name!r}? "
                    + self._feeds.listing()
                )
        if not any(map(self._feeds.takes, entries)):
            self._feeds.port(strangers[0], "inputs")

    def _cut(self, entries: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Samples of `batch_size` rows. What has no rows, such as a scalar, is repeated in each."""
        assert self._batch_size
        self._rows(entries)
        by_rows = self._with_rows(entries)
        pieces = [_pieces(entries[name], self._batch_size) for name in by_rows]
        for batch in zip(*pieces, strict=True):
            yield {**entries, **dict(zip(by_rows, batch, strict=True))}

    def _rows(self, entries: Mapping[str, Any]) -> int:
        lengths = {name: len(entries[name]) for name in self._with_rows(entries)}
        if not lengths:
            raise OptionError(
                "batch_size cuts the arrays in inputs into rows, but there are none. Give some."
            )
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{quote(name)} has {count(rows, 'row')}" for name, rows in lengths.items())
            raise OptionError(f"batch_size needs equally many rows in every entry, but {found[:400]}.")
        return max(lengths.values())

    def _with_rows(self, entries: Mapping[str, Any]) -> list[str]:
        sized = [name for name, value in entries.items() if _has_axis(value)]
        most = max((len(entries[name]) for name in sized), default=0)

        def is_setting(name: str) -> bool:
            declared = self._declared(name) if self._feeds.takes(name) else None
            return len(entries[name]) < most and declared == np.shape(entries[name])

        return [name for name in sized if not is_setting(name)]

    def _declared(self, name: str) -> types.Shape | None:
        return self._feeds.specs[self._feeds.port(name, "inputs")].shape


def repeatable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `compare`, with `inputs` that can be gone through more than once.

    Each item of an iterator is copied as it comes, since the next one may be written into the same memory.
    """
    inputs = options.get("inputs")
    if not isinstance(inputs, Iterator):
        return dict(options)
    items = [_copied(item) for item in _first(inputs, options.get("samples"))]
    return {**options, "inputs": _Items(items)}


class _Items(UserList[Any]):
    """An iterator's items. Unlike in a plain list, a bare array among them is known to be a sample."""


def _first(items: Iterable[Any], most: Any) -> Iterator[Any]:
    """A limit that is no count is refused with the other options, so nothing need be read for it."""
    if most is None:
        return iter(items)
    return itertools.islice(items, min(max(int(most), 0), sys.maxsize) if isinstance(most, Integral) else 0)


def _copied(value: Any) -> Any:
    if isinstance(value, Prepared):
        return value  # It holds copies already.
    if isinstance(value, Mapping):
        return {name: _copied(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(each) for each in value]
    if isinstance(value, pd.DataFrame):
        return value.apply(lambda column: column.map(_copied) if column.dtype == object else column).copy()
    return np.array(elements.as_array(value)) if _is_array(value) else value


def _pieces(value: Any, size: int) -> Iterator[Any]:
    if isinstance(value, files.StoredArray):
        return value.batches(size)
    rows = value.iloc if isinstance(value, pd.Series | pd.DataFrame) else value
    return (rows[start : start + size] for start in range(0, len(value), size))


def _column(values: pd.Series) -> np.ndarray:
    """A missing number becomes NaN, and a column of lists becomes a matrix where it can."""
    if pd.api.types.is_numeric_dtype(values) and values.hasnans:
        return values.to_numpy(float, na_value=np.nan)
    array = np.asarray(values)
    if (
        array.dtype == object
        and len({np.shape(cell) for cell in array}) == 1
        and not isinstance(array[0], str)
    ):
        return np.array(array.tolist())
    return array


def _resembles(given: str, name: str) -> bool:
    given, name = given.lower(), name.lower()
    is_part = given in name.replace(".", "_").split("_")  # such as "mask" for "attention_mask"
    return is_part or SequenceMatcher(None, given, name).ratio() >= _LIKENESS


def _has_axis(value: Any) -> bool:
    return (
        isinstance(value, Sized) and not isinstance(value, str | Mapping) and getattr(value, "shape", 1) != ()
    )


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _is_data_set(value: Any) -> bool:
    """Whether it is a Hugging Face data set, whose items are single rows."""
    return hasattr(value, "column_names") and hasattr(value, "iter")

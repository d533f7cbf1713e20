"""Prompts as people hold them: strings, or a tokenizer's lists. And the way back from tokens to text."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.inputs.decoder import Decoder


def check_tokenizer(tokenizer: Any) -> None:
    if isinstance(tokenizer, str | os.PathLike) or not hasattr(tokenizer, "decode"):
        raise OptionError(
            f"tokenizer is a {type(tokenizer).__name__}. Give an object with encode and decode, such as "
            "transformers.AutoTokenizer.from_pretrained(name)."
        )


def end_tokens(tokenizer: Any) -> tuple[int, ...]:
    found = getattr(tokenizer, "eos_token_id", None)
    return () if found is None else tuple(np.ravel(found).tolist())


def decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens)))


def pieces(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """The text that each token adds. Alone, a token may lose its space, or be a part of a character."""
    found, start, shown = [], 0, ""
    for stop in range(1, len(tokens) + 1):
        text = decode(tokenizer, tokens[start:stop])
        if text.endswith("\ufffd") and stop < len(tokens) and stop - start < 8:
            found.append("")
            continue
        found.append(text.removeprefix(shown))
        start, shown = stop - 1, decode(tokenizer, tokens[stop - 1 : stop])
        start, shown = (stop, "") if "\ufffd" in shown else (start, shown)
    return found


def as_feeds(inputs: Any, decoder: Decoder, tokenizer: Any, batch_size: int | None) -> Any:
    """`inputs`, with strings tokenized and lists of tokens padded. Data in any other form stays as it is."""
    if tokenizer is not None and isinstance(inputs, str | os.PathLike):
        inputs = _in_file(inputs) or inputs
    if isinstance(inputs, Mapping):
        return _padded(inputs, decoder)
    if isinstance(inputs, list | tuple) and inputs and all(isinstance(each, Mapping) for each in inputs):
        return [_padded(each, decoder) for each in inputs]
    is_texts = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], str)
    if is_texts and tokenizer is None:
        raise OptionError("inputs holds strings. Give tokenizer= to make tokens of them.")
    if tokenizer is None or isinstance(inputs, os.PathLike) or not isinstance(inputs, Iterable):
        return inputs
    if hasattr(inputs, "column_names") or getattr(inputs, "ndim", 1) != 1:  # a data set or a table
        return inputs
    feeds = _tokenized(inputs, decoder, tokenizer, batch_size or 1)
    return list(feeds) if is_texts else feeds


def _in_file(source: str | os.PathLike[str]) -> list[str] | Path | None:
    """A string is one prompt, unless it names a file or folder. A text file holds a prompt on each line."""
    path = Path(os.path.expanduser(source))
    is_named = not isinstance(source, str) or (path.suffix in (".txt", ".npz", ".npy") and " " not in source)
    if not (is_named or (os.path.exists(path) and source)):
        return [str(source)]
    if path.suffix.lower() != ".txt":
        return path
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise OptionError(f"The prompts in {path} cannot be read: {error}. Give a file in UTF-8.") from error
    if not (lines := [line for line in text.splitlines() if line.strip()]):
        raise OptionError(f"{path} holds no prompt. Write one on each line.")
    return lines


def _tokenized(items: Iterable[Any], decoder: Decoder, tokenizer: Any, size: int) -> Iterator[Any]:
    for is_text, run in itertools.groupby(items, lambda item: isinstance(item, str)):
        if not is_text:
            yield from (_padded(item, decoder) if isinstance(item, Mapping) else item for item in run)
        while is_text and (texts := list(itertools.islice(run, size))):
            yield _padded({decoder.tokens: [_encoded(tokenizer, text) for text in texts]}, decoder, True)


def _encoded(tokenizer: Any, text: str) -> list[int]:
    encoded = tokenizer.encode(text) if hasattr(tokenizer, "encode") else tokenizer(text)["input_ids"]
    if not (tokens := np.ravel(getattr(encoded, "ids", encoded)).tolist()):
        raise OptionError(f"The prompt {text[:80]!r} has no tokens. Give each prompt some text.")
    return tokens


def _padded(entries: Mapping[str, Any], decoder: Decoder, completes: bool = False) -> Mapping[str, Any]:
    """A tokenizer gives one list for one text, and lists of unequal length for several."""
    rows = entries.get(decoder.tokens)
    if not isinstance(rows, list) or not rows:
        return entries
    is_one = isinstance(rows[0], Integral)
    lengths = [len(rows)] if is_one else [len(row) for row in rows]
    if len(set(lengths)) > 1 and "mask" not in decoder.inputs:
        raise OptionError("The prompts differ in length, and the model takes no mask. Feed one at a time.")
    made = dict(entries)
    if completes or len(set(lengths)) > 1:
        for role, value in (("mask", 1), ("tag", 0)):
            if each := decoder.inputs.get(role):  # type: ignore[call-overload]
                made.setdefault(each.name, [[value] * length for length in lengths])
    for name, value in made.items():
        each_row = [value] if is_one else value
        if isinstance(value, list) and [np.shape(row) for row in each_row] == [
            (length,) for length in lengths
        ]:
            made[name] = np.array([[*row, *[0] * (max(lengths) - len(row))] for row in each_row])
    return made

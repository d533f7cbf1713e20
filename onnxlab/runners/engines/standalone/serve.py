"""What another environment's interpreter runs: it answers the worker's calls of one engine.

The two may have different versions of NumPy, whose pickles do not mix, so arrays cross in the .npy format.
"""

from __future__ import annotations

import importlib
import io
import os
import pickle
import sys
from typing import IO, Any

import numpy as np


class Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> bytes | None:
        if not isinstance(value, np.ndarray):
            return None
        np.save(file := io.BytesIO(), value.astype(str) if value.dtype == object else value)
        return file.getvalue()


class Unpickler(pickle.Unpickler):
    def persistent_load(self, data: bytes) -> np.ndarray:
        array = np.load(io.BytesIO(data))
        return array.astype(object) if array.dtype.kind == "U" else array


def send(stream: IO[bytes], message: Any) -> None:
    Pickler(whole := io.BytesIO(), protocol=4).dump(message)
    stream.write(whole.getvalue())
    stream.flush()


def serve(module: str) -> None:
    # Replies get a stream of their own, so that whatever a native library prints cannot garble them.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    engine = importlib.import_module(module)
    loaded: dict[str, Any] = {}

    def load(path: str, settings: dict[str, Any]) -> None:
        if path not in loaded:
            loaded[path] = engine.load(path, settings)

    def run(path: str, settings: dict[str, Any], feed: dict[str, Any]) -> Any:
        load(path, settings)  # This process may have replaced one that crashed.
        return loaded[path](feed)

    def close(path: str) -> None:
        loaded.pop(path, None)

    calls: dict[str, Any] = {"describe": engine.describe, "load": load, "run": run, "close": close}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, *arguments = Unpickler(sys.stdin.buffer).load()
        try:
            send(replies, (None, calls[name](*arguments)))
        except Exception as error:
            kind = next(
                (each for each in (ImportError, MemoryError) if isinstance(error, each)), RuntimeError
            )
            send(replies, (kind, str(error) or type(error).__name__))


if __name__ == "__main__":
    serve(sys.argv[1])

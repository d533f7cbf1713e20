"""Work over a whole model makes many objects and little garbage, which Python would keep scanning."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Switch the garbage collector off for a block, or for a function that it decorates."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()

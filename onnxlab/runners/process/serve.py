"""The worker process's main loop: it reads a function and its arguments, and writes back the result."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from onnxlab.errors import RunError
from onnxlab.runners.runner import OutOfMemory

_WATCH_SECONDS = 0.2


def serve() -> None:
    # Replies get a stream of their own, so that whatever a native library prints cannot garble them.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # A user's own engine may import OpenVINO, which sends a usage event if it can import this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(OSError):  # On Linux, this makes the worker the first to go when memory runs out.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()
    replies.write(pickle.dumps("ready"))
    with suppress(EOFError, BrokenPipeError):
        while True:
            replies.flush()
            replies.write(_answer(*pickle.load(sys.stdin.buffer)))


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bytes:
    try:
        return pickle.dumps((True, function(*arguments, **keywords)), pickle.HIGHEST_PROTOCOL)
    except RunError as error:
        return pickle.dumps((False, error))
    except Exception as error:  # An engine's own error types would make the caller import that engine.
        kind = OutOfMemory if isinstance(error, MemoryError) else RunError
        return pickle.dumps((False, kind(str(error) or type(error).__name__)))


def _exit_with(caller_id: int) -> None:
    """End the process when the caller is gone, even in the middle of a run.

    It polls, because on Windows a thread that blocks on standard input can hang the loading of DLLs.
    """
    with suppress(psutil.NoSuchProcess):
        caller = psutil.Process(caller_id)
        while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    os._exit(0)

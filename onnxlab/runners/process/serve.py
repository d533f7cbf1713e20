"""The worker process's main loop."""

import os
import pickle
import queue
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxlab.runners.ort.engine import Engine, explain


def serve() -> None:
    # Replies get a stream of their own, so that whatever a native library prints cannot garble them.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(OSError):  # on Linux, be the first to go when memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    engine = Engine()
    replies.write(pickle.dumps("ready"))
    while True:
        replies.flush()
        replies.write(_answer(engine, *requests.get()))


def _answer(engine: Engine, method: str, arguments: tuple[Any, ...]) -> bytes:
    try:
        return pickle.dumps((True, getattr(engine, method)(*arguments)), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return pickle.dumps((False, explain(error)))


def _listen(requests: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)  # the caller is gone, so stop even in the middle of a run

"""ONNX Runtime's errors, as types and in words that users can act on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from onnxlab.errors import RunError
from onnxlab.runners.runner import OutOfMemory

# The runtime has no status code for a failed allocation. These are its allocators' whole statements, on Linux
# and macOS, on Windows, and in its arena. They end a message, whereas a node's name comes before its status.
_FAILED_ALLOCATION = re.compile(
    r" (std::bad_alloc|bad allocation|Failed to allocate memory for requested buffer of size \d+"
    r"|Available memory of \d+ is smaller than requested bytes of \d+)\s*\Z"
)


@contextmanager
def translated() -> Iterator[None]:
    """Turn what the runtime raises into a `RunError`, or into `OutOfMemory`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Its errors share no narrower base.
        text = readable(str(error)) or type(error).__name__
        kind = OutOfMemory if _FAILED_ALLOCATION.search(str(error)) else RunError
        raise kind(text + _remedy(text)) from None


def readable(message: str) -> str:
    """An error without the status codes and C++ source positions."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(message.split()))
    signature = r"[\w:<>,*& ]*?::[^\s(]+\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])?"
    text = re.sub(rf"\S*[/\\]\w+\.(?:cc|h|cpp):\d+ {signature} |(?<!\S)\w+\.(?:cc|h|cpp):\d+ \w+ ", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:",
        lambda found: f"{found[1]} node" + (f" {found[2]!r}:" if found[2] else ":"),
        text,
    )
    return text[:700].rstrip(". ")


def _remedy(message: str) -> str:
    """A sentence that says what to do about a model that does not load, or nothing."""
    if re.search(r"official support for domain|IR version|under development", message):
        return ". Export it with an older opset and IR version, or upgrade onnxruntime."
    if re.search(r"No Op registered|not a registered function|Could not find an implementation", message):
        return ". Upgrade onnxruntime, or pass the operator's library in Runtime(custom_op_libraries=...)."
    if "construct locale" in message:
        return ". Install that locale, or set StringNormalizer's `locale` attribute to one that you have."
    return ""

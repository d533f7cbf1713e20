"""ONNX Runtime's errors, in words that users can act on."""

import re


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


def remedy(message: str) -> str:
    """A sentence that says what to do about a model that does not load, or nothing."""
    if re.search(r"official support for domain|IR version|under development", message):
        return " Export it with an older opset and IR version, or upgrade onnxruntime."
    if re.search(r"No Op registered|not a registered function|Could not find an implementation", message):
        return " Upgrade onnxruntime, or pass the operator's library in Runtime(custom_op_libraries=...)."
    if "construct locale" in message:
        return " Install that locale, or set the `locale` attribute of StringNormalizer to one that you have."
    return ""

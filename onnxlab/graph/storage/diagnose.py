"""Say what a file is, when it is not an ONNX model."""

from onnxlab.graph.storage.skim import TooDeepError, TruncatedError

HEAD = 512  # bytes that tell one kind of file from another

_EXPORT = "Export the model to ONNX first."
_SIGNATURES = [
    (0, b"version https://git-lfs", "it is a Git LFS pointer. Run `git lfs pull` to fetch the model."),
    (0, b"PK\x03\x04", "it is a zip archive or a PyTorch checkpoint. Unpack it, or use torch.onnx.export."),
    (0, b"\x1f\x8b", "it is a gzip archive. Unpack it first."),
    (257, b"ustar", "it is a tar archive. Unpack it first."),
    (4, b"ORTM", "it is in ONNX Runtime's .ort format. Use the .onnx file that it was made from."),
    (4, b"TFL3", f"it is a TensorFlow Lite model. {_EXPORT}"),
    (0, b"\x89HDF", f"it is an HDF5 file, such as a Keras model. {_EXPORT}"),
    (0, b"GGUF", f"it is a GGUF file. {_EXPORT}"),
    (8, b'{"', f"it is a safetensors file, which holds only weights. {_EXPORT}"),
    *((0, bytes([0x80, n]), f"it is a pickle, such as a PyTorch checkpoint. {_EXPORT}") for n in range(2, 6)),
]


def likely_cause(head: bytes, error: Exception | None) -> str:
    """The cause and the remedy, from a file's first bytes and from what reading it raised."""
    if not head:
        return "it is empty. Export or download it again."
    for offset, signature, cause in _SIGNATURES:
        if head.startswith(signature, offset):
            return cause
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "it is an HTML page. Download the file itself, not the page that shows it."
    if text.startswith((b"<", b"ir_version", b"{")):
        return "it looks like text. Name a text model .onnxtxt, .textproto or .json, as its format is."
    if isinstance(error, TooDeepError) or "depth" in str(error).lower():
        return "its subgraphs nest deeper than the 30 or so levels that protobuf reads. Flatten them."
    if isinstance(error, TruncatedError) and head.startswith(b"\x08"):
        return "it is truncated. Export or download it again."
    if error is None:
        return "it holds no graph, so it is truncated or another kind of protobuf file. Export it again."
    return "it is damaged, or in another format. Export or download it again."

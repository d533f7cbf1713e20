"""Every error that onnxlab raises on purpose."""

from onnxlab.wording import plain


class OnnxLabError(Exception):
    """The base of all onnxlab errors."""

    def __str__(self) -> str:
        """Messages quote models and the runtime, whose escape characters a terminal would obey."""
        return "\n".join(map(plain, super().__str__().split("\n")))


class ModelError(OnnxLabError):
    """A model cannot be read, edited or saved as asked."""


class OptionError(OnnxLabError, ValueError):
    """An argument does not fit the call or the models."""


class PatternError(OnnxLabError):
    """A pattern is malformed, or too costly to match. `line` and `column` count from 1."""

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.column = column


class RewriteError(OnnxLabError):
    """A rewrite would break the model."""


class RunError(OnnxLabError):
    """ONNX Runtime cannot load or run a model."""

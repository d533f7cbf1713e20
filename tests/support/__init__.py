"""What the tests share."""

import os

import onnx.parser
import pytest

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'


def parse(text):
    """A model from ONNX text; the usual header is added unless the text brings its own."""
    return onnx.parser.parse_model(text if text.lstrip().startswith("<") else f"{HEADER}\n{text}")


def unavailable(reason):
    """Skip a test that lacks something from outside. CI must have everything, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

import gc
import os
import signal
from importlib.metadata import version

import pytest
from support import real_models, real_pairs, unavailable

# Tests also import ONNX Runtime themselves, which reads this as it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# A shell starts its background jobs with interrupts ignored, and the tests of interrupts would then hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The imported libraries stay for good, and scanning them would slow every collection of garbage."""
    gc.freeze()


def pytest_unconfigure():
    """Each IPython shell that a test made collects the garbage several times on exit."""
    gc.freeze()


def _downloaded(find, names):
    try:
        for name in names:
            find(name)
    except Exception as error:  # the hub's client raises many unrelated types when offline
        unavailable(f"cannot download a test model: {error}")
    return find


@pytest.fixture(scope="session")
def minilm():
    """`minilm(form)` is the path of that form of MiniLM."""
    find = _downloaded(real_models.minilm, ["float", "quantized"])

    def path(form="float"):
        if form == "float16" and version("onnxruntime").startswith("1.23."):
            pytest.skip("A plain session of ONNX Runtime 1.23 cannot load this form")
        return find(form)

    return path


@pytest.fixture(scope="session")
def piper():
    """`piper(voice)` is the path of that Piper voice."""
    return _downloaded(real_models.piper, ["ljspeech", "john"])


@pytest.fixture(scope="session")
def distilbert():
    """`distilbert(form)` is the path of that export or quantized form of a sentiment classifier."""
    pytest.importorskip("transformers")
    return _downloaded(real_pairs.distilbert, ["float"])

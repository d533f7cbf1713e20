import pytest
from browser.driver import chromium, jupyterlab
from support import unavailable


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One server and one page for a module's tests."""
    if not chromium():
        unavailable("Chromium is not on the PATH")
    with jupyterlab(tmp_path_factory.mktemp("jupyter")) as lab:
        yield lab

import pytest

from onnxlab.widgets import views


@pytest.fixture(autouse=True)
def close_views():
    """An open view lives for ever, and so would its models and its background work."""
    yield
    for view in list(views.values()):
        view.close()

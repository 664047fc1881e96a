import pytest


@pytest.fixture(autouse=True)
def _short_pauses(request, monkeypatch):
    """A study pauses between two runs on a server without gauges. A quick test's mock has nothing to finish."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("replay.study.drain._SHORT_PAUSE_S", 0.01)

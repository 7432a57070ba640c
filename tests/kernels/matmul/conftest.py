import pytest


@pytest.fixture(autouse=True)
def no_slow_fallback(server):
    """A product that cuBLASLt turns down still comes out right, so only the log tells."""
    before = len(server.log())
    yield
    assert "a slow kernel" not in server.log()[before:]

import pytest

from support.linear_layers import Layers


@pytest.fixture(scope="session")
def unfused(launcher):
    """A client of a server that fuses nothing."""
    server = launcher.start("--fusion=false")
    yield server.connect()
    launcher.finish(server)


@pytest.fixture
def layers(client, unfused):
    return Layers(client, unfused)

import pytest

from support.fake_server import FakeDeviceServer, Peer


@pytest.fixture
def peer():
    """Makes peers, and closes them after the test."""
    peers = []

    def make(*arguments, **options):
        peers.append(Peer(*arguments, **options))
        return peers[-1]

    yield make
    for each in peers:
        each.channel.close()


@pytest.fixture
def fake_server(tmp_path):
    """Starts the one server of a test. It must exit cleanly unless the test saw it exit."""
    servers = []

    def start(*flags):
        servers.append(FakeDeviceServer(flags, tmp_path / "log"))
        return servers[-1]

    yield start
    for server in servers:
        print(server.log_tail())
        with server.process.stdin:
            if server.process.returncode is None:
                server.order("flow")
                assert server.stop() == 0

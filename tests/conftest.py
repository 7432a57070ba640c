"""Fixtures for every test that talks to a server. The same bodies run on each device."""

import os
import shlex
import zlib

import numpy as np
import pytest

from support.credentials import Certificates, Tokens
from support.servers import Server, has_gpu

DEVICES = ("cpu", "cuda")
# The servers that a test used, for its report.
USED_SERVERS = pytest.StashKey[list]()
# What wrappers printed, for the summary.
WRAPPER_LOGS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICES, help="test this device only")
    parser.addoption("--large", action="store_true", help="also run the tests marked large")
    parser.addoption("--server-wrapper", default="", help="a command to run each server under")
    parser.addoption("--server-flags", default="", help="more flags for each server")
    parser.addoption("--mutations", type=int, default=600, help="how many mutated requests to send")


def pytest_configure(config):
    config.stash[WRAPPER_LOGS] = []
    if config.getoption("device") == "cuda" and not has_gpu():
        raise pytest.UsageError("--device=cuda needs an NVIDIA GPU and its driver")


def cores_per_worker(workers):
    return max(1, len(os.sched_getaffinity(0)) // workers)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """The workers inherit this. Without it, NumPy and PyTorch in each would use every core."""
    for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(name, str(cores_per_worker(len(specs))))


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        devices = [chosen] if chosen else DEVICES
        if metafunc.definition.get_closest_marker("gpu"):
            devices = ["cuda"]
        if metafunc.definition.get_closest_marker("cpu"):
            devices = ["cpu"]
        metafunc.parametrize("device", devices, indirect=True, scope="session")


def device_of(item):
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(config, items):
    # A parameter that is marked gpu has its case on CUDA, and none on the CPU.
    if config.getoption("device"):
        return
    void = {item for item in items if item.get_closest_marker("gpu") and device_of(item) == "cpu"}
    items[:] = [item for item in items if item not in void]
    config.hook.pytest_deselected(items=list(void))


def pytest_runtest_setup(item):
    device = device_of(item)
    if item.get_closest_marker("gpu") or device == "cuda":
        if item.config.getoption("device") == "cpu":
            pytest.skip("runs on CUDA only")
        if not has_gpu():
            pytest.skip("no NVIDIA GPU")
    if device == "cpu" and item.config.getoption("device") == "cuda":
        pytest.skip("runs on the CPU device only")
    if item.get_closest_marker("large") and not item.config.getoption("large"):
        pytest.skip("needs --large")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for server in item.stash.get(USED_SERVERS, []):
            report.sections.append((f"server at {server.address}", server.log_tail()))
    return report


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["wrapper_logs"] = session.config.stash[WRAPPER_LOGS]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.stash[WRAPPER_LOGS] += getattr(node, "workeroutput", {}).get("wrapper_logs", [])


def pytest_terminal_summary(terminalreporter, config):
    for log in config.stash[WRAPPER_LOGS]:
        terminalreporter.section("wrapped server")
        terminalreporter.write(log)


class Launcher:
    """Starts servers on one device, and holds them to a clean exit."""

    def __init__(self, config, device, tmp_path_factory):
        self._config = config
        self._device = device
        self._tmp_path_factory = tmp_path_factory
        self._wrapper = shlex.split(config.getoption("server_wrapper"))
        self._flags = shlex.split(config.getoption("server_flags"))
        if hasattr(config, "workerinput"):
            # At least two, so that the CPU's kernels still split their work.
            threads = max(2, cores_per_worker(config.workerinput["workercount"]))
            self._flags.insert(0, f"--threads={threads}")
        self._shared = None

    def start(self, *flags):
        log_path = self._tmp_path_factory.mktemp("server") / "log"
        return Server(self._device, [*self._flags, *flags], self._wrapper, log_path)

    def finish(self, server, complaint=""):
        status = server.stop()
        if self._wrapper:
            self._config.stash[WRAPPER_LOGS].append(server.log_tail())
        if status != 0 or complaint:
            message = f"{complaint}the server exited with {status}:\n{server.log_tail()}"
            pytest.fail(message, pytrace=False)

    def shared(self):
        """The server and client that tests share, started anew if the last one died."""
        if self._shared is None:
            server = self.start()
            self._shared = server, server.connect()
        return self._shared

    def check_shared(self):
        if not self._shared[0].is_serving():
            self.finish_shared("this test took the server down; ")

    def finish_shared(self, complaint=""):
        shared, self._shared = self._shared, None
        if shared is not None:
            self.finish(shared[0], complaint)


@pytest.fixture(scope="session")
def device(request):
    return request.param


@pytest.fixture(scope="session")
def launcher(pytestconfig, device, tmp_path_factory):
    launcher = Launcher(pytestconfig, device, tmp_path_factory)
    yield launcher
    launcher.finish_shared()


@pytest.fixture
def server(request, launcher):
    """The session's server. A test that kills it fails, and the next test gets a new one."""
    server, _ = launcher.shared()
    request.node.stash.setdefault(USED_SERVERS, []).append(server)
    yield server
    launcher.check_shared()


@pytest.fixture
def client(server, launcher):
    """The session's client of `server`."""
    return launcher.shared()[1]


@pytest.fixture
def start_server(request, launcher):
    """Starts a server of the test's own with extra flags.

    It must exit cleanly after the test, unless the test stopped it and judged the exit itself.
    """

    def start(*flags):
        server = launcher.start(*flags)
        request.node.stash.setdefault(USED_SERVERS, []).append(server)
        request.addfinalizer(lambda: server.stopped or launcher.finish(server))
        return server

    return start


@pytest.fixture
def tokens(tmp_path):
    return Tokens(tmp_path)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def rng(request):
    """Seeded by the test's name and parameters, so each device sees the same numbers."""
    name = request.node.name
    for device in DEVICES:
        name = name.replace(device, "")
    return np.random.default_rng(zlib.crc32(name.encode()))

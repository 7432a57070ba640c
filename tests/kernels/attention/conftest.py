"""Runs a test on each attention kernel of its device."""

import functools

import pytest

from support.attention_kernels import DECODE, GENERAL_KERNELS, HOPPER, PORTABLE, Kernel, case_on


@pytest.fixture(scope="session")
def client_without(launcher):
    """Gives a client of a server on which one kernel is disabled."""
    servers = {}

    @functools.cache
    def connect(name):
        servers[name] = launcher.start(f"--disable_kernels={name}")
        return servers[name].connect()

    yield connect
    for server in servers.values():
        launcher.finish(server)


def is_hopper(client):
    return client.server_info().device.compute_capability == 90


@pytest.fixture
def hopper_client(client):
    if not is_hopper(client):
        pytest.skip("needs sm_90")
    return client


@pytest.fixture
def prefill_client(hopper_client, client_without):
    return client_without(DECODE)


@pytest.fixture
def decode_kernel(hopper_client):
    return Kernel(DECODE, hopper_client)


@pytest.fixture(params=[case_on(name) for name in (DECODE, *GENERAL_KERNELS)])
def kernel(request, client, client_without):
    if request.param in (DECODE, HOPPER):
        request.getfixturevalue("hopper_client")
    ahead = {HOPPER: DECODE, PORTABLE: HOPPER}.get(request.param)
    return Kernel(request.param, client_without(ahead) if ahead and is_hopper(client) else client)

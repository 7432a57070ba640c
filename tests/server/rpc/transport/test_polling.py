"""On a GPU, a call ends only if an RPC thread polls for it. The fake device is like that too."""

import time

import pytest

from support.fake_server import small
from support.wire import floats


@pytest.mark.parametrize("spin_us", [0, 2000])
def test_every_call_is_answered_while_threads_join_leave_and_sleep(fake_server, peer, spin_us):
    server = fake_server("--rpc_threads=4", f"--spin_us={spin_us}")
    clients = [peer(server) for _ in range(4)]
    for burst in [1, 200, 1, 2, 200, 40, 1]:
        calls = [clients[i % 4].start("Execute", small(i)) for i in range(burst)]
        assert [floats(call.result()).item() for call in calls] == [-i for i in range(burst)]
        time.sleep(0.02)


def test_a_call_that_outlasts_the_spinning_is_answered_without_another_event(fake_server, peer):
    server = fake_server()
    server.order("hold")
    call = peer(server).submit(small())
    time.sleep(0.3)
    server.order("flow")
    assert floats(call.result()) == -1

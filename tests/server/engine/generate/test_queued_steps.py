"""Generation on a device that does as the test says. A step is two calls: model and sampler."""

import pytest

from support.counting_model import count, failure_of, save, start, tokens_of
from support.fake_server import failure, small
from support.metrics import MONITORED, metric
from support.wire import floats, wait_until


@pytest.fixture
def held(fake_server, peer, tmp_path):
    """A server whose device holds the first step of a request, the request, and its caller."""
    save(tmp_path / "counter", cache_tokens=16)
    server = fake_server(f"--model_dir={tmp_path / 'counter'}", MONITORED)
    caller = peer(server)
    server.order("hold")
    call = start(caller, [0] * 9, 8)
    server.order("started 0")
    return server, call, caller


def test_the_next_step_is_queued_while_one_runs(held):
    server, call, caller = held
    caller.await_pool(busy=1, queued=3)
    assert metric(server, "generation_steps_total") == 2
    server.order("flow")
    assert tokens_of(call) == count(0, 8)


def test_the_pages_of_a_cancelled_request_serve_the_next_while_its_steps_are_queued(held):
    server, call, caller = held
    successor = start(caller, [5] * 9, 8)
    wait_until(lambda: metric(server, "waiting_requests") == 1)
    call.cancel()
    wait_until(lambda: metric(server, "running_requests") == 0)
    server.order("flow")
    assert tokens_of(successor) == count(5, 8)
    assert next(start(caller, [0] * 9, 1)).usage.cached_tokens == 0


def test_an_ordinary_call_runs_beside_a_step(held):
    server, _, caller = held
    ordinary = caller.submit(small(3))
    server.order("started 1")
    server.order("finish 1")
    assert floats(ordinary.result()) == [-3]


def test_a_lost_device_ends_running_and_waiting_requests(held):
    server, call, caller = held
    waiting = start(caller, [5] * 9, 8)
    wait_until(lambda: metric(server, "waiting_requests") == 1)
    server.order("fail 0")
    for each in (call, waiting):
        assert failure_of(each)[0] == []
        assert failure(each) == ("UNAVAILABLE", "DEVICE_LOST")
    assert server.process.wait() == 1

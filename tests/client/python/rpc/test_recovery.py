"""What the client repeats, and what it reports, when servers are busy, die or come back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import kernelwire as kw
from support.servers import freeze
from support.wire import wait_until

pytestmark = pytest.mark.cpu

X = np.arange(4, dtype=np.float32)
PATIENT = {"retry_timeout": 120}


def negation():
    g = kw.Graph()
    g.output("y", -g.input_like("x", X))
    return g


def kill(server):
    server.process.kill()
    server.stop()


def assert_lost(call):
    with pytest.raises(kw.Error, match="the lease was lost") as failure:
        call()
    assert (failure.value.code.name, failure.value.reason) == ("NOT_FOUND", "LEASE_NOT_FOUND")


def test_only_a_stateless_call_is_repeated_when_its_server_is_killed(start_server):
    server = start_server()
    with kw.Client(server.address, **PATIENT) as client, ThreadPoolExecutor() as pool:
        plan, y = client.compile(negation()), client.allocate([4], "float32")
        freeze(server.process)
        stateless, writing = pool.submit(plan, x=X), pool.submit(plan, x=X, y=y)
        wait_until(writing.running)
        with pytest.raises(kw.Error, match="DEADLINE_EXCEEDED"):  # The other two leave meanwhile.
            plan.run({"x": X}, timeout=1)
        kill(server)
        assert writing.exception().code == grpc.StatusCode.UNAVAILABLE
        assert writing.exception().run_began
        start_server(f"--listen={server.address}")
        assert (stateless.result()["y"] == -X).all()


def test_after_a_restart_all_that_the_lease_held_is_reported_as_lost(start_server):
    server = start_server()
    with kw.Client(server.address, **PATIENT) as client:
        plan, x = client.compile(negation()), client.upload(X)
        bound = plan.bind(x=x)
        kill(server)
        start_server(f"--listen={server.address}")
        for call in (x.numpy, bound, lambda: plan(x=x), lambda: plan.bind(x=x), lambda: x.write(X)):
            assert_lost(call)
        with client.stream() as stream:
            assert_lost(stream.submit(bound).result)

        fresh = client.upload(X)
        assert (plan.bind(x=fresh)()["y"] == -X).all()
        assert_lost(x.numpy)
        x.release()
        fresh.release()
        with pytest.raises(kw.Error) as failure:
            fresh.numpy()
        assert failure.value.reason == "RESIDENT_TENSOR_NOT_FOUND"


def test_an_upload_waits_for_a_server_that_is_down_and_opens_a_new_lease(start_server):
    server = start_server()
    with kw.Client(server.address, **PATIENT) as client, ThreadPoolExecutor() as pool:
        lost = client.lease_id
        kill(server)
        uploaded = pool.submit(client.upload, X)
        start_server(f"--listen={server.address}")
        assert (uploaded.result().numpy() == X).all()
        assert client.lease_id != lost


def test_a_call_that_never_left_the_client_has_not_begun(start_server):
    server = start_server()
    with kw.Client(server.address, retry_timeout=0) as client:
        plan, y = client.compile(negation()), client.allocate([4], "float32")
        kill(server)
        with pytest.raises(kw.Error):  # This one may still find the old connection.
            client.server_info()
        for call in (lambda: plan(x=X, y=y), lambda: y.write(X)):
            with pytest.raises(kw.Error, match="UNAVAILABLE") as failure:
                call()
            assert not failure.value.run_began


def test_a_frozen_server_is_found_out_and_a_slow_call_is_not_cut(start_server, start_proxy):
    frozen, slow, answer = start_server(), start_proxy(start_server()), threading.Event()
    with (
        kw.Client(frozen.address, retry_timeout=0) as client,
        kw.Client(slow.address, retry_timeout=0) as patient,
        ThreadPoolExecutor() as pool,
    ):
        plan, stream, slow_plan = (
            client.compile(negation()),
            client.stream(),
            patient.compile(negation()),
        )
        slow.hold("Execute", answer)
        slow_call = pool.submit(slow_plan, x=X)
        wait_until(lambda: slow.count("Execute"))
        freeze(frozen.process)
        try:
            calls = [pool.submit(plan, x=X), stream.submit(plan, {"x": X})]
            assert [call.exception(60).code.name for call in calls] == ["UNAVAILABLE"] * 2
        finally:
            answer.set()
            kill(frozen)
        assert (slow_call.result()["y"] == -X).all()


@pytest.mark.parametrize("padding", [0, 1000])
@pytest.mark.parametrize("limit", ["max_bound_plans=4", "max_bound_plan_bytes=1"])
def test_a_stream_outlives_the_servers_memory_of_its_graphs(start_server, limit, padding):
    client = start_server("--max_graphs=1", "--plan_cache_entries=1", f"--{limit}").connect()
    plans = []
    for digit in range(40):
        g = kw.Graph("int64", name=" " * padding)
        g.output("y", g.input("x", [1]) * 3 + digit)
        plans.append(client.compile(g))
    cells, expected = [client.allocate([1], "int64") for _ in range(2)], 0
    with client.stream() as stream:
        for _ in range(2):
            futures = [
                stream.submit(plan, {"x": cells[digit % 2], "y": cells[1 - digit % 2]})
                for digit, plan in enumerate(plans)
            ]
            for digit, future in enumerate(futures):
                future.result()
                expected = (expected * 3 + digit) % 2**64
    assert cells[0].numpy().view(np.uint64).item() == expected


def test_a_server_that_never_answered_is_not_waited_for(start_server):
    server = start_server()
    assert server.stop() == 0
    with kw.Client(server.address, retry_timeout=1e9) as client, pytest.raises(kw.Error) as failure:
        client.server_info()
    assert failure.value.code == grpc.StatusCode.UNAVAILABLE


def test_a_stateless_call_moves_to_another_replica_and_then_the_lease(start_server, start_proxy):
    first, second = start_server("--route=first"), start_server("--route=second")
    proxy = start_proxy(first, second)
    with kw.Client(proxy.address, lease_ttl=2, **PATIENT) as client, ThreadPoolExecutor() as pool:
        plan, lost = client.compile(negation()), client.lease_id
        freeze(first.process)
        call = pool.submit(plan, x=X)
        wait_until(lambda: proxy.count("Execute"))
        kill(first)
        assert (call.result()["y"] == -X).all()
        assert ("Execute", False) in proxy.calls

        wait_until(lambda: client.lease_id != lost)
        assert client.allocate([1], "int8").shape == (1,)


def test_calls_that_an_overloaded_server_refuses_all_succeed(start_server, monkeypatch):
    client = start_server("--max_inflight_calls=2").connect(**PATIENT)
    plan, transport, pauses = client.compile(negation()), client._session.transport, []
    sleep = transport.sleep
    monkeypatch.setattr(transport, "sleep", lambda pause: pauses.append(pause) or sleep(pause))
    with ThreadPoolExecutor(16) as pool:
        while not pauses:
            for i, outputs in enumerate(pool.map(lambda i: plan(x=i * X), range(64))):
                assert (outputs["y"] == -i * X).all()


def test_a_stream_that_finds_no_room_says_when_to_try_again(start_server):
    client = start_server("--max_open_streams=1").connect()
    plan = client.compile(negation())
    with client.stream() as held:
        held.submit(plan, {"x": X}).result()
        with client.stream() as second:
            for _ in range(2):  # Whether or not the refusal has come yet.
                with pytest.raises(kw.Error, match="max_open_streams") as refusal:
                    second.submit(plan, {"x": X}).result()
                assert refusal.value.retry_after > 0


@pytest.fixture
def proxy(server, start_proxy):
    return start_proxy(server)


@pytest.fixture
def proxied(proxy):
    with kw.Client(proxy.address, **PATIENT) as client:
        yield client


@pytest.mark.parametrize("code", ["UNAVAILABLE", "INTERNAL"])
def test_a_dropped_call_is_repeated_if_that_changes_nothing(proxy, proxied, code):
    plan, tensor = proxied.compile(negation()), proxied.upload(X)
    for method in ("Execute", "Download"):
        proxy.fail_next(method, code)
    assert (plan(x=X)["y"] == -X).all()
    assert (tensor.numpy() == X).all()

    for method, call in [
        ("Execute", lambda: plan(x=X, y=tensor)),
        ("Upload", lambda: tensor.write(X)),
        ("Allocate", lambda: proxied.allocate([1], "int8")),
    ]:
        proxy.calls.clear()
        proxy.fail_next(method, code)
        with pytest.raises(kw.Error, match="on cue"):
            call()
        assert proxy.count(method) == 1


def test_pushback_is_waited_for_and_any_call_repeated(proxy, proxied, monkeypatch):
    plan, y = proxied.compile(negation()), proxied.allocate([4], "float32")
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(proxied._session.transport, "sleep", sleep)
    for retry_after_ms in (3000, 7000):
        proxy.fail_next("Execute", "RESOURCE_EXHAUSTED", retry_after_ms)
    plan(x=X, y=y)
    assert (y.numpy() == -X).all()
    assert len(pauses) == 2
    assert 3 <= pauses[0] < 7 <= pauses[1]


@pytest.mark.parametrize("retry_after_ms", [None, -1, 61_000])
def test_a_refusal_stands_unless_its_pushback_ends_in_time(proxy, proxied, retry_after_ms):
    plan = proxied.compile(negation())
    proxy.fail_next("Execute", "RESOURCE_EXHAUSTED", retry_after_ms)
    with pytest.raises(kw.Error, match="RESOURCE_EXHAUSTED") as failure:
        plan.run({"x": X}, timeout=60)
    assert failure.value.retry_after == (retry_after_ms and retry_after_ms / 1000)
    assert proxy.count("Execute") == 1


def test_a_stream_goes_to_the_replica_of_tensors_that_come_later(proxy, proxied):
    with proxied.stream():
        wait_until(lambda: proxy.count("ExecuteStream"))
    assert ("ExecuteStream", True) in proxy.calls


def test_a_stream_sends_a_large_graph_once(proxy, proxied):
    g = negation()
    g.proto.name = " " * 1000
    plan = proxied.compile(g)
    with proxied.stream() as stream:
        for _ in range(3):
            assert (stream.submit(plan, {"x": X}).result()["y"] == -X).all()
    assert [request.call.HasField("graph") for request in proxy.streamed] == [True, False, False]


def test_a_stream_repeats_its_last_call_even_while_it_closes(proxy, proxied):
    plan = proxied.compile(negation())
    with proxied.stream() as stream:
        stream.submit(plan, {"x": X}).result()
        proxy.fail_next("ExecuteStream", "RESOURCE_EXHAUSTED", 1)
        future = stream.submit(plan, {"x": 2 * X}, depends_on_previous=True)
    assert (future.result()["y"] == -2 * X).all()
    assert [request.depends_on_previous for request in proxy.streamed] == [False, True, False]


def test_a_stream_never_repeats_a_call_out_of_order(proxy, proxied, monkeypatch):
    plan, both_sent = proxied.compile(negation()), threading.Event()
    answer = proxy._answer
    monkeypatch.setattr(proxy, "_answer", lambda *call: both_sent.wait() and answer(*call))
    proxy.fail_next("ExecuteStream", "RESOURCE_EXHAUSTED", 1)
    with proxied.stream() as stream:
        refused, later = (stream.submit(plan, {"x": X}) for _ in range(2))
        wait_until(lambda: stream._pipeline._sent_count == 2)
        both_sent.set()
    assert refused.exception().retry_after == 0.001
    assert (later.result()["y"] == -X).all()
    assert len(proxy.streamed) == 2


def test_a_large_upload_is_striped_and_a_refused_stripe_repeated(proxy, proxied):
    array = np.arange((25 << 18) + 1, dtype=np.int32)
    proxy.fail_next("Upload", "RESOURCE_EXHAUSTED", 1)
    assert np.array_equal(proxied.upload(array).numpy(), array)
    assert [call for call in proxy.calls if call[0] == "Upload"] == [("Upload", True)] * (3 + 1)


def test_a_failed_upload_leaves_nothing_even_if_its_release_fails_too(start_server, start_proxy):
    proxy = start_proxy(start_server())
    with kw.Client(proxy.address) as client:
        proxy.fail_next("Upload", "UNAVAILABLE")
        proxy.fail_next("Release", "UNAVAILABLE")
        with pytest.raises(kw.Error, match="on cue"):
            client.upload(np.zeros(16 << 20, np.uint8))
        assert client.server_info().memory.resident_tensors == 0

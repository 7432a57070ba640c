"""A device that fails or hangs or fills up, and a server that is told to stop."""

import signal

import pytest

from kernelwire import proto
from support.fake_server import (
    NEGATE,
    NOT_SERVING,
    SERVING,
    failure,
    large_reply,
    product,
    small,
)
from support.wire import floats, wait_until

DEVICE_LOST = ("UNAVAILABLE", "DEVICE_LOST")
SHUTTING_DOWN = ("UNAVAILABLE", "SHUTTING_DOWN")


def watch_health(client):
    statuses = client.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(statuses) == SERVING
    return statuses


def terminate(server, client):
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: client.health() == NOT_SERVING)


@pytest.mark.parametrize("fault", ["fatal error", "hang"])
def test_a_lost_device_fails_every_call_and_ends_the_process(fake_server, peer, fault):
    """Either way, some of the device's work never finishes."""
    watchdog = 2 if fault == "hang" else 0
    server = fake_server(
        "--streams=2", f"--watchdog_seconds={watchdog}", "--lease_grace_seconds=999"
    )
    client = peer(server)
    tensor = client.allocate(client.call("OpenLease").lease_id)
    health = watch_health(client)
    server.order("hold")
    streamed = client.start("ExecuteStream", iter([proto.ExecuteStreamRequest(call=small())]))
    server.order("started 0")
    # One runs, one waits for that one, and one waits for a slot.
    calls = [client.submit(call) for call in (small(into=tensor), small(into=tensor), small())]
    if fault == "fatal error":
        server.order("fail 0")

    assert [failure(call) for call in calls] == [DEVICE_LOST] * 3
    (reply,) = streamed
    assert (reply.error.faults[0].reason, reply.error.run_began) == ("DEVICE_LOST", True)
    assert list(health) == [NOT_SERVING]
    assert client.start("Execute", small()).code().name == "UNAVAILABLE"
    assert server.process.wait() == 1
    assert ("--watchdog_seconds is 2" if fault == "hang" else "illegal memory") in server.log()


def test_the_watchdog_waits_for_a_costly_call_and_for_those_behind_it(fake_server, peer):
    server = fake_server("--watchdog_seconds=1")
    client = peer(server)
    server.order("hold")
    costly, behind = client.submit(product(1024)), client.submit(small())
    client.call("OpenLease", ttl_ms=1500)  # The server's own clock.
    wait_until(lambda: client.info().memory.leases == 0)
    assert client.health() == SERVING
    server.order("finish 1")
    server.order("flow")
    assert floats(behind.result()) == -1
    assert floats(costly.result()) == 1024**3


def test_a_device_that_hangs_during_shutdown_ends_the_process(fake_server, peer):
    server = fake_server("--drain_seconds=1", "--watchdog_seconds=0")
    client = peer(server)
    server.order("hold")
    call = client.submit(small())
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait() == 1
    assert "--drain_seconds" in server.log()
    assert call.code().name == "UNAVAILABLE"


def test_running_out_of_device_memory_fails_only_that_call(fake_server, peer):
    server = fake_server()
    client = peer(server)
    lease = client.call("OpenLease").lease_id
    kept = client.allocate(lease)
    server.order("capacity 0")
    server.order("hold")
    running = client.submit(small(4, into=kept))

    too_much = proto.AllocateRequest(lease_id=lease, data_type=proto.DATA_TYPE_UINT8, dims=[2**26])
    for call in (client.start("Execute", large_reply(2**24)), client.start("Allocate", too_much)):
        assert failure(call) == ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY")
    assert client.info().memory.resident_bytes == 4
    server.order("flow")
    running.result()
    read = [{"name": "x", "resident": {"tensor_id": kept}}]
    assert floats(client.call("Execute", graph=NEGATE, bindings=read)) == 4


def test_on_sigterm_admitted_work_finishes_and_new_work_is_refused(fake_server, peer):
    server = fake_server("--streams=1")
    client = peer(server)
    server.order("hold")
    admitted = [client.submit(small(n)) for n in range(3)]
    terminate(server, client)

    assert client.health("liveness") == SERVING
    assert failure(client.start("Execute", small())) == SHUTTING_DOWN
    assert failure(client.start("Compile", proto.CompileRequest(graph=NEGATE))) == SHUTTING_DOWN
    assert failure(client.start("OpenLease", proto.OpenLeaseRequest())) == SHUTTING_DOWN
    server.order("flow")
    assert [floats(call.result()) for call in admitted] == [0, -1, -2]
    assert server.process.wait() == 0


def test_on_sigterm_a_lease_works_on_and_the_server_exits_when_it_closes(fake_server, peer):
    server = fake_server("--lease_grace_seconds=999")
    client = peer(server)
    lease = client.call("OpenLease").lease_id
    terminate(server, client)

    tensor = client.allocate(lease)
    read = [{"name": "x", "resident": {"tensor_id": tensor}}]
    bound = client.call("Bind", lease_id=lease, graph=NEGATE, bindings=read).bound_plan_id
    client.call("RenewLease", lease_id=lease)
    calls = [small(6, into=tensor), small(), proto.ExecuteRequest(bound_plan_id=bound)]
    requests = (proto.ExecuteStreamRequest(call=call) for call in calls)
    written, stateless, reread = client.start("ExecuteStream", requests)
    assert written.HasField("result")
    assert stateless.error.faults[0].reason == "SHUTTING_DOWN"
    assert floats(reread.result) == 6

    client.call("CloseLease", lease_id=lease)
    assert server.process.wait() == 0


def test_a_lease_that_stays_busy_is_refused_once_its_grace_is_over(fake_server, peer):
    server = fake_server("--lease_grace_seconds=1")
    client = peer(server)
    lease = client.call("OpenLease").lease_id
    server.order("hold")
    admitted = client.submit(small())  # Keeps the server from exiting.
    terminate(server, client)
    bind = proto.BindRequest(lease_id=lease, graph=NEGATE)
    wait_until(lambda: failure(client.start("Bind", bind)) == SHUTTING_DOWN)
    server.order("flow")
    assert floats(admitted.result()) == -1
    assert server.process.wait() == 0

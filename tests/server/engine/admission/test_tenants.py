"""What one tenant holds or does leaves room for another."""

import queue

import pytest

from kernelwire import proto
from support.fake_server import NEGATE, SERVING, failure, product, pushback_ms, small
from support.wire import floats, pointwise, wait_until


@pytest.fixture
def tenants(fake_server, peer, tokens):
    """Starts a server with these flags, and returns it with a peer for each tenant."""

    def start(*flags):
        server = fake_server(*tokens.flags, *flags)
        return server, peer(server, tokens.metadata("alice")), peer(server, tokens.metadata("bob"))

    return start


def take_lease(client, _):
    return client.start("OpenLease", proto.OpenLeaseRequest())


def take_tensor(client, lease):
    request = proto.AllocateRequest(lease_id=lease, data_type=proto.DATA_TYPE_FLOAT32, dims=[25])
    return client.start("Allocate", request)


def take_bound_plan(client, lease):
    return client.start("Bind", proto.BindRequest(lease_id=lease, graph=NEGATE))


@pytest.mark.parametrize(
    ("flag", "take"),
    [
        ("--max_leases=6", take_lease),
        ("--max_resident_tensors=4", take_tensor),
        ("--max_tenant_resident_bytes=200", take_tensor),
        ("--max_bound_plans=4", take_bound_plan),
    ],
)
def test_a_tenant_gets_its_share_and_no_more(tenants, flag, take):
    _, *clients = tenants(flag)
    leases = [client.call("OpenLease").lease_id for client in clients]
    for client, lease in zip(clients, leases, strict=True):
        for _ in range(2):
            take(client, lease).result()
        call = take(client, lease)
        assert failure(call) == ("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED")
        assert flag.replace("=", " is ") in call.details()

    clients[0].call("CloseLease", lease_id=leases[0])
    lease = clients[0].call("OpenLease").lease_id
    assert take is take_lease or take(clients[0], lease).result()


def test_by_default_a_tenant_gets_its_share_of_the_resident_bytes(tenants):
    _, alice, bob = tenants("--max_resident_bytes=200")
    lease = alice.call("OpenLease").lease_id
    take_tensor(alice, lease).result()
    assert "--max_tenant_resident_bytes is 100" in take_tensor(alice, lease).details()
    take_tensor(bob, bob.call("OpenLease").lease_id).result()


def test_each_tenant_is_shown_its_own_resident_bytes(tenants):
    _, alice, bob = tenants()
    alice.allocate(alice.call("OpenLease").lease_id, 100)
    bob.allocate(bob.call("OpenLease").lease_id, 10)
    assert alice.info().memory.tenant_resident_bytes == 400
    assert bob.info().memory.tenant_resident_bytes == 40
    assert bob.info().memory.resident_bytes == 440


def test_a_tenant_cannot_take_every_stream(tenants):
    _, alice, bob = tenants("--max_open_streams=2")
    call = proto.ExecuteStreamRequest(call=small())
    calls = queue.SimpleQueue()
    calls.put(call)
    held = alice.start("ExecuteStream", iter(calls.get, None))
    assert floats(next(held).result) == -1

    second = alice.start("Download", proto.DownloadRequest())
    assert failure(second) == ("RESOURCE_EXHAUSTED", "OVERLOADED")
    assert "grpc-retry-pushback-ms" in dict(second.trailing_metadata())
    assert "--max_open_streams is 2 and --tenant_share_percent is 50" in second.details()
    assert len(list(bob.start("ExecuteStream", iter([call])))) == 1
    calls.put(None)
    assert list(held) == []
    assert len(list(alice.start("ExecuteStream", iter([call])))) == 1


def test_strangers_share_one_tenants_health_watches(tenants, peer, tokens):
    server, alice, _ = tenants("--max_open_streams=2")
    watch = peer(server).channel.unary_stream("/grpc.health.v1.Health/Watch")
    held = [watch(b""), watch(b"", metadata=tokens.metadata("alice"))]
    assert [next(each) for each in held] == [SERVING] * 2
    assert failure(watch(b"")) == ("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED")
    assert peer(server).health() == SERVING
    (reply,) = alice.start("ExecuteStream", iter([proto.ExecuteStreamRequest(call=small())]))
    assert floats(reply.result) == -1


def test_a_tenant_cannot_take_every_place_in_the_queue(tenants):
    server, alice, bob = tenants("--max_inflight_calls=4", "--streams=1")
    server.order("hold")
    admitted = [alice.submit(small()), alice.submit(small())]
    call = alice.start("Execute", small())
    assert failure(call) == ("RESOURCE_EXHAUSTED", "OVERLOADED")
    assert pushback_ms(call) > 0
    admitted += [bob.submit(small()), bob.submit(small())]
    server.order("flow")
    assert [floats(call.result()) for call in admitted] == [-1] * 4


def test_a_newcomer_goes_ahead_of_another_tenants_backlog(tenants):
    server, alice, bob = tenants("--streams=1")
    server.order("hold")
    backlog = [alice.submit(small()) for _ in range(4)]
    newcomer = bob.submit(small(7))
    server.order("finish 0")
    server.order("finish 0")
    assert floats(newcomer.result()) == -7
    assert not any(call.done() for call in backlog[1:])


def test_turns_are_by_cost_so_many_small_calls_pass_for_one_long(tenants):
    server, alice, bob = tenants("--streams=1")
    server.order("hold")
    first, second = alice.submit(product()), alice.submit(product())
    others = [bob.submit(small()) for _ in range(5)]
    for _ in range(6):
        server.order("finish 0")
    assert floats(first.result()) == 512**3
    assert [floats(call.result()) for call in others] == [-1] * 5
    assert not second.done()


def test_small_calls_health_and_renewals_are_answered_beside_long_calls(tenants):
    server, alice, bob = tenants("--streams=4")
    lease = bob.call("OpenLease").lease_id
    server.order("hold")
    long_calls = [alice.submit(product()) for _ in range(6)]
    bob.await_pool(busy=2, queued=4)
    server.order("started 1")  # A call has its slot before its work reaches the device.

    assert bob.health() == SERVING
    assert bob.call("RenewLease", lease_id=lease).ttl_ms > 0
    for client in (bob, alice):
        call = client.submit(small(5))
        server.order("finish 2")
        assert floats(call.result()) == -5
    assert not any(call.done() for call in long_calls)


def test_a_flood_of_graphs_makes_only_its_own_tenant_forget(tenants):
    _, alice, bob = tenants("--max_graphs=4")
    by_id = small()
    by_id.graph_id = bob.call("Compile", graph=NEGATE).graph_id
    for size in range(2, 12):
        alice.call("Compile", graph=pointwise("NEG", [{"dims": [size]}, {}]))
    assert floats(bob.start("Execute", by_id).result()) == -1


def test_a_cache_hit_tells_nothing_about_another_tenant(tenants):
    _, alice, bob = tenants()
    hits = [client.call("Compile", graph=NEGATE).cache_hit for client in (alice, bob, alice, bob)]
    assert hits == [False, False, True, True]


def test_requests_that_never_arrive_take_only_their_tenants_places(tenants, tokens):
    _, alice, bob = tenants("--max_inflight_calls=2")
    never = queue.SimpleQueue()
    execute = alice.channel.stream_unary(f"/{proto.KernelService.full_name}/Execute")
    stalled = [
        execute.future(iter(never.get, None), metadata=tokens.metadata("alice")) for _ in range(2)
    ]
    wait_until(lambda: any(call.done() for call in stalled))
    assert [failure(call)[1] for call in stalled if call.done()] == ["OVERLOADED"]
    assert floats(bob.start("Execute", small()).result()) == -1
    for _ in stalled:
        never.put(None)


def test_unread_replies_beyond_a_tenants_share_leave_another_its_own(tenants, peer, tokens):
    """Reflection is not admitted, and repeats each question in its answer."""
    server, alice, bob = tenants(f"--max_inflight_bytes={1 << 20}")
    stalled = peer(server, options=[("grpc.http2.bdp_probe", 0)])
    ask = stalled.channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    question = proto.RenewLeaseRequest(lease_id="?" * 200_000).SerializeToString()  # Its host.
    streams = [ask(iter([question]), metadata=tokens.metadata("alice")) for _ in range(8)]
    wait_until(lambda: bob.info().memory.inflight_bytes > 1 << 20)
    assert failure(alice.start("Execute", small())) == ("RESOURCE_EXHAUSTED", "OVERLOADED")
    assert floats(bob.start("Execute", small()).result()) == -1
    for stream in streams:
        stream.cancel()
    wait_until(lambda: bob.info().memory.inflight_bytes == 0)

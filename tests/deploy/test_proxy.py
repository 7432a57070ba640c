"""kubernetes/proxy.conf in the real nginx, in front of three replicas with TLS and tokens."""

import contextlib
import hashlib
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import kernelwire as kw
from deploy.cluster import DOMAIN, NAME, Cluster
from kernelwire import proto
from support.checkout import needs_checkout
from support.wire import wait_until

pytestmark = needs_checkout

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def route_of(address):
    return hashlib.md5(address.encode()).hexdigest()


@pytest.fixture
def cluster(tmp_path, certificates, tokens):
    (tmp_path / "cluster").mkdir()
    with Cluster(tmp_path / "cluster", certificates.authority, tokens) as cluster:
        for _ in range(3):
            cluster.add_replica("--lease_grace_seconds=300")
        yield cluster


@pytest.fixture
def connect(cluster, certificates, tokens):
    """Makes clients of the proxy, which do not retry unless they are asked to."""
    address = cluster.start_proxy()
    tls = kw.Tls(ca_file=certificates.ca, server_name=NAME)

    def connect(**options):
        options = {"tls": tls, "token": tokens["alice"], "retry_timeout": 0, **options}
        return cluster.enter_context(kw.Client(address, **options))

    await_spread(connect(), cluster.replicas)
    await_route(connect, cluster.replicas[0])
    return connect


def answering_route(client):
    """Which replica answers a call that `client` sends. The lease does not become the client's."""
    return client.rpc.OpenLease(proto.OpenLeaseRequest(ttl_ms=1)).route


def answering_routes(client, calls):
    """None if a call fails, as it may while the proxy catches up with DNS."""
    with contextlib.suppress(kw.Error):
        return {answering_route(client) for _ in range(calls)}


def await_spread(client, replicas):
    """Waits until calls without a route go to all of `replicas`, and to no other."""
    routes = {route_of(replica.address) for replica in replicas}
    wait_until(lambda: answering_routes(client, 8 * len(replicas)) == routes)


def await_route(connect, replica):
    """In a cluster, the readiness probe's initial delay stands for this wait."""
    route = route_of(replica.address)
    client = connect(metadata=[("kernelwire-route", route)])
    wait_until(lambda: answering_routes(client, 8) == {route})


class Holder:
    """A client with a tensor on whichever replica the proxy gave its lease."""

    def __init__(self, client):
        self.client = client
        self.weights = client.upload(X.T)
        self.route = answering_route(client)
        self.check()

    def check(self):
        for _ in range(5):
            np.testing.assert_array_equal(self.client.matmul(X, self.weights), X @ X.T)


def hold_a_lease_on_each(replicas, connect):
    holders = {}
    while len(holders) < len(replicas):
        holder = Holder(connect())
        if holders.setdefault(holder.route, holder) is not holder:
            holder.client.close()
    return [holders[route_of(replica.address)] for replica in replicas]


class Load:
    """Threads of stateless calls. Leaving the block raises the first failure."""

    def __init__(self, clients):
        self._stop = threading.Event()
        self._counts = [0] * len(clients)
        self._pool = ThreadPoolExecutor(len(clients))
        self._runs = [self._pool.submit(self._call, *each) for each in enumerate(clients)]

    def _call(self, index, client):
        while not self._stop.is_set():
            x = X + self._counts[index] % 100
            np.testing.assert_array_equal(client.matmul(x, X.T), x @ X.T)
            self._counts[index] += 1

    def await_calls(self):
        goal = max(self._counts) + 20
        wait_until(lambda: min(self._counts) >= goal or any(run.done() for run in self._runs))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop.set()
        for run in self._runs:
            run.result()


def test_a_replica_dies_under_load_and_a_fourth_joins(cluster, connect):
    victim, *survivors = cluster.replicas
    lost, *holders = hold_a_lease_on_each(cluster.replicas, connect)
    clients = [connect(retry_timeout=60) for _ in range(4)]
    # Some of them have a lease on the victim, so their stateless calls carry its route too.
    leased = hold_a_lease_on_each(cluster.replicas, lambda: connect(retry_timeout=60))
    with Load([*clients, *(holder.client for holder in leased)]) as load:
        load.await_calls()
        victim.process.kill()
        victim.process.wait()
        load.await_calls()  # DNS still lists it.
        for holder in holders:
            holder.check()
        with pytest.raises(kw.Error) as refusal:
            lost.check()
        assert refusal.value.code == grpc.StatusCode.UNAVAILABLE

        cluster.delete(victim)
        fourth = cluster.add_replica()
        await_route(connect, fourth)
        load.await_calls()
    await_spread(connect(), [*survivors, fourth])
    for holder in holders:
        holder.check()

    def is_told():
        with pytest.raises(kw.Error) as refusal:
            lost.check()
        return refusal.value.reason == "LEASE_NOT_FOUND"

    wait_until(is_told)
    for holder in [Holder(lost.client), *hold_a_lease_on_each([*survivors, fourth], connect)]:
        holder.check()


def test_a_client_that_never_retries_is_steered_past_a_dead_replica(cluster, connect):
    client = connect()
    victim, *survivors = cluster.replicas
    victim.process.kill()
    victim.process.wait()
    routes = {answering_route(client) for _ in range(30)}
    assert routes == {route_of(replica.address) for replica in survivors}


def test_a_lease_reaches_its_replica_while_that_drains(cluster, connect):
    leaving, *staying = cluster.replicas
    holder, *_ = hold_a_lease_on_each(cluster.replicas, connect)
    cluster.mark_unready(leaving)
    await_spread(connect(), staying)
    with Load([connect(), connect()]) as load:
        leaving.process.terminate()
        wait_until(lambda: "open leases" in leaving.log())
        holder.check()
        load.await_calls()
        holder.client.close()
        assert leaving.process.wait() == 0
        load.await_calls()


def test_a_route_cannot_lead_anywhere_else(cluster, connect):
    routes = {route_of(replica.address) for replica in cluster.replicas}
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        address = f"127.0.0.1:{bystander.getsockname()[1]}"
        for route in [
            address,
            route_of(address),
            f"grpcs://{address}/",
            "other.invalid",
            "x" * 999,
        ]:
            assert answering_route(connect(metadata=[("kernelwire-route", route)])) in routes
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert cluster.dns.questions == {f"kernelwire-ready.{DOMAIN}", f"kernelwire-all.{DOMAIN}"}


def test_a_silent_client_is_dropped_and_one_that_pings_may_idle(cluster, certificates, tokens):
    address = cluster.start_proxy({"proxy_timeout 3m": "proxy_timeout 8s"})
    trust = grpc.ssl_channel_credentials(certificates.ca.read_bytes())
    requests = [queue.SimpleQueue(), queue.SimpleQueue()]

    def open_stream(pending, *options):
        options = [("grpc.ssl_target_name_override", NAME), ("grpc.http2.bdp_probe", 0), *options]
        channel = cluster.enter_context(grpc.secure_channel(address, trust, options))
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        wait_until(lambda: check.future(b"").code() == grpc.StatusCode.OK)
        start = channel.stream_stream("/kernelwire.v1.KernelService/ExecuteStream")
        stream = start(iter(pending.get, None), metadata=tokens.metadata("alice"))
        cluster.callback(pending.put, None)
        pending.put(b"")
        assert next(stream)
        return stream

    pings = ("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)
    pinging, silent = open_stream(requests[0], *pings), open_stream(requests[1])
    assert silent.code() == grpc.StatusCode.UNAVAILABLE
    requests[0].put(b"")
    assert next(pinging)


def test_tokens_errors_streams_and_large_tensors_pass_through(connect, tokens, rng):
    assert connect(token=tokens["bob"]).server_info().tenant == "bob"
    with pytest.raises(kw.Error) as refusal:
        connect(token="not-one-of-the-tokens").server_info()
    assert refusal.value.code == grpc.StatusCode.UNAUTHENTICATED

    client = connect()
    with pytest.raises(kw.Error) as refusal:
        client.rpc.Compile(proto.CompileRequest(graph={"nodes": [{}] * 500}))
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.faults

    large = rng.random(5 << 20, np.float32)  # Enough to be split over connections.
    np.testing.assert_array_equal(client.upload(large).numpy(), large)

    g = kw.Graph()
    g.output("y", g.input("x", X.shape) + 1)
    plan, x = client.compile(g), X
    with client.stream() as stream:
        for _ in range(3):
            x = stream.submit(plan, {"x": x}).result()["y"]
    np.testing.assert_array_equal(x, X + 3)

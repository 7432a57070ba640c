"""Valid calls that would run for hours on the CPU."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from support.fake_server import Peer, small
from support.wire import inline, wait_until

pytestmark = pytest.mark.cpu


def sample(g, one):
    logits = g.broadcast(one, [1, 2**31 - 1])
    return g.sample(logits, temperature=1.0, top_k=2**30, top_p=0.5)


def many_rows(g, one):
    return g.reduce("sum", g.broadcast(one, [2**12, 2**30]), [1])


def long_product(g, one):
    return g.broadcast(one, [1, 2**42]) @ g.broadcast(one, [2**42, 1])


def many_keys(g, one):
    q, k = (g.broadcast(one, [1, length, 1, 2**12]) for length in (1, 2**28))
    return g.attention(q, k, k)


def request_for(formula):
    g = kw.Graph("float32")
    g.output("y", formula(g, g.input("one", [1, 1])))
    return proto.ExecuteRequest(graph=g.proto, bindings=[inline("one", [[1]])])


@pytest.mark.parametrize("formula", [sample, many_rows, long_product, many_keys])
@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_an_abandoned_call_stops_and_frees_its_slot(start_server, formula, ending):
    peer = Peer(start_server("--streams=1"))
    call = peer.submit(request_for(formula), timeout=0.5 if ending == "deadline" else None)
    if ending == "cancel":
        peer.await_pool(busy=1)
        call.cancel()
    assert call.code() == (
        grpc.StatusCode.CANCELLED if ending == "cancel" else grpc.StatusCode.DEADLINE_EXCEEDED
    )
    (output,) = peer.start("Execute", small(3)).result().outputs
    assert np.frombuffer(output.data.raw, np.float32) == -3


def test_the_watchdog_never_takes_a_long_call_for_a_hung_cpu(start_server):
    server = start_server("--watchdog_seconds=1")
    peer = Peer(server)
    call = peer.submit(request_for(sample))
    peer.call("OpenLease", ttl_ms=2000)  # The server's own clock.
    wait_until(lambda: peer.info().memory.leases == 0)
    assert server.is_serving()
    assert call.cancel()

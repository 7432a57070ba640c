"""The asyncio client. It shares its logic with the blocking one, whose tests cover that."""

import asyncio
import inspect
import signal

import grpc
import numpy as np
import pytest

import kernelwire as kw
from support.servers import freeze

pytestmark = pytest.mark.cpu

X = np.arange(12, dtype=np.float32).reshape(3, 4)
W = np.arange(8, dtype=np.float32).reshape(4, 2) - 3


def product_graph():
    g = kw.Graph()
    g.output("y", g.input("x", [g.dim("rows", 8), 4]) @ g.input("w", [4, 2]))
    return g


def run(address, body, **options):
    async def main():
        async with kw.aio.Client(address, **options) as client:
            await body(client)

    asyncio.run(main())


@pytest.mark.parametrize("name", kw.aio.__all__)
def test_it_mirrors_the_blocking_client(name):
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {n: list(inspect.signature(f).parameters) for n, f in found if n[0] != "_"}

    assert methods(getattr(kw.aio, name)) == methods(getattr(kw, name))


def test_plans_tensors_and_single_ops(server):
    async def body(client):
        plan = await client.compile(product_graph())
        assert (await plan.explain(rows=1)).kernels
        async with await client.upload(W.T) as w, await plan.bind(w=w.T) as bound:
            assert ((await bound(x=X))["y"] == X @ W).all()
            assert (await client.matmul(X, w.T) == X @ W).all()
            y = await client.allocate([3, 2], "float32")
            await y[0].write(w[:, 0])
            assert (await y.numpy())[0].tolist() == W[0].tolist()
            assert (await bound.run({"x": X, "y": y}, return_timings=True)).timings.device_ns > 0
            assert (await y.numpy() == X @ W).all()
        q = X.reshape(1, 1, 3, 4)
        assert (await client.attention(q, q, q) == q).all()
        with pytest.raises(kw.Error) as failure:
            await plan(x=X, w=X)
        assert failure.value.reason == "SHAPE_MISMATCH"

    run(server.address, body)


def test_tasks_share_one_lease_which_is_renewed_and_closed(start_server):
    server = start_server()

    async def body(client):
        tensors = await asyncio.gather(*(client.upload([i]) for i in range(16)))
        assert (await client.server_info()).memory.leases == 1
        await asyncio.sleep(6)
        assert [(await tensor.numpy()).item() for tensor in tensors] == list(range(16))

    run(server.address, body, lease_ttl=5)  # It outlasts a stall of 3 s.
    assert server.connect().server_info().memory.leases == 0


def test_a_stream_answers_in_order_and_outlives_failed_and_abandoned_calls(server):
    async def body(client):
        bound = await (await client.compile(product_graph())).bind(w=W)
        async with await client.stream() as stream:
            bad = await stream.submit(bound, {})
            (await stream.submit(bound, {"x": X})).cancel()
            futures = [await stream.submit(bound, {"x": i * X}) for i in range(20)]
        assert bad.exception().code == grpc.StatusCode.INVALID_ARGUMENT
        assert all((f.result()["y"] == i * X @ W).all() for i, f in enumerate(futures))

    run(server.address, body)


def test_the_loop_goes_on_while_calls_wait_and_they_survive_a_restart(start_server):
    server = start_server()

    async def body(client):
        plan, w = await client.compile(product_graph()), await client.upload(W)
        stream = await client.stream()
        freeze(server.process)
        call = asyncio.create_task(plan(x=X, w=W))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(plan(x=X, w=W), 0.1)
        streamed = await stream.submit(plan, {"x": X, "w": W})
        await stream.cancel()
        assert streamed.exception().code == grpc.StatusCode.CANCELLED

        server.process.kill()
        server.stop()
        start_server(f"--listen={server.address}")
        assert ((await call)["y"] == X @ W).all()
        with pytest.raises(kw.Error, match="the lease was lost"):
            await w.numpy()

    run(server.address, body, retry_timeout=120)


def test_closing_the_client_fails_its_calls_and_cancels_no_task(start_server):
    server = start_server()

    async def body(client):
        plan = await client.compile(product_graph())
        freeze(server.process)
        try:
            kept, cancelled = (asyncio.create_task(plan(x=X, w=W)) for _ in range(2))
            await asyncio.sleep(0)  # Both are in their RPCs now.
            cancelled.cancel()
            await client.close()
            await asyncio.wait([kept, cancelled])
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert "the client is closed" in kept.exception().message
        assert cancelled.cancelled()

    run(server.address, body)


def test_pushback_is_honoured(server, start_proxy):
    proxy = start_proxy(server)

    async def body(client):
        plan = await client.compile(product_graph())
        for method in ("Upload", "Execute", "ExecuteStream"):
            proxy.fail_next(method, "RESOURCE_EXHAUSTED", 1)
        values = {"x": X, "w": await client.upload(W)}
        assert ((await plan(values))["y"] == X @ W).all()
        async with await client.stream() as stream:
            assert ((await (await stream.submit(plan, values)))["y"] == X @ W).all()

    run(proxy.address, body)
    assert (proxy.count("Upload"), proxy.count("Execute"), len(proxy.streamed)) == (2, 2, 2)


def test_a_large_upload_arrives_whole_or_not_at_all(start_server, start_proxy):
    proxy = start_proxy(start_server())
    array = np.arange((17 << 18) + 1, dtype=np.int32)

    async def body(client):
        async with await client.upload(array) as tensor:
            assert np.array_equal(await tensor.numpy(), array)
        proxy.calls.clear()
        for _ in range(2):
            proxy.fail_next("Upload", "RESOURCE_EXHAUSTED", 1000)
        upload = asyncio.create_task(client.upload(array))
        while not proxy.count("Upload"):
            await asyncio.sleep(0.001)
        upload.cancel()
        with pytest.raises(asyncio.CancelledError):
            await upload
        assert (await client.server_info()).memory.resident_tensors == 0

    run(proxy.address, body)

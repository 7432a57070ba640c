"""A thread sees its own work in order, even when the network would reorder it."""

import asyncio
import threading

import numpy as np
import pytest

import kernelwire as kw

pytestmark = pytest.mark.cpu

X = np.arange(4, dtype=np.float32)


def negation():
    g = kw.Graph()
    g.output("y", -g.input_like("x", X))
    return g


@pytest.fixture
def proxy(server, start_proxy):
    return start_proxy(server)


@pytest.fixture
def proxied(proxy):
    with kw.Client(proxy.address) as client:
        yield client


def delay(proxy, method):
    """Gives whatever is not ordered behind the method's calls the time to overtake them."""
    passed = threading.Event()
    proxy.hold(method, passed)
    threading.Timer(0.2, passed.set).start()


@pytest.mark.parametrize("reader", ["numpy", "call", "bound", "stream"])
def test_a_read_sees_the_streamed_write_before_it(proxy, proxied, reader):
    plan, y = proxied.compile(negation()), proxied.allocate([4], "float32")
    bound = plan.bind(x=y)
    with proxied.stream() as stream, proxied.stream() as other:
        read = {
            "numpy": lambda: -y.numpy(),
            "call": lambda: plan(x=y)["y"],
            "bound": lambda: bound()["y"],
            "stream": lambda: other.submit(bound).result()["y"],
        }[reader]
        delay(proxy, "ExecuteStream")
        stream.submit(plan, {"x": X, "y": y})
        assert read().tolist() == X.tolist()


@pytest.mark.parametrize("writer", ["write", "call", "release", "release the plan"])
def test_a_streamed_read_sees_no_later_write(proxy, proxied, writer):
    plan, x = proxied.compile(negation()), proxied.upload(X)
    bound = plan.bind(x=x)
    with proxied.stream() as stream:
        delay(proxy, "ExecuteStream")
        future = stream.submit(bound)
        {
            "write": lambda: x[1:].write([7, 7, 7]),
            "call": lambda: plan(x=X + 1, y=x),
            "release": x.release,
            "release the plan": bound.release,
        }[writer]()
        assert future.result()["y"].tolist() == (-X).tolist()


def test_an_append_to_a_cache_counts_as_a_write(proxy, proxied):
    g = kw.Graph()
    appended = g.cache_append(g.input("cache", [1, 1, 1, 4]), g.input("row", [1, 1, 1, 4]), 0)
    g.output("y", -appended)
    plan, cache = proxied.compile(g), proxied.allocate([1, 1, 1, 4], "float32")
    with proxied.stream() as stream:
        delay(proxy, "ExecuteStream")
        stream.submit(plan, {"cache": cache, "row": X.reshape(1, 1, 1, 4)})
        assert cache.numpy().ravel().tolist() == X.tolist()


def test_reads_and_other_tensors_do_not_wait(proxy, proxied):
    plan, x, other = proxied.compile(negation()), proxied.upload(X), proxied.upload(X)
    passed = threading.Event()
    proxy.hold("ExecuteStream", passed)
    with proxied.stream() as stream:
        future = stream.submit(plan, {"x": x})
        plan(x=x, y=other)
        assert (x.numpy() == -other.numpy()).all()
        assert not future.done()
        passed.set()


def test_a_callback_may_use_its_stream_and_its_tensors(proxy, proxied):
    plan, y, seen = proxied.compile(negation()), proxied.allocate([4], "float32"), []
    stream, passed, ended = proxied.stream(), threading.Event(), threading.Event()

    def go_on(_):
        seen.append(y.numpy().tolist())
        stream.submit(plan, {"x": X + 1, "y": y})
        seen.append(y.numpy().tolist())
        stream.close()
        ended.set()

    proxy.hold("ExecuteStream", passed)
    stream.submit(plan, {"x": X, "y": y}).add_done_callback(go_on)
    passed.set()
    assert ended.wait(30)
    assert seen == [(-X).tolist(), (-X - 1).tolist()]


def test_closing_waits_for_callbacks_which_keep_their_order(proxy, proxied, caplog):
    plan, passed, seen = proxied.compile(negation()), threading.Event(), []
    proxy.hold("ExecuteStream", passed)
    with proxied.stream() as stream:
        futures = [stream.submit(plan, {"x": X}) for _ in range(3)]
        futures[0].add_done_callback(lambda _: proxied.upload(futures[-1].result()["missing"]))
        for future in futures:
            future.add_done_callback(seen.append)
        passed.set()
    assert seen == futures
    assert "KeyError" in caplog.text


def test_asyncio_keeps_the_order_too(proxy):
    async def main():
        async with kw.aio.Client(proxy.address) as client, await client.stream() as stream:
            plan, y = await client.compile(negation()), await client.allocate([4], "float32")
            delay(proxy, "ExecuteStream")
            (await stream.submit(plan, {"x": X, "y": y})).cancel()
            return await y.numpy()

    assert asyncio.run(main()).tolist() == (-X).tolist()


@pytest.mark.parametrize("size", [4, 4 << 20])
def test_a_cancelled_write_never_lands_on_a_later_result(proxy, size):
    g = kw.Graph()
    g.output("y", g.broadcast(g.scalar("value"), [size]))
    passed = threading.Event()
    proxy.hold("Upload", passed)

    async def main():
        async with kw.aio.Client(proxy.address) as client:
            fill, y = await client.compile(g), await client.allocate([size], "float32")
            write = asyncio.create_task(y.write(np.ones(size, np.float32)))
            while not proxy.count("Upload"):
                await asyncio.sleep(0.001)
            write.cancel()
            await asyncio.wait([write])
            later = asyncio.create_task(fill(value=2, y=y))
            await asyncio.wait([later], timeout=0.2)
            has_overtaken = later.done()
            passed.set()
            await later
            assert not has_overtaken
            assert (await y.numpy() == 2).all()

    asyncio.run(main())

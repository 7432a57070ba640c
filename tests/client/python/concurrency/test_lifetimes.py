"""Nothing stays on the server, and nothing hangs, however a program leaves off."""

import asyncio
import gc
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import kernelwire as kw
from support.wire import wait_until

pytestmark = pytest.mark.cpu

X = np.arange(4, dtype=np.float32)
PRELUDE = """
import asyncio, multiprocessing, os, signal, sys
import numpy as np
import kernelwire as kw

address, X, g = sys.argv[1], np.arange(4, dtype=np.float32), kw.Graph()
g.output("y", -g.input_like("x", X))
"""


def run_program(server, source):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source), server.address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr


def negation():
    g = kw.Graph()
    g.output("y", -g.input_like("x", X))
    return g


@pytest.fixture
def own_server(start_server):
    return start_server()


@pytest.fixture
def memory(own_server):
    observer = own_server.connect()
    return lambda: observer.server_info().memory


ENDINGS = {
    "blocking": "client = kw.Client(address); x = client.upload(X); stream = client.stream()",
    "dropped": "kw.Client(address).upload(X)",
    "asyncio": "client = kw.aio.Client(address); x = asyncio.run(client.upload(X))",
    "worker": """
        def work():
            global x
            x = kw.Client(address).upload(X)

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_that_ends_without_close_leaves_nothing(own_server, memory, ending):
    run_program(own_server, ENDINGS[ending])
    assert (memory().leases, memory().resident_tensors) == (0, 0)


def test_a_dropped_stream_finishes_its_calls_and_leaves_nothing(own_server, memory):
    before = set(threading.enumerate())
    client = kw.Client(own_server.address, lease_ttl=3600)
    future = client.stream().submit(client.compile(negation()), {"x": client.upload(X)})
    del client
    assert future.result()["y"].tolist() == (-X).tolist()
    wait_until(lambda: memory().leases == 0 and set(threading.enumerate()) <= before)


def test_a_deleted_tensor_makes_room_for_the_next(start_server):
    client = start_server(f"--max_resident_bytes={3 << 20}").connect()
    g = kw.Graph("int8")
    g.output("y", g.input("x", [2 << 20])[:1])
    plan = client.compile(g)
    gc.disable()
    try:
        with client.stream() as stream:
            for _ in range(20):
                tensor = client.allocate([2 << 20], "int8")
                tensor[:1].write([1])
                assert stream.submit(plan, {"x": tensor}).result()["y"] == tensor[0].numpy() == 1
                del tensor
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["Allocate", "Upload", "Execute"])
def test_what_lacks_room_waits_for_the_calls_that_hold_it(start_server, start_proxy, method):
    proxy = start_proxy(start_server(f"--max_memory_bytes={96 << 20}"))
    g, large = kw.Graph("int8"), kw.Graph()
    g.output("y", g.input("x", [90 << 20])[:1])
    rows = large.broadcast(large.input_like("x", X), [1 << 19, 4]).reshape(512, -1)
    large.output("y", large.reduce("max", large.softmax(rows)))
    with kw.Client(proxy.address) as client, client.stream() as stream:
        needs_room = {
            "Allocate": lambda: client.allocate([8 << 20], "int8"),
            "Upload": lambda: client.upload(np.ones(8 << 20, np.int8)),
            "Execute": lambda: client.compile(large)(x=X),
        }[method]
        passed = threading.Event()
        proxy.hold("ExecuteStream", passed)
        future = stream.submit(client.compile(g), {"x": client.allocate([90 << 20], "int8")})
        before = proxy.count(method)
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(needs_room)
            wait_until(lambda: proxy.count(method) > before)
            assert not wait([result], timeout=0.2).done
            passed.set()
            result.result()
        assert future.result()["y"].shape == (1,)


def test_a_streamed_call_is_sent_after_the_releases_before_it(own_server, start_proxy):
    proxy, passed = start_proxy(own_server), threading.Event()
    with kw.Client(proxy.address) as client, client.stream() as stream:
        plan = client.compile(negation())
        proxy.hold("Release", passed)
        client.upload(X)
        threading.Timer(0.2, passed.set).start()
        stream.submit(plan, {"x": X})
        assert passed.is_set()


def test_a_deleted_tensor_is_freed_without_another_call(own_server, memory):
    client = own_server.connect(lease_ttl=3600)
    client.upload(X)
    wait_until(lambda: memory().resident_tensors == 0)


@pytest.mark.parametrize("method", ["Allocate", "Upload"])
def test_what_is_made_after_its_caller_left_is_freed(own_server, memory, start_proxy, method):
    proxy, passed = start_proxy(own_server), threading.Event()
    proxy.hold_replies(method, passed)

    def make(client):
        return client.upload(X) if method == "Upload" else client.allocate([4], "int8")

    async def main():
        async with kw.aio.Client(proxy.address) as client:
            task = asyncio.create_task(make(client))
            await asyncio.to_thread(wait_until, lambda: memory().resident_tensors == 1)
            task.cancel()
            with kw.Client(proxy.address, timeout=3) as hasty:
                with pytest.raises(kw.Error, match="DEADLINE_EXCEEDED") as kept_traceback:
                    make(hasty)
                assert memory().resident_tensors == 2
                passed.set()
                await asyncio.to_thread(wait_until, lambda: memory().resident_tensors == 0)
                assert kept_traceback.value.run_began

    asyncio.run(main())


def test_a_failed_call_frees_its_uploaded_inputs(start_server):
    client = start_server(f"--max_message_bytes={2**17}").connect()
    with pytest.raises(kw.Error) as kept_traceback:
        client.compile(negation())(x=np.zeros(2**17, np.float32))
    assert client.server_info().memory.resident_tensors == 0
    assert kept_traceback.value.reason == "SHAPE_MISMATCH"


def test_a_blocked_event_loop_keeps_its_lease(server):
    async def main():
        async with kw.aio.Client(server.address, lease_ttl=5) as client:
            tensor = await client.upload([1, 2])
            time.sleep(6)
            return await tensor.numpy()

    assert asyncio.run(main()).tolist() == [1, 2]


def test_a_forked_child_is_told_why_and_its_parent_goes_on(own_server):
    run_program(
        own_server,
        """
        client = kw.Client(address)
        plan, x, stream = client.compile(g), client.upload(X), client.stream()
        for _ in range(3):
            future = stream.submit(plan, {"x": x})
            if (child := os.fork()) == 0:
                calls = [x.numpy, lambda: plan(x=X), lambda: stream.submit(plan, {"x": X})]
                calls += [kw.Client(address).server_info]
                calls += [lambda: asyncio.run(kw.aio.Client(address).upload(X))]
                for call in calls:
                    try:
                        call()
                    except kw.Error as error:
                        assert error.reason == "FORKED" and "spawn" in error.message
                    else:
                        sys.exit("a call went through")
                stream.close(), x.release(), client.close()
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert (future.result()["y"] == -x.numpy()).all()
        """,
    )


def test_ctrl_c_at_any_place_leaves_the_client_whole(own_server, memory):
    run_program(
        own_server,
        """
        client = kw.Client(address)
        plan, x, stream = client.compile(g), client.upload(X), client.stream()
        y, lease = client.allocate([4], "float32"), client.lease_id

        def is_interrupted(call, place):
            places = iter(range(place, -1, -1))

            def profile(frame, event, _):
                # Python looks for signals when a function begins, and when a built-in one returns.
                if event in ("call", "c_return") and next(places, None) == 0:
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

            try:
                sys.setprofile(profile)
                call()
                sys.setprofile(None)
            except KeyboardInterrupt:
                return True
            return next(places, None) is None

        for call in [
            lambda: plan(x=x),
            lambda: stream.submit(plan, {"x": X, "y": y}).result(),
            lambda: y.write(X),
            x.numpy,
            lambda: client.upload(X),
        ]:
            place = 0
            while is_interrupted(call, place):
                assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
                place += 1
                y.write(X + place)
                assert (stream.submit(plan, {"x": y}).result()["y"] == -X - place).all()
            assert place > 20
        assert client.lease_id == lease
        stream.close()
        client.close()
        """,
    )
    assert memory().leases == 0

"""Two replicas behind the real gateway, with the manifests' settings and their relay."""

import concurrent.futures
import contextlib
import itertools
import os
import string
import threading

import pytest

from deploy.deployment import (
    OPENAI,
    free_port,
    is_listening,
    manifest,
    pod_spec,
    replaced,
    running,
)
from support.checkout import needs_checkout
from support.credentials import Tokens
from support.gateway import ENDLESS, SCRIPT, openai, running_gateway, save_scripted
from support.metrics import MONITORED, metric
from support.wire import wait_until

pytestmark = [needs_checkout, pytest.mark.cpu]


class Replica:
    """A pod: a server that wants TLS and a token, and the relay that has them."""

    def __init__(self, launcher, folder, flags):
        self._launcher, self._folder = launcher, folder
        self._ports = {"server": free_port(), "relay": free_port()}
        self._flags = [*flags, MONITORED, f"--listen=127.0.0.1:{self._ports['server']}"]
        self.address = f"127.0.0.1:{self._ports['relay']}"
        self.start()

    def start(self):
        self.server = self._launcher.start(*self._flags)

    def kill(self):
        self.server.process.kill()
        self.server.stop()

    def requests(self):
        return metric(self.server, "running_requests")

    def prompt_tokens(self):
        return metric(self.server, "prompt_tokens_total")

    @contextlib.contextmanager
    def relaying(self, token):
        config = replaced(
            manifest("ConfigMap", "kernelwire-relay", OPENAI)["data"]["relay.conf"],
            {
                ":50051": f":{self._ports['server']}",
                "listen 50052": f"listen {self.address}",
                "/etc/kernelwire/gateway": self._folder,
                "/run/nginx": self._folder,
            },
        )
        if os.geteuid() == 0:  # Its workers would become a user who may not exist.
            config += "user root;\n"
        (self._folder / "relay.conf").write_text(config)
        (self._folder / "token.conf").write_text(f'grpc_set_header authorization "Bearer {token}";')
        [container] = pod_spec("kernelwire-server", OPENAI)["initContainers"]
        command = replaced("\n".join(container["command"]), {"/etc/kernelwire/relay": self._folder})
        with running(*command.splitlines()) as relay:
            wait_until(lambda: is_listening(relay, self._ports["relay"]))
            yield


@pytest.fixture(scope="module")
def replicas(launcher, tmp_path_factory, certificates):
    folder = tmp_path_factory.mktemp("cluster")
    tokens = Tokens(folder)
    flags = [f"--model_dir={save_scripted(folder / 'm')}", *tokens.flags, *certificates.tls_flags]
    with contextlib.ExitStack() as stack:
        both = []
        for _ in range(2):
            both.append(replica := Replica(launcher, tmp_path_factory.mktemp("pod"), flags))
            stack.callback(replica.kill)
            stack.enter_context(replica.relaying(tokens["alice"]))
        yield both


@pytest.fixture(scope="module")
def api(replicas):
    [container] = pod_spec("kernelwire-gateway", OPENAI)["containers"]
    placing = ("--host", "--port", "--api-key", "--service-discovery", "--selector")
    flags = [flag for flag in container["args"] if not flag.startswith(placing)]
    with running_gateway([replica.address for replica in replicas], flags) as client:
        yield client


def complete(api, prompt="?", **options):
    return api.completions.create(model="m", prompt=prompt, temperature=0, **options)


def await_traffic(api, replica):
    """Until the gateway sends it requests."""
    before = replica.prompt_tokens()
    wait_until(lambda: complete(api, max_tokens=1) and replica.prompt_tokens() > before)


@pytest.fixture(autouse=True)
def idle_and_ready(api, replicas):
    for replica in replicas:
        await_traffic(api, replica)
    wait_until(lambda: not any(replica.requests() for replica in replicas))


@contextlib.contextmanager
def under_load(api, tokens):
    """Fails unless every request that is sent meanwhile gets its whole answer."""
    done = threading.Event()

    def call():
        # Prompts that differ spread over the replicas.
        for prompt in itertools.cycle(string.ascii_letters):
            reply = complete(api, prompt, max_tokens=tokens)
            assert reply.usage.completion_tokens == tokens
            assert reply.choices[0].text.startswith(SCRIPT.decode())
            if done.wait(0.05):
                return

    with concurrent.futures.ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(3)]
        try:
            yield
        finally:
            done.set()
    for caller in callers:
        caller.result()


def test_a_prefix_goes_to_the_replica_that_has_it(api, replicas):
    prefixes = [letter * 256 for letter in "abcdefgh"]
    before = [replica.prompt_tokens() for replica in replicas]
    for prefix in prefixes:
        complete(api, f"{prefix}first", max_tokens=1)
    assert all(each.prompt_tokens() > old for each, old in zip(replicas, before, strict=True))
    for prefix in reversed(prefixes):
        usage = complete(api, f"{prefix}second", max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens == 256


@pytest.mark.parametrize("stream", [True, False])
def test_the_device_stops_when_a_caller_leaves(api, replicas, stream):
    def generated():
        return sum(metric(replica.server, "generated_tokens_total") for replica in replicas)

    before = generated()
    if stream:
        with complete(api, max_tokens=ENDLESS, stream=True) as reply:
            next(reply)
    else:
        with pytest.raises(openai.APITimeoutError):
            complete(api, max_tokens=ENDLESS, timeout=0.2)
    wait_until(lambda: generated() > before and not any(each.requests() for each in replicas))
    assert generated() - before < ENDLESS / 2


def stream_on(api, replica, max_tokens):
    """One that the replica has begun to answer, less its first piece."""
    while True:
        before = replica.prompt_tokens()
        stream = complete(api, max_tokens=max_tokens, stream=True)
        next(stream)
        if replica.prompt_tokens() > before:
            return stream
        stream.close()


def test_a_killed_replica_fails_only_its_own_streams(api, replicas):
    victim, survivor = replicas
    with stream_on(api, victim, ENDLESS) as lost, stream_on(api, survivor, ENDLESS):
        with under_load(api, tokens=1000):
            wait_until(lambda: victim.requests() > 1)
            victim.kill()
            with pytest.raises(openai.APIError, match="Stream error"):
                list(lost)
        wait_until(lambda: survivor.requests() == 1)
    victim.start()


def test_a_rolling_restart_loses_no_request(api, replicas):
    for replica in replicas:
        with stream_on(api, replica, 500) as stream, under_load(api, tokens=len(SCRIPT)):
            assert replica.server.stop() == 0
            assert list(stream)[-1].choices[0].finish_reason == "length"
            replica.start()
            await_traffic(api, replica)

"""`python -m kernelwire serve`: what it starts, who may call it, and how it ends."""

import os
import signal
import socket
import ssl
import urllib.parse
from pathlib import Path

import pytest

from support.gateway import openai, openai_client, save_scripted
from support.servers import _children as children_of
from support.wire import wait_until

pytestmark = pytest.mark.cpu

HELLO = [{"role": "user", "content": "?"}]


@pytest.fixture(scope="module")
def model(device, tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("models") / "scripted")


def listening_hosts(pids):
    """As /proc spells them, in hexadecimal."""
    sockets = {str(fd.readlink()) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets]


def have_ended(pids):
    return not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_it_serves_on_loopback_to_those_with_the_key_until_ctrl_c(serve, model):
    command = serve(model, KERNELWIRE_API_KEY="open-sesame")
    with openai_client(command.url, "open-sesame") as client:
        assert [each.id for each in client.models.list()] == ["scripted"]
        reply = client.chat.completions.create(model="scripted", messages=HELLO, max_tokens=3)
        assert reply.choices[0].message.content == "one"
        with pytest.raises(openai.BadRequestError, match="gives no embeddings"):
            client.embeddings.create(model="scripted", input=["a", "b"])
        with pytest.raises(openai.BadRequestError, match="n is 2"):
            client.chat.completions.create(model="scripted", messages=HELLO, n=2)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="x").chat.completions.create(
                model="scripted", messages=HELLO
            )

    children = children_of(command.process.pid)
    hosts = listening_hosts(children)
    assert len(hosts) == 3
    assert all(host.endswith("0100007F") for host in hosts)
    assert not any(b"open-sesame" in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children)

    command.process.send_signal(signal.SIGINT)
    assert command.process.wait() == 0
    assert have_ended(children)
    assert "ERROR" not in command.log()  # The caller's mistakes are the caller's to hear of.


def test_it_names_the_settings_that_the_gateway_drops(serve, model):
    """Once the gateway passes them on, the warning and the manual's line can go."""
    command = serve(model)
    with openai_client(command.url) as client:
        reply = client.completions.create(
            model="scripted", prompt="?", max_tokens=3, logit_bias={"120": 100}, logprobs=1
        )
    assert (reply.choices[0].text, reply.choices[0].logprobs) == ("one", None)
    assert "ignores logit_bias" in command.log()


def test_the_server_takes_flags(serve, model):
    command = serve(model, "--server_flag=--metrics_listen=127.0.0.1:0")
    assert command.url
    assert len(listening_hosts(children_of(command.process.pid))) == 4


def test_the_gateway_takes_a_certificate(serve, model, certificates):
    files = {"cert": certificates.server.cert, "key": certificates.server.key}
    url = serve(model, *(f"--gateway_flag=--tls-{k}-path={file}" for k, file in files.items())).url
    trusting = ssl.create_default_context(cafile=certificates.ca)
    with openai.DefaultHttpxClient(verify=trusting, trust_env=False) as https:
        assert url.startswith("https://")
        assert https.get(f"{url}/v1/models").json()["data"][0]["id"] == "scripted"


@pytest.mark.parametrize("victim", ["server", "gateway"])
def test_when_one_process_dies_the_other_is_stopped(serve, model, victim):
    command = serve(model)
    port = urllib.parse.urlsplit(command.url).port
    server, gateway = children = sorted(
        children_of(command.process.pid),
        key=lambda pid: b"kernelwire-server" not in Path(f"/proc/{pid}/cmdline").read_bytes(),
    )
    os.kill({"server": server, "gateway": gateway}[victim], signal.SIGKILL)
    assert command.process.wait() == 1
    assert f"the {victim} ended with signal 9" in command.log()
    wait_until(lambda: have_ended(children))
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--host=0.0.0.0"], "set KERNELWIRE_API_KEY"),
        (["--gateway_flag=--host=127.0.0.2"], "use this command's own --host"),
        (["--gateway_flag=--hos", "--gateway_flag=127.0.0.2"], "use this command's own --host"),
        (["--gateway_flag=--port=0"], "use this command's own --port"),
        (["--server_flag=--no_such_flag=1"], "Unknown command line flag 'no_such_flag'"),
        (["--dtype=float16"], "converted already"),
        (["--gateway_flag=--no-such-flag"], "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_mistake_is_named(serve, model, arguments, complaint):
    command = serve(model, *arguments)
    assert command.process.wait() == 1
    assert complaint in command.log()
    assert "Traceback" not in command.log()


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [("--token_file=tokens", "sets the server's --token_file"), ("--fusion", "--NAME=VALUE")],
)
def test_a_server_flag_that_cannot_be_passed_on_is_a_usage_error(serve, model, flag, complaint):
    command = serve(model, f"--server_flag={flag}")
    assert command.process.wait() == 2
    assert complaint in command.log()


def test_a_port_that_is_taken_is_refused(serve, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = serve(model, f"--port={taken.getsockname()[1]}")
        assert command.process.wait() == 1
    assert "Address already in use" in command.log()


def test_a_damaged_model_is_refused(serve, tmp_path):
    folder = save_scripted(tmp_path / "damaged")
    (folder / "weights.safetensors").write_bytes(b"")
    command = serve(folder)
    assert command.process.wait() == 1
    assert "weights.safetensors" in command.log()

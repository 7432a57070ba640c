"""For the tests of the gateway: a saved model that costs nothing to run, and a server's metrics."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest

from kernelwire._endpoint.gateway import Gateway, Port
from support.scripted_model import scripted, tokenizer_files

# A GPU host may lack the gateway and its clients.
openai = pytest.importorskip("openai")
pytest.importorskip("smg")

SCRIPT = "one two thrée four ".encode()
# More tokens than any test waits for.
ENDLESS = 1 << 17


def save_scripted(folder, script=SCRIPT, **files):
    """After a prompt of one token it writes the script, over and over."""
    graph, weights = scripted(script, 2 * ENDLESS)
    defaults = tokenizer_files(chat_template="{{ messages[0].content }}")
    graph.save_model(folder, weights, defaults | files)
    return folder


def openai_client(url, key="none"):
    """It never retries, so that a test sees every failure."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct)


@contextlib.contextmanager
def running_gateway(addresses, flags=()):
    """The stock gateway on loopback, as an OpenAI client."""
    with (
        contextlib.closing(Port("127.0.0.1", 0)) as port,
        Gateway(port, addresses, ["--shutdown-grace-period-secs=1", *flags]) as gateway,
        openai_client(gateway.url) as client,
    ):
        yield client


class ServeCommand:
    """`python -m kernelwire serve` on a free port, with its cache and its log in `folder`."""

    def __init__(self, folder, *arguments, **environment):
        self._log = folder / "log"
        command = [sys.executable, "-m", "kernelwire", "serve", "--port=0", "--device=cpu"]
        command += [f"--cache_dir={folder}/cache", *arguments]
        environment = os.environ | {"KERNELWIRE_API_KEY": ""} | environment
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
            )

    @functools.cached_property
    def url(self):
        """Waits until it serves."""
        line = self.process.stdout.readline()
        assert line.startswith("serving on "), self.log()
        return line.split()[-1]

    def log(self):
        return self._log.read_text()

    def stop(self):
        with self.process:
            self.process.terminate()
        return self.process.returncode

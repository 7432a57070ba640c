"""Fixtures for the tests of the Python client."""

import runpy
import sys

import pytest

import kernelwire as kw
from support.checkout import ROOT
from support.proxy import Proxy


@pytest.fixture
def download():
    """Gives a hub model's folder, or skips the test."""

    def download(name):
        from kernelwire.models import Checkpoint

        try:
            checkpoint = Checkpoint(name)
            checkpoint.names()
        except kw.Error as error:
            if error.reason != "MODEL_UNAVAILABLE":
                raise
            pytest.skip(error.message.splitlines()[0])
        return checkpoint.folder

    return download


@pytest.fixture
def run_example(server, monkeypatch, capsys):
    """Runs a script of examples/ against the server, expects success, and gives what it printed."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, f"--server={server.address}", *arguments])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        output = capsys.readouterr().out
        assert ending.value.code == 0, output
        return output

    return run


@pytest.fixture
def start_proxy(request):
    def start(*servers):
        proxy = Proxy(*servers)
        request.addfinalizer(proxy.close)
        return proxy

    return start


@pytest.fixture(scope="session")
def reference():
    """What transformers computes. Imported late, because PyTorch takes seconds to load."""
    from reference import models

    return models


@pytest.fixture
def llama(reference, tmp_path):
    """The folder of a small random Llama."""
    reference.save_random(tmp_path / "llama", "llama")
    return tmp_path / "llama"

"""What the tests of the deployment files share."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.checkout import ROOT

# The components of the manifests that serve OpenAI's API.
OPENAI = ("models", "openai")


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def run(*command, **options):
    """Returns the output of a command that must succeed."""
    require(command[0])
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout


def succeeds(*command):
    return subprocess.run(command, check=False).returncode == 0


@contextlib.contextmanager
def running(*command):
    """Runs a program in the background. Its output shows in the report of a failed test."""
    require(command[0])
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port():
    """A port that stays bound, so that the system gives it to no test that runs beside this one.

    Nothing listens on it, so a server that sets SO_REUSEADDR, as all of ours do, can take it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    atexit.register(reservation.close)
    return reservation.getsockname()[1]


def is_listening(process, port):
    assert process.poll() is None, f"{process.args[0]} exited"
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def replaced(text, replacements):
    """Fails if the text has changed so that a replacement no longer applies."""
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


def parse_yaml(text):
    return list(pytest.importorskip("yaml").safe_load_all(text))


@functools.cache
def manifests(components=()):
    with tempfile.TemporaryDirectory() as folder:
        base = os.path.relpath(ROOT / "kubernetes", folder)
        overlay = {"resources": [base], "components": [f"{base}/{each}" for each in components]}
        Path(folder, "kustomization.yaml").write_text(json.dumps(overlay))
        return parse_yaml(run("kubectl", "kustomize", folder))


def manifest(kind, name, components=()):
    """A generated name has a suffix, so `name` need only be the start of one."""
    [found] = [
        each
        for each in manifests(components)
        if each["kind"] == kind and each["metadata"]["name"].startswith(name)
    ]
    return found


def pod_spec(deployment, components=()):
    return manifest("Deployment", deployment, components)["spec"]["template"]["spec"]

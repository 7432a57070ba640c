"""Virtual environments outside the checkout, as users make them."""

import os
import sys
import venv

import pytest

from deploy.deployment import run, succeeds


def plain_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def create_venv(folder, *requirements):
    """Returns its Python. Dependencies come from the user's own index and cache."""
    pip = (sys.executable, "-m", "pip")
    if not succeeds(*pip, "index", "versions", "--retries=0", "--timeout=20", "tokenizers"):
        pytest.skip("no package index can be reached")
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(*pip, "--python", python, "install", "--no-compile", *requirements, env=plain_environment())
    return python

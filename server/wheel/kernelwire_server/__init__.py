"""Puts the programs in bin/ on PATH. They stay here, where they find their libraries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def run_server() -> NoReturn:
    _become("kernelwire-server")


def run_command_line() -> NoReturn:
    _become("kernelwire")


def _become(name: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])

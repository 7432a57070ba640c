"""Reads the manual's pages, by their file names, and runs their examples."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.name: path for path in PATHS}
# Where every example expects its server.
ADDRESS = "127.0.0.1:50051"
METRICS_ADDRESS = "127.0.0.1:9090"
STOCK_PROGRAMS = ("grpcurl", "curl", "openssl")
# A shell block that starts with any other builds or deploys the project, as tests/deploy/ does.
PROGRAMS = ("kernelwire", "kernelwire-server", "python", *STOCK_PROGRAMS)
BRIEF_LOAD = ["--warmup=0s", "--duration=200ms", "--timeout=5m"]


def text(page):
    return PAGES[page].read_text()


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text(page), re.MULTILINE | re.DOTALL)
    return [code for named, code in found if re.fullmatch(language, named)]


def block(page, start):
    """The one block that starts like this."""
    (code,) = [each for each in blocks(page) if each.startswith(start)]
    return code


def run_python(code, server):
    """Gives the variables that it leaves."""
    assert ADDRESS in code
    variables = {}
    exec(code.replace(ADDRESS, server.address), variables)
    return variables


def shell_commands(page):
    runnable = [code for code in blocks(page, "sh") if code.split()[0] in PROGRAMS]
    return "".join(runnable).replace("\\\n", "").splitlines()


def run(command):
    done = subprocess.run(["bash", "-ec", command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_shell(page, server, start_server):
    """Runs each command as typed, but on free ports of the loopback and with a brief load."""
    for command in shell_commands(page):
        program, *arguments = shlex.split(command, comments=True)
        if program in STOCK_PROGRAMS and not shutil.which(program):
            pytest.skip(f"{program} is not installed")
        if program == "kernelwire-server":
            own = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
            server = start_server(*arguments, *own, f"--device={server.device}")
        elif program == "kernelwire":
            is_local = arguments[0] == "validate" or "--target" in command
            aim = [] if is_local else [f"--server={server.address}"]
            brief = BRIEF_LOAD if arguments[0] == "load" else []
            run(shlex.join([program, *arguments, *aim, *brief]))
        elif program == "python":
            run(shlex.join([sys.executable, *arguments]))
        elif METRICS_ADDRESS in command:
            metrics = run(command.replace(METRICS_ADDRESS, server.metrics_address()))
            assert "kernelwire_ready 1" in metrics
        else:
            run(command.replace(ADDRESS, server.address))

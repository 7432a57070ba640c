"""The manual is true: its examples run, its links resolve, and its flags are the programs' own."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support import manual

STOCK_PROGRAMS = ("grpcurl", "curl", "openssl")
# A shell block that starts with any other builds or deploys the project, as tests/deploy/ does.
PROGRAMS = ("kernelwire", "kernelwire-server", "python", *STOCK_PROGRAMS)
# These need a download, or have answers that deserve a closer look.
RUN_ELSEWHERE = {
    "api.md": "server/rpc/test_process.py",
    "models.md": "client/python/test_examples.py",
    "onnx.md": "server/models/test_stock_tools.py",
    "serving-models.md": "server/models/test_stock_tools.py",
}
METRICS_ADDRESS = "127.0.0.1:9090"
BRIEF_LOAD = ["--warmup=0s", "--duration=200ms", "--timeout=5m"]

needs_checkout = pytest.mark.skipif(not (manual.ROOT / "dev").exists(), reason="needs a checkout")


def shell_commands(page):
    blocks = [code for code in manual.blocks(page, "sh") if code.split()[0] in PROGRAMS]
    return "".join(blocks).replace("\\\n", "").splitlines()


def pages_with(examples):
    return [page for page in manual.PAGES if page not in RUN_ELSEWHERE and examples(page)]


def run(command):
    done = subprocess.run(["bash", "-ec", command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Stands for the checkout, as the current folder."""
    (tmp_path / "examples").symlink_to(manual.ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path


@pytest.mark.parametrize("page", pages_with(lambda page: manual.blocks(page, "python")))
def test_the_python_examples_run(page, server, folder):
    manual.run_python("\n".join(manual.blocks(page, "python")), server)


@pytest.mark.parametrize("page", pages_with(shell_commands))
def test_the_shell_examples_run(page, server, start_server, folder):
    """Each in turn, as typed, but on free ports of the loopback and with a brief load."""
    for command in shell_commands(page):
        program, *arguments = shlex.split(command, comments=True)
        if program in STOCK_PROGRAMS and not shutil.which(program):
            pytest.skip(f"{program} is not installed")
        if program == "kernelwire-server":
            own = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
            server = start_server(*arguments, *own, f"--device={server.device}")
        elif program == "kernelwire":
            aim = [] if arguments[0] == "validate" else [f"--server={server.address}"]
            brief = BRIEF_LOAD if arguments[0] == "load" else []
            run(shlex.join([program, *arguments, *aim, *brief]))
        elif program == "python":
            run(shlex.join([sys.executable, *arguments]))
        elif METRICS_ADDRESS in command:
            metrics = run(command.replace(METRICS_ADDRESS, server.metrics_address()))
            assert "kernelwire_ready 1" in metrics
        else:
            run(command.replace(manual.ADDRESS, server.address))


@needs_checkout
@pytest.mark.parametrize(
    ("page", "start", "source"),
    [
        ("graphs.md", "{", "examples/graphs/matmul_relu.json"),
        ("load-testing.md", "12 decode", "examples/load/mix.load"),
        ("onnx.md", "@converts", "client/python/kernelwire/onnx_backend/_ops/pointwise.py"),
    ],
)
def test_an_excerpt_is_as_in_the_file_that_other_tests_run(page, start, source):
    assert manual.block(page, start) in (manual.ROOT / source).read_text()


def prose(path):
    return re.sub(r"^ *```.*?^ *```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def links_in(path):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(path))
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in targets]


def anchors_in(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@needs_checkout
@pytest.mark.parametrize("page", manual.PAGES)
def test_every_link_resolves(page):
    for file, anchor in links_in(manual.PAGES[page]):
        assert file.exists()
        assert not anchor or anchor in anchors_in(file), file


def test_every_page_is_linked_from_another():
    linked = {
        file.name for path in manual.PAGES.values() for file, _ in links_in(path) if file != path
    }
    assert manual.PAGES.keys() - linked <= {"README.md"}


def flags_of(*command):
    usage = subprocess.run([*command, "--help"], capture_output=True, text=True, check=False)
    flags = set(re.findall(r"^ +--(\w+)", usage.stdout, re.MULTILINE))
    assert flags, usage.stderr
    return flags


def flags_in(*pages):
    return {flag for page in pages for flag in re.findall(r"(?<![\w-])--(\w+)", manual.text(page))}


def test_the_flags_in_the_manual_are_the_programs_own():
    server = flags_of("kernelwire-server")
    command = set().union(*(flags_of("kernelwire", c) for c in ("explain", "run", "load", "info")))
    saver = flags_of(sys.executable, "-m", "kernelwire.onnx_backend")
    assert flags_in("operating.md") == server
    assert command <= flags_in("clients.md", "load-testing.md")
    assert saver <= flags_in("serving-models.md")
    # Other tools, such as pytest and docker, write theirs without underscores. GoogleTest does not.
    underscored = {flag for flag in flags_in(*manual.PAGES) if "_" in flag}
    ours = {flag for flag in underscored if not flag.startswith("gtest_")}
    assert ours <= server | command | saver

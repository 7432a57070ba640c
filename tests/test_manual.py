"""The manual is true: its examples run, its links resolve, and its flags are the programs' own."""

import re
import subprocess
import sys

import pytest

from support import manual

# These need a download, or have answers that deserve a closer look.
RUN_ELSEWHERE = {
    "CONTRIBUTING.md": "client/python/onnx_backend/test_nodes.py",
    "README.md": "client/python/test_examples.py, and endpoint/test_openai.py there",
    "api.md": "server/app/test_process.py",
    "embedders.md": "client/python/models/encoders/test_published.py",
    "generation.md": "client/python/test_examples.py",
    "getting-started.md": "client/python/test_examples.py",
    "models.md": "client/python/test_examples.py",
    "onnx.md": "server/engine/models/test_stock_tools.py",
    "openai.md": "client/python/endpoint/test_openai.py",
    "serving-models.md": "server/engine/models/test_stock_tools.py",
}

needs_checkout = pytest.mark.skipif(not (manual.ROOT / "dev").exists(), reason="needs a checkout")


def pages_with(examples):
    return [page for page in manual.PAGES if page not in RUN_ELSEWHERE and examples(page)]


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


@pytest.mark.parametrize("page", pages_with(manual.shell_commands))
def test_the_shell_examples_run(page, server, start_server, folder):
    manual.run_shell(page, server, start_server)


@needs_checkout
@pytest.mark.parametrize(
    ("page", "start", "source"),
    [
        ("graphs.md", "{", "examples/graphs/matmul_relu.json"),
        ("load-testing.md", "12 decode", "examples/load/mix.load"),
        ("CONTRIBUTING.md", "@converts", "client/python/kernelwire/onnx_backend/_ops/pointwise.py"),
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


def test_no_two_pages_share_a_name():
    assert len(manual.PAGES) == len(manual.PATHS)


def test_the_readme_links_every_page():
    linked = {file.name for file, _ in links_in(manual.PAGES["README.md"])}
    assert manual.PAGES.keys() - linked == {"README.md"}


def flags_of(*command):
    usage = subprocess.run([*command, "--help"], capture_output=True, text=True, check=False)
    flags = set(re.findall(r"^ +--(\w+)", usage.stdout, re.MULTILINE))
    assert flags, usage.stderr
    return flags


def flags_in(*pages):
    return {flag for page in pages for flag in re.findall(r"(?<![\w-])--(\w+)", manual.text(page))}


def test_the_flags_in_the_manual_are_the_programs_own():
    server = flags_of("kernelwire-server")
    commands = "explain", "run", "load", "generate", "info"
    command = set().union(*(flags_of("kernelwire", each) for each in commands))
    saver = flags_of(sys.executable, "-m", "kernelwire.onnx_backend")
    assert flags_in("server.md") == server
    assert command <= flags_in("cli.md", "clients.md", "load-testing.md")
    assert saver <= flags_in("serving-models.md")
    # Other tools, such as pytest and docker, write theirs without underscores. GoogleTest does not.
    underscored = {flag for flag in flags_in(*manual.PAGES) if "_" in flag}
    ours = {flag for flag in underscored if not flag.startswith("gtest_")}
    assert ours <= server | command | saver | flags_of(sys.executable, "-m", "kernelwire", "serve")

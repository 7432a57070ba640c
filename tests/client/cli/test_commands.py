"""The command line itself, and validate and info."""

import json
import socket

import pytest


@pytest.mark.parametrize("arguments", [["--help"], ["-h"], ["help"]])
def test_help_lists_the_commands(kernelwire, arguments):
    text = kernelwire(*arguments).stdout
    assert all(command in text for command in ("validate", "explain", "run", "info"))


def test_help_of_a_command_lists_its_own_options(kernelwire):
    assert "--input [NAME=]FILE" in kernelwire("run", "--help").stdout
    assert "--input" not in kernelwire("help", "info").stdout


def test_version_is_the_servers(kernelwire, server, client):
    assert kernelwire("--version").stdout == f"kernelwire {client.server_info().version}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no command"),
        ("frobnicate", 'unknown command "frobnicate"'),
        ("validate", "validate needs a GRAPH file"),
        ("validate a b", 'unexpected argument "b"'),
        ("validate a --server=b", "validate does not take --server"),
        ("info --colour", "unknown option --colour"),
        ("info -x", "unknown option -x"),
        ("info --server", "--server needs a value"),
        ("info --server=", "--server takes HOST:PORT"),
        ("info --timeout=5", "such as 30s"),
        ("explain g --size=n", "--size takes NAME=N"),
        ("explain g --size n=1 --size n=2", "--size repeats n"),
        ("explain --model= g", "--model takes NAME"),
        ("explain g --target=h1000", "--target takes one of a100, cpu, h100, h200"),
        ("explain --model=m --target=h100", "excludes"),
        ("explain g --server=s --target=h100", "excludes"),
        ("--server=s info", "--server must follow the command"),
    ],
)
def test_a_bad_command_line_exits_with_2(kernelwire, arguments, message):
    assert message in kernelwire(*arguments.split(), status=2).stderr


@pytest.mark.parametrize("name", ["run", "info.json", "[a,b]", "a=", "a b"])
def test_a_graph_file_may_have_any_name(kernelwire, copy_graph, name):
    copy_graph("float32", [4]).rename(name)
    assert kernelwire("validate", name).stdout == kernelwire("validate", "--", name).stdout


def test_validate_lists_what_calls_bind(kernelwire, examples):
    assert kernelwire("validate", examples / "matmul_relu.json").stdout.splitlines()[1:] == [
        "input  x: float16 [tokens<=512, 8]",
        "input  w: float16 [8, 16]",
        "output y: float16 [tokens<=512, 16]",
    ]
    assert "scalar gain: float32" in kernelwire("validate", examples / "attention.txtpb").stdout


def test_validate_prints_each_fault(kernelwire, copy_graph):
    graph = copy_graph("float32", [4], x={"alignment": 3}, y={"strides": [1, 1]})
    first, second = kernelwire.fails("validate", graph).splitlines()
    assert first.endswith("[INVALID_VALUE at tensors[0].alignment]")
    assert second.endswith("[INVALID_VALUE at tensors[1].strides]")


def test_validate_names_a_file_that_it_cannot_read(kernelwire, tmp_path):
    assert "absent.json: No such file" in kernelwire.fails("validate", "absent.json")
    (tmp_path / "cut.json").write_text('{"tensors": [')
    assert "cut.json" in kernelwire.fails("validate", "cut.json")


def test_info_shows_the_device(kernelwire, server):
    assert f"device       {server.device}" in kernelwire("info", "--server", server.address).stdout
    answer = kernelwire("info", "--server", server.address, "--json").stdout
    assert json.loads(answer)["device"]["kind"] == server.device


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_says_so_when_no_server_answers(kernelwire, listens):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        error = kernelwire.fails("info", "--server", address, "--timeout=300ms")
    assert error.startswith(f"kernelwire: no kernelwire server answers at {address}")

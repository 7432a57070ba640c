"""`kernelwire explain`, with a server and without one, and how explanations are folded."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import kernelwire as kw


def numbered(text):
    """The numbers of the steps that a text lists."""
    return [int(number) for number in re.findall(r"^ *(\d+)\. ", text, re.MULTILINE)]


@pytest.fixture
def layers(tmp_path):
    """A graph file: a cumsum, 20 layers of a matmul, a view and a softmax, and an argmax."""
    g = kw.Graph("float32")
    x = g.cumsum(g.input("x", [4, 8]), axis=1)
    for index in range(20):
        x = g.matmul(x, g.input(f"w{index}", [8, 8]), name=f"project{index}")
        x = g.softmax(x.reshape(4, 8), name=f"softmax{index}")
    g.output("y", g.argmax(x))
    g.save(tmp_path / "layers.json")
    return tmp_path / "layers.json"


def test_explain_shows_the_servers_plan(kernelwire, examples, server, client):
    graph = examples / "matmul_relu.json"
    text = kernelwire("explain", graph, f"--server={server.address}", "--size=tokens=3").stdout
    plan = client.compile(graph)
    assert plan.id in text
    for step in plan.explain(tokens=3).steps:
        assert all(part in text for part in (step.kernel, *step.nodes, *step.notes))

    answer = kernelwire("explain", graph, f"--server={server.address}", "--json").stdout
    assert json.loads(answer)["graph_id"] == plan.id


def test_explain_refuses_a_size_beyond_the_maximum(kernelwire, examples, server):
    for where in (f"--server={server.address}", "--target=h100"):
        error = kernelwire.fails(
            "explain", examples / "matmul_relu.json", where, "--size=tokens=513"
        )
        assert "tokens" in error
        assert "512" in error


@pytest.mark.cpu
def test_a_target_gets_the_plan_that_its_server_makes(kernelwire, layers, server):
    here, there = (
        json.loads(kernelwire("explain", layers, "--json", where).stdout) | {"cache_hit": None}
        for where in ("--target=cpu", f"--server={server.address}")
    )
    assert here == there


def test_a_saved_model_is_explained_from_its_folder(kernelwire, client, tmp_path):
    g = kw.Graph("float16")
    g.output("y", g.input("x", [1, 64]) @ g.input("w", [128, 64]).T)
    client.compile(g).bind(w=np.ones((128, 64), np.float16)).save(tmp_path / "linear")
    assert "skinny_matmul" in kernelwire("explain", tmp_path / "linear", "--target=h100").stdout


@pytest.mark.parametrize("target", ["a100", "h100", "h200", "cpu"])
def test_only_a_hopper_target_gets_hopper_kernels(kernelwire, target):
    g = kw.Graph("float16")
    g.output("o", g.attention(*(g.input(name, [1, 8, 1024, 128]) for name in "qkv")))
    g.save("attention.json")
    answer = json.loads(
        kernelwire("explain", "attention.json", "--target", target, "--json").stdout
    )
    (step,) = answer["explanation"]["steps"]
    assert ("hopper" in step["kernel"]) == (target in ("h100", "h200"))


def test_views_and_repeated_layers_are_folded_away(kernelwire, layers, server, client):
    explanation = client.compile(layers).explain()
    for text in (
        kernelwire("explain", layers, "--target=h100").stdout,
        kernelwire("explain", layers, f"--server={server.address}").stdout,
        str(explanation),
    ):
        assert numbered(text) == [1, 2, 3, 42]
        assert re.search(r'19 more repeats of launches 2 to 3.* "softmax19"', text)
        assert "view" not in text
        assert "w19" not in text
    assert len(explanation.kernels) == 42


def test_all_shows_every_step(kernelwire, layers, client):
    printed = kernelwire("explain", layers, "--target=h100", "--all").stdout
    assert "input  w19" in printed
    for text in (printed, client.compile(layers).explain().format(all=True)):
        assert numbered(text) == list(range(1, 63))
        assert text.count(". view: ") == 20


def test_a_layer_that_differs_is_not_folded(client):
    g = kw.Graph("float32")
    x = g.input("x", [4, 8])
    for index in range(11):
        x = g.cumsum(x, axis=1) if index == 5 else g.softmax(x)
    g.output("y", x)
    assert numbered(str(client.compile(g).explain())) == [1, 6, 7]


def test_the_command_starts_without_blas_and_its_threads():
    libraries = subprocess.check_output(["ldd", shutil.which("kernelwire")], text=True)
    assert "libgrpc" in libraries
    assert "blas" not in libraries

"""`kernelwire load`. Nothing here asserts a speed: only that every call is accounted for."""

import contextlib
import json
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from support.servers import freeze

BRIEF = ["--warmup=0s", "--duration=200ms", "--timeout=120s", "--check_percent=100"]
TRANSPORTS = pytest.mark.parametrize("transport", ["--streams=0", "--streams=2"])


def read_report():
    return json.loads(Path("report.json").read_text())


def failures(step):
    return {code: each["count"] for code, each in step["failures"].items()}


@pytest.fixture
def load(kernelwire):
    """Runs brief steps, and returns the report with what the command printed."""

    def run(server, *arguments, status=0):
        options = [f"--server={server.address}", "--report=report.json", *BRIEF]
        result = kernelwire("load", *options, *arguments, status=status)
        return read_report() | {"stdout": result.stdout, "stderr": result.stderr}

    return run


@pytest.fixture
def matmul(examples):
    return [examples / "matmul_relu.json", "--size=tokens=3", "--resident=w"]


@pytest.fixture
def start_load(kernelwire, matmul):
    """Starts a step of an hour, and returns once it has shown its progress."""
    with contextlib.ExitStack() as stack:

        def start(server, *arguments):
            command = ["kernelwire", "load", f"--server={server.address}", "--report=report.json"]
            command += [*matmul, *BRIEF, "--duration=1h", *arguments]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            assert any("ok/s" in line and ": 0 ok/s" not in line for line in process.stderr)
            return process

        yield start


@contextlib.contextmanager
def frozen(process):
    freeze(process)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@TRANSPORTS
def test_a_closed_loop_sweeps_concurrency(load, server, client, matmul, transport):
    leases = client.server_info().memory.leases
    report = load(server, *matmul, transport, "--concurrency=1,6", "--plot=plot.svg")
    assert [step["concurrency"] for step in report["steps"]] == [1, 6]
    for step in report["steps"]:
        assert step["calls"] == step["ok"] == step["checked"] > 0
        latency = step["latency_ms"]
        assert 0 < latency["p50"] <= latency["p99"] <= latency["max"]
    assert "6 callers" in report["stdout"]
    plot = ElementTree.parse("plot.svg").getroot()
    assert len(plot.findall("{*}circle")) == 4
    assert "matmul_relu tokens=3" in [text.text for text in plot.findall("{*}text")]
    assert client.server_info().memory.leases == leases


@TRANSPORTS
def test_an_open_loop_makes_every_planned_call(load, server, matmul, transport):
    report = load(server, *matmul, transport, "--rate=100,500", "--even_arrivals", "--warmup=50ms")
    assert [(step["rate"], step["ok"]) for step in report["steps"]] == [(100, 20), (500, 100)]


def test_random_arrivals_keep_the_rate_and_follow_the_seed(load, server, matmul):
    first, again = load(server, *matmul, "--rate=2000,2000")["steps"]
    assert first["ok"] == again["ok"] == pytest.approx(400, abs=80)


def test_calls_that_the_generator_cannot_make_are_counted(kernelwire, server, matmul):
    options = ["--rate=1e7", "--even_arrivals", "--timeout=20ms", "--duration=100ms"]
    command = ["kernelwire", "load", f"--server={server.address}", "--report=report.json"]
    result = subprocess.run([*command, *matmul, *BRIEF, *options], capture_output=True, check=False)
    assert result.returncode in (0, 1)  # By whether any call made its deadline.
    (step,) = read_report()["steps"]
    assert step["calls"] == pytest.approx(1e6, abs=8)
    assert failures(step)["NOT_SENT"] > 0


def test_latency_counts_from_the_planned_time(start_load, server):
    process = start_load(server, "--rate=100", "--even_arrivals", "--duration=3s")
    with frozen(process), pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    assert process.wait() == 0
    (step,) = read_report()["steps"]
    assert step["ok"] == 300
    assert step["latency_ms"]["p90"] >= step["send_lag_ms"]["p90"] > 100


@pytest.mark.parametrize(("error", "status"), [(0, 0), (0.005, 0), (0.02, 1)])
def test_answers_are_held_to_given_outputs(load, server, examples, rng, error, status):
    x, w = rng.normal(size=(3, 8)).astype(np.float16), rng.normal(size=(8, 16)).astype(np.float16)
    y = np.maximum(x.astype(np.float64) @ w, 0)
    y[2, 5] += error * y.max()
    for name, array in {"x": x, "w": w, "y": y}.items():
        np.save(name, array)
    files = ["--input=x.npy", "--input=w.npy", "--expect=y.npy", "--convert", "--resident=w"]
    report = load(server, examples / "matmul_relu.json", *files, "--concurrency=2", status=status)
    (step,) = report["steps"]
    assert step["checked"] > 0
    assert step["wrong"] == status * step["checked"]
    assert ("output y: element 37 is" in report["stderr"]) == bool(status)


def test_a_resident_output_is_not_said_to_be_checked(load, server, matmul):
    (step,) = load(server, *matmul, "--resident=y", "--concurrency=2")["steps"]
    assert step["ok"] > step["checked"] == 0


def test_a_saved_model_takes_random_inputs_in_their_ranges(load, start_server, pytestconfig):
    server = start_server(
        f"--model_dir={pytestconfig.rootpath}/tests/server/engine/models/version_1"
    )
    inputs = ["--size=batch=1", "--size=seq=5", "--range=tokens=0:7", "--range=lengths=1:seq"]
    (step,) = load(server, "--model=version_1", *inputs, "--concurrency=16")["steps"]
    assert step["calls"] == step["ok"] == step["checked"] > 0


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("attention", ["--size=seq=16"]),
        ("matmul", []),
        ("decode", ["--size=context=32"]),
        ("mix", ["--size=seq=16", "--size=context=32"]),
    ],
)
def test_the_ready_scenarios_run(load, server, examples, name, sizes):
    scenario = examples.parent / f"load/{name}.load"
    (step,) = load(server, f"--scenario={scenario}", *sizes, "--concurrency=4")["steps"]
    assert step["calls"] == step["ok"] == step["checked"] > 0
    assert len(step["workloads"]) == (3 if name == "mix" else 1)


def test_a_mix_follows_its_weights_and_finds_files_beside_it(load, server, copy_graph):
    copy_graph("float32", [4])
    Path("my mix").mkdir()
    np.save("my mix/some x", np.arange(4, dtype=np.float32))
    text = '\ufeff# Two.\r\n3 ../copy.json \\\r\n --input "x=some x.npy" # Given.\r\n1 ../copy.json'
    Path("my mix/two.load").write_text(text, encoding="utf-8")
    report = load(server, "--scenario=my mix/two.load", "--rate=2000", "--even_arrivals")
    often, seldom = (workload["ok"] for workload in report["steps"][0]["workloads"])
    assert often + seldom == 400
    assert often == pytest.approx(300, abs=35)


def test_failures_are_counted_by_code(load, start_server, matmul):
    server = start_server("--max_open_streams=1")
    options = ["--connections=1", "--streams=2", "--concurrency=2"]
    report = load(server, *matmul[:2], *options)
    (step,) = report["steps"]
    assert failures(step) == {"RESOURCE_EXHAUSTED": step["calls"] - step["ok"]}
    assert "--max_open_streams" in report["stdout"]


def test_it_takes_tls_and_a_token(kernelwire, load, start_server, certificates, tokens, matmul):
    server = start_server(*certificates.tls_flags, *tokens.flags)
    Path("token").write_text(tokens["alice"])
    options = [*matmul, f"--tls_ca={certificates.ca}", "--concurrency=2"]
    for transport in ("--streams=0", "--streams=1"):
        (step,) = load(server, *options, transport, "--token_file=token")["steps"]
        assert step["calls"] == step["ok"] > 0
    assert "token" in kernelwire.fails("load", f"--server={server.address}", *options)


@TRANSPORTS
def test_an_interrupt_keeps_what_was_measured(start_load, server, transport):
    process = start_load(server, transport, "--concurrency=4,8", "--plot=plot.svg")
    process.send_signal(signal.SIGINT)
    assert "4 callers" in process.communicate()[0]
    assert process.returncode == 1
    report = read_report()
    assert report["stopped_because"] == "interrupted"
    (step,) = report["steps"]
    assert step["ok"] > 0
    assert set(failures(step)) <= {"INTERRUPTED"}
    assert ElementTree.parse("plot.svg").find("{*}circle") is not None


@pytest.mark.cpu
@TRANSPORTS
def test_it_stops_when_the_server_dies(start_load, start_server, transport):
    server = start_server()
    process = start_load(server, transport, "--rate=100,200")
    server.process.kill()
    server.stop()
    assert "the server has stopped answering" in process.communicate()[1]
    (step,) = read_report()["steps"]
    assert failures(step)["UNAVAILABLE"] > 0


@pytest.mark.cpu
def test_it_stops_when_the_server_hangs(start_load, start_server):
    server = start_server()
    processes = [
        start_load(
            server, "--concurrency=2", "--timeout=1s", f"--streams={n}", f"--report={n}.json"
        )
        for n in (0, 1)
    ]
    with frozen(server.process):
        tables = [next(row for row in each.stdout if "DEADLINE" in row) for each in processes]
    assert all("DEADLINE_EXCEEDED" in row for row in tables)
    for process in processes:
        assert "the server has stopped answering" in process.communicate()[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("g --rate=0", "--rate takes numbers from 0.001"),
        ("g --rate=nan", "--rate takes numbers"),
        ("g --concurrency=1,,2", "--concurrency takes integers"),
        ("g --rate=1 --concurrency=1", "not both"),
        ("g --duration=inf", "--duration takes a duration"),
        ("g --streams=1 --cancel_percent=1", "needs unary calls"),
        ("g --plot=plot.png", "--plot takes a .svg file"),
        ("g --range=x", "NAME=LOW[:HIGH]"),
        ("g --scenario=s", 'unexpected argument "g"'),
    ],
)
def test_a_bad_command_line_is_refused(kernelwire, arguments, message):
    assert message in kernelwire("load", *arguments.split(), status=2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "names no call"),
        ("{matmul}", "s.load:1: a line starts with its weight"),
        ("\n1 {matmul} --rate=5", "s.load:2: a scenario's line does not take --rate"),
        ("1 {matmul}", "no --size or --input gives the size of tokens"),
        ("1 {matmul} --size=tokens=513", 'tokens is 513, but "x" takes 0 to 512'),
        ("1 {matmul} --size=tokens=1 --size=tokes=1", "tokes"),
        ("1 {matmul} --size=tokens=1 --resident=z", "--resident z is not one of x, w, y"),
        ("1 {matmul} --size=tokens=1 --range=x=2:1", "nothing lies between 2 and 1"),
        ("1 {matmul} --size=tokens=1 --range=x=0:1e9", "float16 cannot hold"),
        ("1 {matmul} --size=tokens=1 --expect=y.npy", "x is random"),
        ("1 {decode} --size=batch=1 --size=context=4", "--range positions=LOW[:HIGH]"),
    ],
)
def test_a_bad_scenario_is_refused(kernelwire, server, examples, line, message):
    np.save("y", np.zeros((1, 16), np.float16))
    graphs = {"matmul": "matmul_relu.json", "decode": "../load/decode.txtpb"}
    line = line.format_map({name: f'"{examples / path}"' for name, path in graphs.items()})
    Path("s.load").write_text(f"{line}\n")
    assert message in kernelwire.fails("load", f"--server={server.address}", "--scenario=s.load")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_scenario_may_have_any_line_ends_and_a_byte_order_mark(load, server, examples, line_end):
    graph = examples / "matmul_relu.json"
    text = f'# Größe.\n1 "{graph}" \\\n --size tokens=1\n2 "{graph}" --size\\\n tokens=2'
    Path("s.load").write_text(text, encoding="utf-8-sig", newline=line_end)
    printed = load(server, "--scenario=s.load", "--concurrency=1")["stderr"]
    assert "preparing matmul_relu tokens=1\n" in printed
    assert "preparing matmul_relu tokens=2\n" in printed


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_scenario_in_another_encoding_is_refused(kernelwire, server, encoding):
    Path("s.load").write_text("1 größe.json\n", encoding=encoding)
    error = kernelwire.fails("load", f"--server={server.address}", "--scenario=s.load")
    assert "s.load:1:" in error
    assert "save it as UTF-8" in error

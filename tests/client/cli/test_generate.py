"""`kernelwire generate`, `load --generate`, `load_model` and `unload_model`, and grpcurl."""

import json
import math
import re
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kernelwire as kw
from support.scripted_model import END, scripted

SCRIPT = [10, 11, 12, 13, 14, END, 16, 17]


def save(folder, script, **options):
    graph, weights = scripted(script, **options)
    graph.save_model(folder, weights)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(folder / "short", SCRIPT, max_length=2048, page_size=16, max_tokens=64)
    # It runs one sequence at a time, and for far longer than any test waits.
    save(folder / "endless", b"abcdefg", max_length=1 << 19, max_batch=1)
    return folder


@pytest.fixture(scope="module")
def address(launcher, model_dir):
    server = launcher.start(f"--model_dir={model_dir}", "--model_admins=*")
    yield server.address
    launcher.finish(server)


@pytest.fixture
def generate(kernelwire, address):
    def run(options, status=0):
        words = ["generate", f"--server={address}", "--model=short", "--prompt=1,2"]
        return kernelwire(*words, *options.split(), status=status)

    return run


@pytest.fixture
def load(kernelwire, address):
    """Runs brief steps, and returns them with what the command printed."""

    def run(options):
        words = ["load", "--generate", f"--server={address}", "--model=short", "--warmup=0s"]
        words += ["--duration=200ms", "--prompt_tokens=40", "--new_tokens=12", "--report=r.json"]
        stdout = kernelwire(*words, *options.split()).stdout
        return json.loads(Path("r.json").read_text())["steps"], stdout

    return run


@pytest.mark.parametrize(
    ("options", "tokens", "ending"),
    [
        ("", [11, 12, 13, 14, END], "a stop token"),
        ("--max_new_tokens=2", [11, 12], "length"),
        ("--prompt=3 --stop_tokens=99,13", [12, 13], "a stop token"),
        ("--ignore_model_stop_tokens --max_new_tokens=6", [11, 12, 13, 14, END, 16], "length"),
        ("--logit_bias=12=-inf --logit_bias=5=1 --max_new_tokens=3", [11, 5, 13], "length"),
        ("--logit_bias=5=30 --presence_penalty=15 --max_new_tokens=2", [5, 12], "length"),
        ("--logit_bias=5=30 --frequency_penalty=6 --max_new_tokens=3", [5, 5, 13], "length"),
        ("--logit_bias=1=30 --repetition_penalty=2 --max_new_tokens=1", [11], "length"),
        ("--temperature=99 --top_k=1 --max_new_tokens=2", [11, 12], "length"),
        ("--temperature=99 --top_p=0.001 --max_new_tokens=2", [11, 12], "length"),
        ("--temperature=99 --min_p=0.99 --max_new_tokens=2", [11, 12], "length"),
    ],
)
def test_generate_prints_a_line_for_each_token(generate, options, tokens, ending):
    result = generate(options)
    assert [int(line) for line in result.stdout.splitlines()] == tokens
    assert f"ended by {ending}" in result.stderr


def test_a_seed_repeats_the_draws(generate):
    options = "--temperature=99 --max_new_tokens=8 --seed="
    first, again, other = (generate(options + seed).stdout for seed in "112")
    assert first == again != other


def test_logprobs_follow_their_token(generate):
    options = "--logprobs=1 --logit_bias=5=30 --max_new_tokens=1"
    token, logprob, top, top_logprob = re.split("[ =]", generate(options).stdout)
    total = math.log(math.exp(20) + END)
    assert (token, top) == ("5", "11")
    assert [float(logprob), float(top_logprob)] == pytest.approx([-total, 20 - total], abs=1e-4)
    assert json.loads(generate(options + " --json").stdout)["logprobs"][0]["top_tokens"] == [11]


@pytest.mark.parametrize(
    ("options", "message"),
    [("--prompt=257", "prompt"), ("--temperature=nan", "temperature"), ("--model=no", '"no"')],
)
def test_generate_shows_the_servers_refusal(generate, options, message):
    assert message in generate(options, status=1).stderr


def test_an_interrupt_or_a_timeout_frees_the_model(generate, address):
    command = ["kernelwire", "generate", f"--server={address}", "--model=endless", "--prompt=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == ord("a")
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == -signal.SIGINT
    generate("--model=endless --timeout=300ms", status=1)
    assert int(generate("--model=endless --max_new_tokens=1").stdout) == ord("b")


def test_a_model_is_loaded_and_unloaded_by_name(kernelwire, generate, address, model_dir):
    save(model_dir / "late", [7], max_tokens=8)
    kernelwire("load_model", "late", f"--server={address}")
    assert generate("--model=late --max_new_tokens=1").stdout == "7\n"
    kernelwire("unload_model", "late", f"--server={address}")
    generate("--model=late", status=1)
    assert "late" in kernelwire.fails("unload_model", "late", f"--server={address}")


def test_a_closed_loop_times_the_tokens(load):
    steps, stdout = load("--concurrency=1,6 --temperature=1 --top_p=0.9 --plot=plot.svg")
    for step in steps:
        assert step["calls"] == step["ok"] >= step["concurrency"]
        assert step["prompt_tokens"] == 40 * step["ok"]
        assert step["cached_tokens"] == 0
        assert step["output_tokens_per_second"] * step["seconds"] < 12 * step["ok"] + 1
        assert step["output_tokens_per_second"] >= 12 * step["good_per_second"] - 1
        assert 0 < step["first_token_ms"]["mean"] <= step["latency_ms"]["mean"]
    assert "short in=40 out=12" in stdout
    texts = [text.text for text in ElementTree.parse("plot.svg").findall("{*}text")]
    assert "Output tokens per second" in texts


def test_an_open_loop_hits_the_cache_with_a_shared_prefix(load):
    (step,), _ = load("--rate=50 --even_arrivals --shared_tokens=32")
    assert (step["calls"], step["ok"], step["cached_tokens"]) == (10, 10, 320)


def test_only_a_seed_repeats_the_prompts_of_a_run(load):
    options = "--rate=5 --even_arrivals --new_tokens=1 --plot=plot.svg "
    steps = [load(options + seed)[0][0] for seed in ("", "", "--seed=1", "--seed=1")]
    assert [step["cached_tokens"] > 0 for step in steps] == [False, False, False, True]
    assert steps[0]["between_tokens_ms"] is None


def test_load_calls_a_model_that_another_program_has_bound(kernelwire, address):
    with kw.Client(address) as client:
        model = client.bind_language_model(*scripted(SCRIPT))
        words = [f"--bound_plan_id={model.bound_plan_id}", f"--vocabulary={model.vocabulary}"]
        words += ["--prompt_tokens=4", "--new_tokens=2", "--warmup=0s", "--duration=100ms"]
        words += ["--concurrency=2"]
        kernelwire("load", "--generate", f"--server={address}", *words, "--report=r.json")
    (step,) = json.loads(Path("r.json").read_text())["steps"]
    assert step["calls"] == step["ok"] > 0


def test_load_refuses_lengths_that_cannot_fit_before_it_starts(kernelwire, address):
    words = ["load", "--generate", f"--server={address}", "--model=short", "--new_tokens=5000"]
    assert "max_new_tokens" in kernelwire.fails(*words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate --model=m", "--prompt is required"),
        ("generate --model=m --prompt=hello", "--prompt takes ID[,ID...]"),
        ("generate --model=m --prompt=1 --top_p=0.9", "--top_p requires --temperature"),
        ("generate --model=m --prompt=1 --logit_bias=1=1 --logit_bias=1=2", "once for each ID"),
        ("load_model", "MODEL is required"),
        ("load --generate", "--generate requires --model"),
        ("load --generate --model=m --streams=2", "excludes"),
        ("load --model=m --new_tokens=2", "--new_tokens requires --generate"),
        ("load --generate --model=m --shared_tokens=129", "raise --prompt_tokens"),
    ],
)
def test_a_bad_command_line_exits_with_2(kernelwire, arguments, message):
    assert message in kernelwire(*arguments.split(), status=2).stderr


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_generates(address):
    request = json.dumps({"model": "short", "prompt": [1, 2], "max_new_tokens": 3})
    method = "kernelwire.v1.KernelService/Generate"
    stdout = subprocess.check_output(["grpcurl", "-plaintext", "-d", request, address, method])
    replies = json.loads(b"[%s]" % stdout.replace(b"}\n{", b"},{"))
    assert [token for reply in replies for token in reply["tokens"]] == [11, 12, 13]
    assert replies[-1]["finish_reason"] == "FINISH_REASON_LENGTH"

"""Calls on a language model whose output is known: how they end, fail and are cancelled."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from tokenizers import decoders

import kernelwire as kw
from kernelwire import proto
from kernelwire._generation import calls
from support.checkpoints import refused
from support.scripted_model import END, byte_tokenizer, endless, scripted, tokenizer_files
from support.wire import wait_until

pytestmark = pytest.mark.cpu

TEXT = "Zoë 🙂\n\nmore"
SCRIPT = [*TEXT.encode(), END]
HI = [{"role": "user", "content": "?"}]


def save(folder, script=SCRIPT, files=None):
    graph, weights = scripted(script)
    graph.save_model(folder, weights, files)


@pytest.fixture(scope="module")
def serving(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(folder / "plain")
    save(folder / "text", files=tokenizer_files(chat_template="{{ messages[0].content }}"))
    server = launcher.start(f"--model_dir={folder}")
    yield server
    launcher.finish(server)


@pytest.fixture
def model(serving):
    return serving.connect().language_model("text")


def test_a_served_model_chats_with_the_tokenizer_that_was_saved(model):
    reply = model.chat(HI)
    assert (reply.text, reply.tokens, reply.finish_reason) == (TEXT, SCRIPT, "stop")
    assert reply.prompt_tokens == 1
    short = model.complete("?", 6)
    assert (short.text, short.tokens, short.finish_reason) == ("Zoë ", SCRIPT[:6], "length")


def test_a_stream_ends_before_a_stop_string(model):
    *pieces, last = model.stream("?", stop="🙂\n\n")
    assert "".join(piece.text for piece in (*pieces, last)) == "Zoë "
    assert [piece.finish_reason for piece in (*pieces, last)] == [None] * len(pieces) + ["stop"]


def test_a_continuation_keeps_its_first_space_and_an_answer_does_not(start_server, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]  # As Llama 2's.
    )
    files = tokenizer_files(chat_template="{{ messages[0].content }}")
    save(
        tmp_path / "spaced", [*b" no", END], files | {"tokenizer.json": tokenizer.to_str().encode()}
    )
    model = start_server(f"--model_dir={tmp_path}").connect().language_model("spaced")
    assert model.complete("?").text == " no"
    assert model.complete("?", stop=" n").text == ""
    assert model.chat(HI).text == "no"
    assert model.chat(HI, template_variables={"continue_final_message": True}).text == " no"


def test_a_special_token_works_as_a_stop_string(model):
    assert model.complete("?", 40, stop_tokens=[]).finish_reason == "length"
    assert model.complete("?", 40, stop_tokens=[], stop=["<end>"]).tokens == SCRIPT


@pytest.mark.parametrize(("name", "use_files"), [("plain", True), ("text", False)])
def test_without_a_tokenizer_only_token_ids_work(serving, name, use_files):
    model = serving.connect().language_model(name, use_files=use_files)
    assert (model.vocabulary, model.max_length, model.end_tokens) == (END + 1, 64, [END])
    assert model.generate([[0], [0, 0]], 30) == [SCRIPT, SCRIPT[1:]]
    assert [token for piece in model.stream([0]) for token in piece.tokens] == SCRIPT
    assert not model.can_chat
    for call in (
        model.chat,
        lambda _: model.generate(["?"]),
        lambda _: model.stream([0], stop="a"),
    ):
        with refused("INVALID_ARGUMENT", "no tokenizer"):
            call(HI)


def test_token_ids_need_no_optional_dependency(serving):
    program = (
        "import sys, kernelwire as kw;"
        "print(kw.Client(sys.argv[1]).language_model('plain').generate([[0]], 2));"
        "print([name for name in sys.modules if name.startswith('kernelwire.models')])"
    )
    output = subprocess.check_output([sys.executable, "-c", program, serving.address], text=True)
    assert output == f"{[SCRIPT[:2]]}\n[]\n"


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        ("", {}, "no tokens"),
        ([END + 1], {}, "the model has 257 tokens"),
        ("?" * 65, {}, "leave room for 65"),
        ("?", {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ("?", {"stop": [""]}, "stop is"),
        ("?", {"stop": 5}, "stop is"),
        ("?", {"logprobs": 21}, "logprobs is 21"),
        ("?", {"timeout": -1}, "timeout is -1"),
        ("?", {"sampling": {"top_k": 1}}, "expected a Sampling"),
        ("?", {"template_variables": {"tools": []}}, "this is a prompt"),
        (HI, {"template_variables": ["tools"]}, "expected a dict"),
        (HI, {"template_variables": {"tools": [print]}}, "expected a list of JSON schemas"),
        ([{"role": "user", "text": "?"}], {}, "message 0 is"),
    ],
)
def test_a_mistake_is_raised_before_the_stream_is_read(model, source, options, complaint):
    with refused("INVALID_ARGUMENT", complaint):
        model.stream(source, **options)


def test_chat_takes_no_prompt(model):
    with refused("INVALID_ARGUMENT", "messages is 'Hello'"):
        model.chat("Hello")


def test_more_prompts_than_the_server_takes_at_once_are_sent_in_turn(start_server, monkeypatch):
    monkeypatch.setattr(calls, "_MAX_OPEN_CALLS", 8)
    client = start_server("--max_open_streams=32").connect()
    model = client.bind_language_model(*scripted(SCRIPT, page_size=1))
    threads = set()
    outputs = model.generate(
        [[0] * (1 + index % 3) for index in range(100)],
        1,
        on_token=lambda *_: threads.add(threading.current_thread()),
    )
    assert outputs == [[SCRIPT[index % 3]] for index in range(100)]
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("limit", ["max_inflight_calls", "max_open_streams"])
def test_prompts_that_the_server_has_no_room_for_wait_for_the_others(start_server, limit):
    with kw.Client(start_server(f"--{limit}=4").address, retry_timeout=0.1) as client:
        outputs = endless(client).generate([[0] * (1 + index % 3) for index in range(12)], 1000)
    assert outputs == [list(b"abcdefg" * 150)[index % 3 :][:1000] for index in range(12)]


@pytest.mark.parametrize("limit", ["max_inflight_calls", "max_open_streams"])
def test_a_server_that_has_room_for_no_prompt_says_when_to_try_again(start_server, limit):
    with kw.Client(start_server(f"--{limit}=1").address, retry_timeout=0.1) as client:
        model = endless(client)
        other = model.stream([0])
        next(other)
        with pytest.raises(kw.Error, match=limit) as refusal:
            model.generate([[0]] * 3, 1)
    assert (refusal.value.reason, refusal.value.retry_after > 0) == ("OVERLOADED", True)


def test_a_prompt_that_is_too_large_does_not_wait_for_the_others(start_server):
    model, tokens = endless(start_server("--max_message_bytes=65536").connect()), []
    with pytest.raises(kw.Error, match="RESOURCE_EXHAUSTED"):
        model.generate([[200] * 100_000, [0]], 20_000, on_token=lambda *token: tokens.append(token))
    assert len(tokens) < 20_000


def test_a_timeout_may_be_as_long_as_one_likes(model, start_server):
    assert model.generate([[0]], 30, timeout=sys.maxsize) == [SCRIPT]
    with kw.Client(start_server().address, timeout=sys.maxsize) as client:
        assert client.matmul(np.float32([[2]]), np.float32([[3]])) == 6


def raise_key_error(*_):
    raise KeyError


def press_control_c(*_):
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("way", ["break", "close", "callback", "Ctrl-C", "timeout"])
def test_a_caller_that_leaves_makes_room_for_the_next(client, way):
    model, count = endless(client), 500_000
    if way == "break":
        for _ in model.stream([0]):
            break
    elif way == "close":
        pieces = model.stream([0])
        next(pieces)
        pieces.close()
    elif way == "timeout":
        with refused("DEADLINE_EXCEEDED", ""):
            model.generate([[0], [1]], count, timeout=0.05)
    else:
        interrupt = raise_key_error if way == "callback" else press_control_c
        with pytest.raises(KeyError if way == "callback" else KeyboardInterrupt):
            model.generate([[0], [1]], count, on_token=interrupt)
    assert model.generate([[0]], 3) == [list(b"abc")]
    wait_until(lambda: all(thread.name != "kw-generate" for thread in threading.enumerate()))


def test_a_refusal_is_retried_and_only_a_leased_model_keeps_its_route(serving, start_proxy):
    proxy = start_proxy(serving)
    with kw.Client(proxy.address) as client:
        for model in (
            client.bind_language_model(*scripted(SCRIPT)),
            client.language_model("plain"),
        ):
            proxy.fail_next("Generate", "RESOURCE_EXHAUSTED", retry_after_ms=1)
            assert model.generate([[0]], 30) == [SCRIPT]
        proxy.fail_next("Generate", "PERMISSION_DENIED")
        with refused("PERMISSION_DENIED", "on cue"):
            model.generate([[0]], 30)
    routes = [is_routed for method, is_routed in proxy.calls if method == "Generate"]
    assert routes == [True, True, True, False, True]


def test_a_call_that_breaks_after_its_first_token_is_not_repeated(start_server, start_proxy):
    server = start_server()
    proxy = start_proxy(server)
    with kw.Client(proxy.address, retry_timeout=1) as client:
        pieces = endless(client).stream([0])
        next(pieces)
        server.process.kill()
        with refused("UNAVAILABLE", ""):
            list(pieces)
        server.stop()
    assert proxy.count("Generate") == 1


def test_a_model_goes_with_its_release_or_its_lease(server):
    client = server.connect()
    with client.bind_language_model(*scripted(SCRIPT)) as released:
        assert released.generate([[0]], 2) == [SCRIPT[:2]]
    with refused("NOT_FOUND", ""):
        released.generate([[0]], 2)
    model = client.bind_language_model(*scripted(SCRIPT))
    client.rpc.CloseLease(proto.CloseLeaseRequest(lease_id=client.lease_id))
    with refused("NOT_FOUND", "the lease was lost"):
        model.generate([[0]], 2)


def test_a_stream_keeps_its_model_alive(client):
    pieces = client.bind_language_model(*scripted(SCRIPT)).stream([0])
    client.server_info()  # It releases the garbage.
    assert [token for piece in pieces for token in piece.tokens] == SCRIPT


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"script": None}, r"lack \['script'\]"), ({"scrpit": 0}, r"no weights \['scrpit'\]")],
)
def test_a_missing_or_unknown_weight_is_named(client, tmp_path, change, complaint):
    graph, weights = scripted(SCRIPT)
    weights = {name: w for name, w in (weights | change).items() if w is not None}
    with refused("INVALID_ARGUMENT", complaint):
        client.bind_language_model(graph, weights)
    with refused("INVALID_ARGUMENT", complaint):
        graph.save_model(tmp_path, weights)


def test_models_are_loaded_and_unloaded_by_name(start_server, tokens, tmp_path):
    save(tmp_path / "models/first")
    flags = f"--model_dir={tmp_path / 'models'}", *tokens.flags, "--model_admins=alice"
    client = start_server(*flags).connect(token=tokens["alice"])
    save(tmp_path / "models/second", b"new")
    client.load_model("second")
    model = client.language_model("second")
    assert model.generate([[0]], 3) == [list(b"new")]
    client.unload_model("second")
    with refused("NOT_FOUND", "second"):
        model.generate([[0]], 3)


def test_asyncio_has_the_same_calls(serving):
    async def main():
        async with kw.aio.Client(serving.address) as client:
            model = await client.language_model("text")
            reply, short, tokens, logits = await asyncio.gather(
                model.chat(HI),
                model.complete("?", 2),
                model.generate(["?", "??"], 30),
                model.logits(["?"]),
            )
            assert (reply.text, short.text, tokens) == (TEXT, "Zo", [SCRIPT, SCRIPT[1:]])
            assert np.argmax(logits) == SCRIPT[0]
            assert "".join([piece.text async for piece in model.stream(HI, stop="\n")]) == "Zoë 🙂"

    asyncio.run(main())


def test_asyncio_cancels_with_the_task_or_the_iterator(server):
    async def main():
        async with kw.aio.Client(server.address) as client, await endless(client) as model:
            async for _ in model.stream([0]):
                break
            began = asyncio.Event()
            task = asyncio.create_task(
                model.generate([[0], [1]], 500_000, on_token=lambda *_: began.set())
            )
            await began.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await model.generate([[0]], 3) == [list(b"abc")]
            running = asyncio.create_task(model.generate([[0]], 500_000))
        with pytest.raises(kw.Error):
            await running

    asyncio.run(main())

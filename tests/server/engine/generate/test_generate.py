"""Generate on the wire: what the server refuses, and what one request may do to another."""

import functools
import math
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from support.counting_model import (
    CONTEXT,
    DOOMED,
    PAGE,
    POISON,
    VOCABULARY,
    count,
    counter,
    failure_of,
    save,
    start,
    tokens_of,
)
from support.metrics import MONITORED, metric
from support.wire import wait_until


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(folder / "counter", cache_tokens=2 * CONTEXT)
    save(folder / "cramped", cache_tokens=32)
    return folder


@pytest.fixture(scope="module")
def serving(launcher, models):
    server = launcher.start(f"--model_dir={models}", MONITORED)
    yield server
    launcher.finish(server)


def test_the_last_message_has_the_reason_and_the_counts(serving, peer):
    *_, last = replies = list(start(peer(serving), [7, 7, 2], 9, stop_tokens=[6]))
    assert tokens_of(replies) == [3, 4, 5, 6]
    assert [reply.finish_reason for reply in replies[:-1]] == [0] * (len(replies) - 1)
    assert last.finish_reason == proto.FINISH_REASON_STOP
    assert (last.usage.prompt_tokens, last.usage.new_tokens) == (3, 4)


def test_buffered_output_comes_in_one_message(serving, peer):
    (reply,) = start(peer(serving), [0], 30, buffer_output=True)
    assert list(reply.tokens) == count(0, 30)


def test_without_a_length_it_goes_on_until_the_cache_is_full(serving, peer):
    replies = list(start(peer(serving), [0, 1], model="cramped"))
    assert tokens_of(replies) == count(1, 31)
    assert replies[-1].finish_reason == proto.FINISH_REASON_LENGTH


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"prompt": []}, "prompt has no tokens"),
        ({"prompt": [1, VOCABULARY]}, r"prompt[1]: the token 16 is outside"),
        ({"prompt": [-1]}, r"prompt[0]: the token -1 is outside"),
        ({"stop_tokens": [99]}, "stop_tokens[0]"),
        ({"tokens": 0}, "max_new_tokens is 0"),
        ({"tokens": 2**63 - 1}, "context leaves room for 4097"),
        ({"prompt": [1] * 30, "tokens": 4, "model": "cramped"}, "30 tokens, and is to get 4 more"),
        ({"prompt": [1] * 33, "tokens": None, "model": "cramped"}, "KV cache leaves room for 33"),
        ({"logprobs": 21}, "logprobs is 21"),
        ({"sampling": {"top_k": -1}}, "top_k is -1"),
        ({"sampling": {"top_p": 1.5}}, "top_p is 1.5"),
        ({"sampling": {"temperature": -1}}, "temperature is -1"),
        ({"sampling": {"repetition_penalty": 0}}, "repetition_penalty is 0"),
        ({"sampling": {"logit_bias": {16: 1}}}, "logit_bias[16]"),
        ({"sampling": {"logit_bias": dict.fromkeys(range(4097), 1)}}, "expected at most 4096"),
        ({"sampling": {"logit_bias": {1: math.inf}}}, "logit_bias is inf"),
        *(
            ({"sampling": {name: math.nan}}, f"{name} is nan")
            for name in ["temperature", "top_p", "min_p"]
            + [f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")]
        ),
    ],
)
def test_a_bad_request_is_refused_before_any_step(serving, peer, fields, complaint):
    steps = metric(serving, "generation_steps_total")
    tokens, error = failure_of(start(peer(serving), **{"prompt": [1], "tokens": 1, **fields}))
    assert (tokens, error.code()) == ([], grpc.StatusCode.INVALID_ARGUMENT)
    assert complaint in error.details()
    assert metric(serving, "generation_steps_total") == steps


def test_a_sequence_whose_logits_become_nan_harms_no_other(serving, peer):
    caller = peer(serving)
    calls = [start(caller, [DOOMED if i % 2 else 0], 20, model="cramped") for i in range(12)]
    for healthy in calls[::2]:
        assert tokens_of(healthy) == count(0, 20)
    for doomed in calls[1::2]:
        tokens, error = failure_of(doomed)
        assert (tokens, error.code()) == ([POISON], grpc.StatusCode.FAILED_PRECONDITION)
        assert "NaN" in error.details()


def test_a_sequence_that_makes_a_step_fail_harms_no_other(client):
    g = kw.StepGraph(max_length=64, page_size=PAGE, max_batch=8)
    weights = {
        "rows": np.ones((POISON, 1, 8), np.float32),  # It has none for POISON.
        "logits_of": counter()[1]["logits_of"],
    }
    rows, logits = (g.input_like(name, weight)[g.tokens] for name, weight in weights.items())
    g.output_logits(g.last(logits * g.attend(rows, rows, rows)[:, :1]))
    model = client.bind_language_model(g, weights)

    def outcome(first):
        try:
            return model.generate([[first]], 60)[0]
        except kw.Error as error:
            return error.reason

    firsts = [0, 1, DOOMED, 2, 3, POISON, 4, 5]
    with ThreadPoolExecutor(len(firsts)) as pool:
        outcomes = list(pool.map(outcome, firsts))
    assert outcomes == [count(x, 60) if x < DOOMED else "INDEX_OUT_OF_RANGE" for x in firsts]


def test_banning_every_token_is_an_error(serving, peer):
    sampling = {"logit_bias": dict.fromkeys(range(VOCABULARY), -math.inf)}
    _, error = failure_of(start(peer(serving), [0], 1, sampling=sampling))
    assert "leave no token to draw" in error.details()


def test_a_draw_depends_on_the_seed_and_the_position_alone(serving, peer):
    caller = peer(serving)

    def draw(prompt, tokens, seed, model="counter"):
        return start(
            caller, prompt, tokens, model, sampling={"temperature": 1e9, "seed": seed} | ban
        )

    ban = {"logit_bias": {POISON: -math.inf}}
    alone = tokens_of(draw([0], 24, 1))
    crowd = [draw([0], 24, seed, "cramped") for seed in (2, 1, 3, 1, None, None)]
    crowd = [tokens_of(call) for call in crowd]
    assert crowd[1] == crowd[3] == alone
    assert len(set(map(tuple, crowd))) == 5
    assert tokens_of(draw([0, *alone[:10]], 14, 1)) == alone[10:]


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(serving, peer):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    stalled = start(peer(serving, options=small_window), [0], 2000, logprobs=VOCABULARY)
    first = next(stalled)
    assert tokens_of(start(peer(serving), [5], 50)) == count(5, 50)
    wait_until(lambda: metric(serving, "running_requests") == 0)
    replies = [first, *stalled]
    assert tokens_of(replies) == count(0, 2000)
    assert sum(len(reply.logprobs) for reply in replies) == 2000
    assert replies[-1].usage.new_tokens == 2000


def test_cancels_and_deadlines_give_every_page_back(serving, peer, rng):
    caller = peer(serving)
    calls = [start(caller, [0] * 50, timeout=rng.uniform(0.001, 0.05)) for _ in range(40)]
    calls += [start(caller, [1] * 50) for _ in range(20)]
    next(calls[40])
    for call in calls[40:]:
        call.cancel()
    gauges = "running_requests", "waiting_requests", "kv_cache_used_tokens"
    wait_until(lambda: all(call.done() for call in calls[40:]))
    wait_until(lambda: not any(metric(serving, gauge) for gauge in gauges))
    assert tokens_of(start(caller, [0] * 50, 5)) == count(0, 5)


@pytest.mark.parametrize("writer", ["upload", "call", "bound plan"])
def test_a_prefix_is_computed_again_once_a_weight_has_been_written(client, writer):
    g, weights = counter(cache_tokens=64)
    rows = client.upload(weights["rows"])
    double = kw.Graph("float32")
    double.output("y", 2 * double.input_like("x", weights["rows"]))
    plan = client.compile(double)
    bound = plan.bind(y=rows)
    with client.bind_language_model(g, weights | {"rows": rows}) as model:
        assert [model.complete([3] * 9, 1).cached_tokens for _ in range(2)] == [0, 8]
        if writer == "upload":
            rows.write(2 * weights["rows"])
        elif writer == "call":
            plan(x=weights["rows"], y=rows)
        else:
            bound(x=weights["rows"])
        assert [model.complete([3] * 9, 1).cached_tokens for _ in range(2)] == [0, 8]


def test_tenants_share_no_prefix(start_server, models, tokens, peer):
    server = start_server(f"--model_dir={models}", *tokens.flags)
    alice, bob = (peer(server, tokens.metadata(name)) for name in ("alice", "bob"))
    found = [next(start(who, [3] * 21, 1)).usage.cached_tokens for who in (alice, bob, alice)]
    assert found == [0, 0, 20]
    assert failure_of(start(peer(server), [3], 1))[1].code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("speculation", [True, False])
def test_the_metrics_tell_what_the_scheduler_did(start_server, models, peer, speculation):
    server = start_server(f"--model_dir={models}", MONITORED, f"--speculation={speculation}")
    for _ in range(2):
        assert tokens_of(start(peer(server), count(0, 21), 100)) == count(1, 100)
    metrics = functools.partial(metric, server)
    assert metrics("kv_cache_tokens") == 2 * CONTEXT + 32
    totals = [metrics(f"{kind}_tokens_total") for kind in ("prompt", "cached", "generated")]
    assert totals == [42, 20, 200]
    assert metrics("first_token_seconds_count") == 2
    steps, accepted = metrics("generation_steps_total"), metrics("accepted_tokens_total")
    assert steps + accepted == 200
    assert metrics("between_tokens_seconds_count") == steps - 2
    assert accepted == metrics("proposed_tokens_total")
    assert accepted > 150 if speculation else accepted == 0


@pytest.mark.parametrize("event", ["unload", "reload", "sigterm"])
def test_a_generation_in_progress_finishes(start_server, models, peer, event):
    server = start_server(f"--model_dir={models}", "--model_admins=*", "--speculation=false")
    caller = peer(server)
    call = start(caller, [0], 400)
    first = next(call)
    if event == "sigterm":
        server.process.send_signal(signal.SIGTERM)
    else:
        caller.call("UnloadModel" if event == "unload" else "LoadModel", model="counter")
    assert tokens_of([first, *call]) == count(0, 400)
    if event == "sigterm":
        assert server.process.wait() == 0
    else:
        assert ("counter" in caller.info().models) == (event == "reload")


@pytest.mark.parametrize("name", ["", ".", "..", "../models", "counter/", "counter\0"])
def test_only_a_folder_of_the_model_dir_can_be_loaded(start_server, models, peer, name):
    caller = peer(start_server(f"--model_dir={models}", "--model_admins=*"))
    with pytest.raises(grpc.RpcError) as raised:
        caller.call("LoadModel", model=name)
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def test_language_models_share_the_free_memory_and_leave_a_reserve(start_server, tmp_path):
    for name in "ab":
        save(tmp_path / name, max_length=1 << 20)
    memory_bytes, token_bytes = 64 << 20, 2 * 8 * 4
    flags = f"--max_memory_bytes={memory_bytes}", "--cache_reserve_percent=50"
    client = start_server(f"--model_dir={tmp_path}", *flags).connect()
    for name in "ab":
        cache_bytes = client.language_model(name).cache_tokens * token_bytes
        assert cache_bytes == pytest.approx(memory_bytes * 0.95 * 0.5 / 2, rel=0.01)


def test_a_leased_cache_counts_for_its_tenant_and_goes_with_its_model(start_server):
    client = start_server(f"--max_tenant_resident_bytes={8 << 20}").connect()
    with client.bind_language_model(*counter(max_length=1 << 20)):
        assert client.server_info().memory.resident_bytes == pytest.approx(4 << 20, rel=0.01)
    wait_until(lambda: client.server_info().memory.resident_bytes == 0)
    with pytest.raises(kw.Error, match="max_tenant_resident_bytes"):
        client.bind_language_model(*counter(cache_tokens=3 << 16))  # Its first pool fits.
    wait_until(lambda: client.server_info().memory.resident_bytes == 0)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda g: g.ClearField("tokens"), "generation.tokens must be"),
        (lambda g: g.ClearField("page_table"), "generation.page_table is not set"),
        (lambda g: g.ClearField("lengths"), 'the input "lengths" no role'),
        (lambda g: g.ClearField("pools"), "generation.pools is empty"),
        (lambda g: g.ClearField("logits"), "the graph's only output"),
        (lambda g: g.pools.append(g.pools[0]), "has another role"),
        (lambda g: setattr(g, "lengths", g.page_table), "expected int32 of rank 1"),
        (lambda g: setattr(g, "max_batch", 9), "and the graph does not"),
        (lambda g: setattr(g, "max_tokens", 7), "max_tokens is 7"),
        (lambda g: setattr(g, "max_length", CONTEXT + 1), "max_length needs 1025"),
        (lambda g: setattr(g, "cache_tokens", 2**31 - 1), "the pools may have"),
        (lambda g: setattr(g, "decode_dim_name", "nothing"), "nothing"),
        (lambda g: g.stop_tokens.append(VOCABULARY), "stop_tokens is 16"),
    ],
)
def test_a_graph_that_breaks_the_contract_is_refused_when_it_is_bound(client, change, complaint):
    g, weights = counter()
    resident = {name: client.upload(weight) for name, weight in weights.items()}
    uids = {tensor.name: tensor.uid for tensor in g.proto.tensors}
    bindings = [
        {"uid": uids[name], "resident": {"tensor_id": t.id}} for name, t in resident.items()
    ]
    change(g.generation)
    lease_id = client.rpc.OpenLease(proto.OpenLeaseRequest()).lease_id
    request = proto.BindRequest(
        lease_id=lease_id, graph=g.proto, generation=g.generation, bindings=bindings
    )
    with pytest.raises(kw.Error) as raised:
        client.rpc.Bind(request)
    client.rpc.CloseLease(proto.CloseLeaseRequest(lease_id=lease_id))
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert complaint in str(raised.value)


def test_a_language_model_takes_no_ordinary_call(serving, peer):
    with pytest.raises(grpc.RpcError) as raised:
        peer(serving).call("Execute", model="counter")
    assert "call Generate" in raised.value.details()

"""The gateway's gRPC protocol, spoken with the gateway's own descriptors and stubs."""

import contextlib
import struct
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pb2
from tokenizers.decoders import ByteFallback, Fuse, Sequence, Strip

from support.checkout import ROOT, needs_checkout
from support.credentials import Tokens
from support.gateway import ENDLESS, SCRIPT, save_scripted
from support.metrics import MONITORED, metric
from support.scripted_model import END, byte_tokenizer
from support.wire import wait_until

pb = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2")
VllmEngineStub = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2_grpc").VllmEngineStub

pytestmark = pytest.mark.cpu


class Caller:
    def __init__(self, channel, metadata=()):
        self.stub, self.metadata = VllmEngineStub(channel), metadata

    def __call__(self, method, **fields):
        request = getattr(pb, f"{method}Request")(**fields)
        return getattr(self.stub, method)(request, metadata=self.metadata)

    def start(self, request_id="", **settings):
        prompt = {"input_ids": [0]}
        settings = {"temperature": 0, "max_tokens": ENDLESS} | settings
        return self("Generate", request_id=request_id, tokenized=prompt, sampling_params=settings)

    def complete(self, **settings):
        *chunks, last = self.start(**settings)
        streamed = [token for each in chunks for token in each.chunk.token_ids]
        assert streamed == last.complete.output_ids
        assert last.complete.completion_tokens == len(streamed)
        return last.complete


@pytest.fixture(scope="module")
def served(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_scripted(folder / "m")
    tokens = Tokens(tmp_path_factory.mktemp("tokens"))
    server = launcher.start(f"--model_dir={folder}", MONITORED, *tokens.flags)
    with grpc.insecure_channel(server.address) as channel:
        server.callers = {name: Caller(channel, tokens.metadata(name)) for name in ("alice", "bob")}
        server.stranger = Caller(channel)
        yield server
    launcher.finish(server)


@pytest.fixture
def alice(served):
    return served.callers["alice"]


@pytest.fixture
def connect(start_server):
    with contextlib.ExitStack() as stack:

        def start(*flags):
            server = start_server(*flags)
            return server, Caller(stack.enter_context(grpc.insecure_channel(server.address)))

        yield start


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    path = tmp_path_factory.mktemp("descriptors") / "set"
    subprocess.run(
        ["protoc", "-I", ROOT / "proto", "-o", path, "gateway/gateway.proto"], check=True
    )
    return descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file[0]


def refused(code, pattern):
    return pytest.raises(grpc.RpcError, match=f"(?s){code}.*{pattern}")


@needs_checkout
def test_every_method_and_field_is_the_gateways(ours):
    def described(field):
        kind = field.type, field.type_name, field.label, field.proto3_optional
        return field.name, field.number, *kind

    theirs = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    assert (ours.package, ours.service[0].name) == (theirs.package, theirs.service[0].name)
    for method in ours.service[0].method:
        assert method in theirs.service[0].method
    messages = {message.name: message for message in theirs.message_type}
    for message in ours.message_type:
        their_fields = set(map(described, messages[message.name].field))
        assert set(map(described, message.field)) <= their_fields
        assert [list(map(described, each.field)) for each in message.nested_type] == [
            list(map(described, each.field)) for each in messages[message.name].nested_type
        ]


@needs_checkout
def test_every_other_field_of_the_gateways_is_refused(ours, alice):
    served = {(m.name, field.name) for m in ours.message_type for field in m.field}
    tried = set()
    for message in (pb.GenerateRequest, pb.SamplingParams):
        for field in message.DESCRIPTOR.fields:
            if (message.__name__, field.name) in served:
                continue
            value = {} if field.message_type else type(field.default_value)(1)
            setting = {field.name: [value] if field.is_repeated else value}
            fields = setting if message is pb.GenerateRequest else {"sampling_params": setting}
            with refused("INVALID_ARGUMENT", rf"does not implement \(field {field.number}\)"):
                next(alice("Generate", **fields))
            tried.add(field.name)
    assert {"json_schema", "min_tokens", "mm_inputs", "text"} <= tried


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"n": 2}, "n is 2"),
        ({"stop": [""]}, "stop takes"),
        ({"stop": ["x"] * 65}, "stop takes"),
        ({"logprobs": -1}, "logprobs is -1"),
        ({"stop_token_ids": [1 << 31]}, "outside the model's vocabulary"),
        ({"max_tokens": 1 << 31}, "leaves room for"),
    ],
)
def test_a_bad_setting_is_refused(alice, settings, complaint):
    with refused("INVALID_ARGUMENT", complaint):
        alice.complete(**settings)


def test_tokens_come_in_chunks_and_then_as_a_whole(alice):
    whole = alice.complete(max_tokens=7, logprobs=2)
    assert (bytes(whole.output_ids[:]), whole.finish_reason) == (b"one two", "length")
    assert whole.output_logprobs.token_ids == whole.output_ids
    assert [top.token_ids[0] for top in whole.output_logprobs.top_logprobs] == whole.output_ids


def test_stop_tokens_and_biases_reach_the_sampler(alice):
    whole = alice.complete(stop_token_ids=[ord("w")])
    assert (bytes(whole.output_ids[:]), whole.matched_token_id) == (b"one tw", ord("w"))
    ended = alice.complete(logit_bias={END: 100})
    assert (ended.output_ids, ended.finish_reason) == ([END], "stop")
    assert (
        alice.complete(logit_bias={END: 100}, ignore_eos=True, max_tokens=2).output_ids == [END] * 2
    )


@pytest.mark.parametrize(
    ("stops", "output", "matched"),
    [
        (["e tw"], "one tw", "e tw"),
        (["four", "ré"], "one two thré", "ré"),
        (["wo", "two"], "one two", "two"),
        (["four one"], "one two thrée four one", "four one"),
    ],
)
def test_a_stop_string_ends_the_generation(served, alice, stops, output, matched):
    before = metric(served, "generated_tokens_total")
    whole = alice.complete(stop=stops)
    assert bytes(whole.output_ids[:]).decode() == output
    assert (whole.finish_reason, whole.matched_stop_str) == ("stop", matched)
    wait_until(lambda: metric(served, "running_requests") == 0)
    assert metric(served, "generated_tokens_total") - before < 1000


@pytest.mark.parametrize(("drops", "output"), [(False, b" a"), (True, b" a a")])
def test_a_stop_string_sees_the_first_space_unless_the_tokenizer_drops_it(
    connect, tmp_path, drops, output
):
    tokenizer = byte_tokenizer()
    tokenizer.decoder = Sequence([ByteFallback(), Fuse(), Strip(" ", left=int(drops))])
    save_scripted(tmp_path, b" a", **{"tokenizer.json": tokenizer.to_str().encode()})
    _, caller = connect(f"--model_dir={tmp_path}")
    assert bytes(caller.complete(stop=[" a"], max_tokens=9).output_ids[:]) == output


def test_a_stop_string_cuts_a_step_of_several_tokens_and_its_logprobs(alice):
    """The prompt repeats the script, so that speculation's guesses are right."""
    settings = {"temperature": 0, "max_tokens": 99, "logprobs": 1}
    prompt = {"input_ids": [0, *SCRIPT * 2]}
    for stop in ("ne", "e t", "tw", "wo"):
        replies = alice("Generate", tokenized=prompt, sampling_params=settings | {"stop": [stop]})
        *chunks, last = replies
        expected = list(b"".join(SCRIPT.partition(stop.encode())[:2]))
        assert last.complete.output_ids == last.complete.output_logprobs.token_ids == expected
        assert [t for each in chunks for t in each.chunk.output_logprobs.token_ids] == expected


@pytest.mark.parametrize("table", [b"", b"\xff" * 2000, struct.pack("<300I", *range(9000, 0, -30))])
def test_a_broken_table_of_tokens_matches_nothing(connect, tmp_path, table):
    save_scripted(tmp_path, **{"token_bytes.bin": table})
    _, caller = connect(f"--model_dir={tmp_path}")
    assert bytes(caller.complete(stop=["n"], max_tokens=5).output_ids[:]) == SCRIPT[:5]


def test_a_prompt_gets_the_models_first_token_once(connect, tmp_path):
    save_scripted(tmp_path, **{"first_token.txt": b"7"})
    _, caller = connect(f"--model_dir={tmp_path}")
    for ids in ([5, 6], [7, 5, 6]):
        *_, last = caller(
            "Generate", tokenized={"input_ids": ids}, sampling_params={"max_tokens": 1}
        )
        assert last.complete.prompt_tokens == 3


def test_abort_reaches_only_its_own_tenants_request(served, alice):
    bob = served.callers["bob"]
    streams = [alice.start("same"), bob.start("same"), bob.start("other")]
    for stream in streams:
        next(stream)
    bob("Abort", request_ids=["same", "unknown"])
    with refused("CANCELLED", ""):
        list(streams[1])
    wait_until(lambda: metric(served, "running_requests") == 2)
    assert alice("GetLoads").loads[0].num_running_reqs == 2
    for stream in streams:
        stream.cancel()
    wait_until(lambda: metric(served, "running_requests") == 0)


def test_a_caller_needs_its_token(served):
    for method in ("Abort", "GetModelInfo", "HealthCheck"):
        with refused("UNAUTHENTICATED", ""):
            served.stranger(method)
    with refused("UNAUTHENTICATED", ""):
        served.stranger.complete()


def test_embeddings_are_refused(alice):
    with refused("INVALID_ARGUMENT", "gives no embeddings"):
        alice("Embed", tokenized={"input_ids": [1]})


def test_of_several_models_one_must_be_named(connect, tmp_path):
    for name in "ab":
        save_scripted(tmp_path / name, name.encode())
    _, caller = connect(f"--model_dir={tmp_path}")
    with refused("FAILED_PRECONDITION", "--gateway_model"):
        caller("HealthCheck")

    _, caller = connect(f"--model_dir={tmp_path}", "--gateway_model=b")
    info = caller("GetModelInfo")
    assert (info.served_model_name, info.tokenizer_path) == ("b", str(tmp_path / "b"))
    assert caller.complete(max_tokens=1).output_ids == [ord("b")]


def test_another_model_never_takes_the_place_of_the_gateways(connect, tmp_path):
    save_scripted(tmp_path / "a", b"a")
    server, caller = connect(f"--model_dir={tmp_path}", "--model_admins=*")
    assert caller("HealthCheck").healthy
    save_scripted(tmp_path / "b", b"b")
    client = server.connect()
    client.load_model("b")
    assert caller.complete(max_tokens=1).output_ids == [ord("a")]
    client.unload_model("a")
    with refused("NOT_FOUND", ""):
        caller.complete(max_tokens=1)

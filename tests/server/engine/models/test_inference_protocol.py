"""The Open Inference Protocol, message by message. test_stock_tools.py uses its real clients."""

import time

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from numpy.testing import assert_array_equal

import kernelwire as kw
from kernelwire._tensors.dtypes import as_dtype
from server.engine.models.small_models import embedded, save_embedder

SERVICE = "inference.GRPCInferenceService"
# By the protocol's name: ours, and the field of typed contents.
TYPES = {
    "BOOL": ("bool", "bool_contents"),
    "UINT8": ("uint8", "uint_contents"),
    "INT8": ("int8", "int_contents"),
    "INT32": ("int32", "int_contents"),
    "INT64": ("int64", "int64_contents"),
    "FP16": ("float16", None),
    "BF16": ("bfloat16", None),
    "FP32": ("float32", "fp32_contents"),
    "FP64": ("float64", "fp64_contents"),
}
TOKENS = {
    "name": "tokens",
    "datatype": "INT32",
    "shape": [2, 2],
    "contents": {"int_contents": [1, 7, 4, 0]},
}
LENGTHS = {
    "name": "lengths",
    "datatype": "INT32",
    "shape": [2],
    "contents": {"int_contents": [2, 1]},
}
CALL = {"model_name": "embedder", "inputs": [TOKENS, LENGTHS]}
EXPECTED = embedded([[1, 7], [4, 0]], [2, 1])


class Stub:
    """Takes requests as dicts."""

    def __init__(self, file, channel):
        self._methods = descriptor_pool.DescriptorPool()
        self._methods.Add(file)
        self._channel = channel

    def __getattr__(self, name):
        method = self._methods.FindMethodByName(f"{SERVICE}.{name}")
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        make = self._channel.stream_stream if method.client_streaming else self._channel.unary_unary
        call = make(
            f"/{SERVICE}/{name}", lambda f: request(**f).SerializeToString(), response.FromString
        )
        if method.client_streaming:
            return lambda requests, **options: list(call(iter(requests), **options))
        return lambda fields=None, **options: call(fields or {}, **options)


def save_copier(client, folder, dtype, **layout):
    g = kw.Graph()
    g.output("y", g.identity(g.input("x", [2, 2], dtype, **layout)), dtype)
    client.compile(g).save(folder)


@pytest.fixture(scope="module")
def model_dir(launcher, tmp_path_factory):
    folder, client = tmp_path_factory.mktemp("models"), launcher.shared()[1]
    save_embedder(client, folder / "embedder")
    for name, (dtype, _) in TYPES.items():
        save_copier(client, folder / name, dtype)
    save_copier(client, folder / "fp8", "fp8_e4m3")
    save_copier(client, folder / "strided", "float32", strides=[1, 2])
    return folder


@pytest.fixture(scope="module")
def stub(launcher, model_dir, inference_file):
    server = launcher.start(f"--model_dir={model_dir}")
    with grpc.insecure_channel(server.address) as channel:
        yield Stub(inference_file, channel)
    launcher.finish(server)


def as_dict(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def outputs_of(response):
    return {
        output.name: np.frombuffer(raw, as_dtype(TYPES[output.datatype][0])).reshape(output.shape)
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def test_the_server_and_its_models_describe_themselves(stub):
    assert stub.ServerLive().live
    assert stub.ServerReady().ready
    assert as_dict(stub.ServerMetadata()) == {
        "name": "kernelwire",
        "version": kw.__version__,
        "extensions": ["model_configuration", "statistics"],
    }
    asked = [("embedder", ""), ("embedder", "1"), ("embedder", "2"), ("nobody", ""), ("fp8", "")]
    ready = [stub.ModelReady({"name": name, "version": version}).ready for name, version in asked]
    assert ready == [True, True, False, False, False]

    metadata = stub.ModelMetadata({"name": "embedder"})
    assert (metadata.name, metadata.versions) == ("embedder", ["1"])
    assert {t.name: (t.datatype, t.shape) for t in [*metadata.inputs, *metadata.outputs]} == {
        "tokens": ("INT32", [-1, -1]),
        "lengths": ("INT32", [-1]),
        "scale": ("FP32", [1]),
        "sums": ("FP32", [-1, 3]),
        "vectors": ("FP32", [-1, -1, 3]),
    }
    config = stub.ModelConfig({"name": "embedder"}).config
    assert config.max_batch_size == 0  # The scale has no batch dimension.
    assert config.HasField("dynamic_batching")
    assert [(each.dims, each.optional) for each in config.input] == [
        ([-1, -1], False),
        ([-1], False),
        ([1], True),
    ]
    assert not stub.ModelConfig({"name": "FP32"}).config.HasField("dynamic_batching")


def test_a_response_has_the_id_and_the_outputs_that_were_asked_for(stub):
    response = stub.ModelInfer({**CALL, "id": "call 7"})
    assert (response.id, response.model_name, response.model_version) == ("call 7", "embedder", "1")
    np.testing.assert_equal(outputs_of(response), EXPECTED)
    for names in (["sums"], ["vectors", "sums"], ["sums", "vectors"]):
        outputs = outputs_of(stub.ModelInfer({**CALL, "outputs": [{"name": n} for n in names]}))
        assert list(outputs) == names
        np.testing.assert_equal(outputs, {name: EXPECTED[name] for name in names})

    scale = {"name": "scale", "datatype": "FP32", "contents": {"fp32_contents": [2]}}
    scaled = stub.ModelInfer({**CALL, "inputs": [scale, LENGTHS, TOKENS]})
    assert_array_equal(outputs_of(scaled)["sums"], 2 * EXPECTED["sums"])


@pytest.mark.parametrize("name", TYPES)
def test_every_type_goes_raw_and_as_typed_contents(stub, name):
    dtype, field = TYPES[name]
    x = np.array([[0, 1], [-100, 2**62 + 1 if name == "INT64" else 3]]).astype(as_dtype(dtype))
    tensor = {"name": "x", "datatype": name, "shape": x.shape}
    calls = [{"inputs": [tensor], "raw_input_contents": [x.tobytes()]}]
    if field:
        calls.append({"inputs": [{**tensor, "contents": {field: x.ravel().tolist()}}]})
    for call in calls:
        y = outputs_of(stub.ModelInfer({"model_name": name, **call}))["y"]
        assert_array_equal(y, x, strict=True)


def test_parameters_about_the_http_form_are_accepted_as_kserves_client_sends_them(stub):
    yes = {"bool_param": True}
    x = np.float32([[1, 2], [3, 4]])
    call = {
        **copying("FP32", parameters={"binary_data_size": {"int64_param": x.nbytes}}),
        "raw_input_contents": [x.tobytes()],
        "outputs": [{"name": "y", "parameters": {"binary_data": yes}}],
        "parameters": {"binary_data_output": yes},
    }
    assert_array_equal(outputs_of(stub.ModelInfer(call))["y"], x)


def copying(name, **fields):
    return {
        "model_name": name,
        "inputs": [{"name": "x", "datatype": name, "shape": [2, 2], **fields}],
    }


def with_tokens(**fields):
    return {"inputs": [{**TOKENS, **fields}, LENGTHS]}


SHARED_MEMORY = {"shared_memory_region": {"string_param": "region"}}
REFUSALS = {
    "NOT_FOUND": [
        ({"model_name": "nobody"}, '"nobody"'),
        ({"model_version": "2"}, 'no version "2"'),
    ],
    "UNIMPLEMENTED": [
        ({"model_name": "fp8"}, "is fp8_e4m3"),
        ({"model_name": "strided"}, "has strides"),
        ({"parameters": {"sequence_id": {"int64_param": 1}}}, 'parameters has "sequence_id"'),
        ({**with_tokens(parameters=SHARED_MEMORY), "raw_input_contents": [b""]}, "shared_memory"),
        ({"outputs": [{"name": "sums", "parameters": SHARED_MEMORY}]}, "outputs[0].parameters"),
    ],
    "INVALID_ARGUMENT": [
        ({"inputs": [TOKENS]}, '"lengths" is missing'),
        ({"inputs": [TOKENS, TOKENS, LENGTHS]}, "bound twice"),
        ({"inputs": [TOKENS] * 4}, "the model takes 3"),
        (with_tokens(name="table"), 'inputs[0].name is "table"; the model has "tokens"'),
        (with_tokens(datatype="INT64"), '"tokens" takes INT32'),
        (with_tokens(shape=[4]), "has rank 1"),
        (with_tokens(shape=[-2, -2]), "is -2"),
        (with_tokens(shape=[2**62, 2**62]), "has 4 elements"),
        (with_tokens(contents={"int64_contents": [1] * 4}), "int_contents has 0 elements"),
        (with_tokens(contents={"int_contents": [1, 2, 3, 8]}), "index 8 is out of range"),
        ({"raw_input_contents": [bytes(16)]}, "1 entries for 2 inputs"),
        ({"raw_input_contents": [bytes(16), bytes(8)]}, "send one"),
        ({**copying("FP32"), "raw_input_contents": [bytes(15)]}, "has 15 bytes"),
        (copying("FP16", contents={"fp32_contents": [1] * 4}), "send raw_input_contents"),
        (copying("INT8", contents={"int_contents": [0, 0, 0, 128]}), "int_contents[3] is 128"),
        (copying("UINT8", contents={"uint_contents": [256, 0, 0, 0]}), "uint_contents[0] is 256"),
        ({"outputs": [{"name": "tokens"}]}, 'outputs[0].name is "tokens"'),
        ({"outputs": [{"name": "sums"}] * 2}, "repeats"),
    ],
}


def test_a_bad_call_gets_its_code_and_its_cause(stub):
    for code, cases in REFUSALS.items():
        for fields, cause in cases:
            with pytest.raises(grpc.RpcError) as caught:
                stub.ModelInfer({**CALL, **fields})
            assert cause in caught.value.details()
            assert caught.value.code().name == code, cause


def test_an_id_cannot_hold_memory_past_the_limits(stub):
    assert stub.ModelInfer({**CALL, "id": "x" * 1024}).id == "x" * 1024
    with pytest.raises(grpc.RpcError, match="id has 1025 bytes"):
        stub.ModelInfer({**CALL, "id": "x" * 1025})
    (reply,) = stub.ModelStreamInfer([{**CALL, "id": "x" * 1025}])
    assert "id has 1025 bytes" in reply.error_message
    assert not reply.infer_response.id


def test_a_stream_answers_in_order_and_goes_on_after_each_failure(stub):
    bad = [case for cases in REFUSALS.values() for case in cases]
    cases = [case for each in bad for case in (({}, ""), each)]
    calls = [{**CALL, **fields, "id": str(index)} for index, (fields, _) in enumerate(cases)]
    replies = stub.ModelStreamInfer(calls)
    for call, reply, (_, cause) in zip(calls, replies, cases, strict=True):
        assert reply.infer_response.id == call["id"]
        assert reply.infer_response.parameters["triton_final_response"].bool_param
        assert cause in reply.error_message
        assert bool(cause) == bool(reply.error_message)
        np.testing.assert_equal(outputs_of(reply.infer_response), {} if cause else EXPECTED)


def test_statistics_count_calls_rows_and_launches(start_server, model_dir, inference_file):
    server = start_server(f"--model_dir={model_dir / 'embedder'}")
    with grpc.insecure_channel(server.address) as channel:
        stub = Stub(inference_file, channel)
        (fresh,) = stub.ModelStatistics().model_stats
        assert (fresh.name, fresh.execution_count, fresh.last_inference) == ("embedder", 0, 0)
        began_ms = int(time.time() * 1000)
        for _ in range(3):
            stub.ModelInfer(CALL)
        with pytest.raises(grpc.RpcError):
            stub.ModelInfer({**CALL, "inputs": [TOKENS]})
        (used,) = stub.ModelStatistics({"name": "embedder"}).model_stats
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            stub.ModelStatistics({"name": "nobody"})
    stats = used.inference_stats
    assert (used.inference_count, used.execution_count) == (6, 3)
    assert (stats.success.count, stats.fail.count, stats.compute_infer.count) == (3, 1, 3)
    assert 0 < stats.compute_infer.ns < stats.success.ns
    assert used.last_inference >= began_ms


def test_tokens_and_limits_apply_to_it(start_server, model_dir, inference_file, tokens):
    flags = [f"--model_dir={model_dir / 'embedder'}", "--max_inflight_bytes=4000", *tokens.flags]
    with grpc.insecure_channel(start_server(*flags).address) as channel:
        stub = Stub(inference_file, channel)
        for method in inference_file.service[0].method:
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                getattr(stub, method.name)([CALL] if method.client_streaming else {})
        alice = tokens.metadata("alice")
        np.testing.assert_equal(outputs_of(stub.ModelInfer(CALL, metadata=alice)), EXPECTED)
        large = [
            {**TOKENS, "shape": [16, 40], "contents": {"int_contents": [0] * 640}},
            {**LENGTHS, "shape": [16], "contents": {"int_contents": [1] * 16}},
        ]
        with pytest.raises(grpc.RpcError, match="--max_inflight_bytes"):
            stub.ModelInfer({**CALL, "inputs": large}, metadata=alice)


def test_many_tensors_are_matched_by_name_in_any_order(
    client, serve, tmp_path, inference_file, rng
):
    g, count = kw.Graph(), 200
    for i in range(count):
        g.output(f"y{i}", -g.input(f"x{i}", [1]))
    client.compile(g).save(tmp_path / "wide")
    inputs = [
        {"name": f"x{i}", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [i]}}
        for i in rng.permutation(count).tolist()
    ]
    wanted = rng.permutation(count)[:150].tolist()
    call = {"model_name": "wide", "inputs": inputs, "outputs": [{"name": f"y{i}"} for i in wanted]}
    with grpc.insecure_channel(serve().address) as channel:
        outputs = outputs_of(Stub(inference_file, channel).ModelInfer(call))
    assert [(name, y.item()) for name, y in outputs.items()] == [(f"y{i}", -i) for i in wanted]


def test_an_unseeded_sampler_hides_its_seed_and_draws_afresh(
    client, serve, tmp_path, inference_file
):
    g = kw.Graph()
    g.output("tokens", g.sample(g.input("x", [8, 1000]), temperature=1.0))
    client.compile(g).save(tmp_path / "sampler")
    inputs = [{"name": "x", "datatype": "FP32", "shape": [8, 1000]}]
    call = {"model_name": "sampler", "inputs": inputs, "raw_input_contents": [bytes(32000)]}
    with grpc.insecure_channel(serve().address) as channel:
        stub = Stub(inference_file, channel)
        assert [x.name for x in stub.ModelMetadata({"name": "sampler"}).inputs] == ["x"]
        assert [x.name for x in stub.ModelConfig({"name": "sampler"}).config.input] == ["x"]
        assert len({stub.ModelInfer(call).raw_output_contents[0] for _ in range(4)}) == 4

"""What loading costs the client, and what is refused before it costs anything."""

import asyncio
import contextlib
import dataclasses
import gc
import json
import shutil
import tracemalloc
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from kernelwire import aio
from kernelwire.models import AsyncEncoder, Encoder, weights
from support.checkpoints import PROMPTS, edit_json, load, read_tensors, refused, write_tensors
from support.wire import wait_until

# 32 experts in each of two layers, 6 MiB in all.
MIXTRAL = {"num_local_experts": 32, "intermediate_size": 128}
DOWN = "layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def mixtral(decoders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    decoders.save_random(folder, "mixtral", stacked=True, **MIXTRAL)
    return folder


@dataclasses.dataclass
class Header:
    dtype: str
    shape: list
    data_offsets: list


@pytest.fixture
def hub(monkeypatch, mixtral, tmp_path):
    """Stands in for the hub, which has `source`. Downloads arrive in `snapshot`."""
    hub = SimpleNamespace(source=shutil.copytree(mixtral, tmp_path / "source"))
    hub.snapshot = tmp_path / "snapshot"
    hub.snapshot.mkdir()

    def download(_name, allow_patterns, **_):
        for pattern in allow_patterns:
            for path in hub.source.glob(pattern):
                shutil.copy(path, hub.snapshot)
        return hub.snapshot

    def headers(_name, **_):
        with (hub.source / "model.safetensors").open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        tensors = {key: Header(**entry) for key, entry in header.items() if "shape" in entry}
        files = {"model.safetensors": SimpleNamespace(tensors=tensors)}
        return SimpleNamespace(files_metadata=files)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", headers)
    return hub


@pytest.mark.parametrize("flag", ["max_resident_bytes", "max_tenant_resident_bytes"])
def test_a_model_that_does_not_fit_is_refused_before_its_download(start_server, hub, flag):
    with (
        start_server(f"--{flag}={5 << 20}").connect() as client,
        client.allocate([1 << 20], "int8"),
    ):
        with refused("RESOURCE_EXHAUSTED", f"take 6.1. MiB.*room for 4.00 MiB of its --{flag}"):
            load(client, "someone/model")
        assert not (hub.snapshot / "model.safetensors").exists()
        # It is the size on the server that counts.
        model = load(client, "someone/model", quantize="fp8", cache_tokens=64)
        assert model.logits(PROMPTS).shape == (3, 96)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "modernbert", "qwen3"])
def test_an_embedder_that_does_not_fit_is_refused_before_its_download(
    start_server, hub, model_type
):
    from reference import encoders

    hub.source = hub.source.with_name(model_type)
    encoders.save_random(hub.source, model_type, **encoders.FAMILIES[model_type])

    async def load_with_asyncio(address):
        async with aio.Client(address) as client:
            await AsyncEncoder.load(client, "someone/model")

    server = start_server("--max_resident_bytes=20000")
    with server.connect() as client, refused("RESOURCE_EXHAUSTED", "room for 0.02 MiB"):
        Encoder(client, "someone/model")
    with refused("RESOURCE_EXHAUSTED", "room for 0.02 MiB"):
        asyncio.run(load_with_asyncio(server.address))
    assert not (hub.snapshot / "model.safetensors").exists()


def test_a_local_model_that_does_not_fit_is_refused_before_any_upload(start_server, mixtral):
    with start_server(f"--max_resident_bytes={5 << 20}").connect() as client:
        with refused("RESOURCE_EXHAUSTED", "take 6.1. MiB.*room for 5.00 MiB") as failure:
            load(client, mixtral)
        assert failure.value.reason == "OUT_OF_MEMORY"
        assert client.server_info().memory.resident_tensors == 0


def test_a_cache_that_does_not_fit_is_refused_before_the_download(start_server, hub):
    # A token has a key and a value in each of 2 layers, of 2 heads of 16 floats: 512 bytes.
    with start_server(f"--max_resident_bytes={8 << 20}").connect() as client:
        with refused("RESOURCE_EXHAUSTED", "6.1. MiB, its cache_tokens take 2.00 MiB.*8.00 MiB"):
            load(client, "someone/model", cache_tokens=4096)
        assert not (hub.snapshot / "model.safetensors").exists()
        load(client, "someone/model", cache_tokens=4096, cache_dtype="float16")


@pytest.mark.parametrize("kind", [load, Encoder])
def test_a_load_that_fails_halfway_leaves_nothing_on_the_server(start_server, llama, kind):
    write_tensors(llama, read_tensors(llama) | {"model.norm.weight": np.full(64, 1e5, np.float32)})
    with start_server().connect() as client:
        with refused("INVALID_ARGUMENT", "too large for float16"):
            kind(client, llama, dtype="float16")
        assert client.server_info().memory.resident_bytes == 0


def test_a_model_that_the_server_refuses_to_bind_leaves_nothing_there(start_server, llama):
    with start_server("--max_bound_plans=1").connect() as client:
        first = load(client, llama, cache_tokens=64)
        held = client.server_info().memory.resident_bytes
        with refused("RESOURCE_EXHAUSTED", "max_bound_plans"):
            load(client, llama, cache_tokens=64)
        assert client.server_info().memory.resident_bytes == held
        first.release()


@pytest.mark.parametrize("kind", [load, Encoder])
def test_a_dropped_model_needs_no_garbage_collection(start_server, llama, kind, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with start_server().connect() as client:
        model = kind(client, llama)
        assert client.server_info().memory.resident_bytes > 0
        del model
        wait_until(lambda: client.server_info().memory.resident_bytes == 0)


def test_a_stream_outlives_its_model(client, llama):
    pieces = load(client, llama).stream(PROMPTS[0], 3, stop_tokens=[])
    (expected,) = load(client, llama).generate(PROMPTS[:1], 3, stop_tokens=[])
    assert [token for piece in pieces for token in piece.tokens] == expected


@pytest.mark.parametrize("progress", [True, False])
def test_an_upload_from_asyncio_shows_its_progress(server, llama, capsys, progress):
    async def upload():
        async with aio.Client(server.address) as client:
            await AsyncEncoder.load(client, llama, progress=progress)

    asyncio.run(upload())
    assert ("Uploading: 100%" in capsys.readouterr().err) == progress


@pytest.mark.parametrize("cause", ["hidden_act", "v_head.weight"])
def test_an_unknown_setting_or_tensor_is_refused_before_the_download(client, hub, cause):
    write_tensors(hub.source, read_tensors(hub.source) | {"v_head.weight": np.ones(4)})
    if cause == "hidden_act":
        edit_json(hub.source / "config.json", hidden_act="relu2")
    with refused("UNIMPLEMENTED", cause):
        load(client, "someone/model")
    assert not (hub.snapshot / "model.safetensors").exists()


@contextlib.contextmanager
def holding_less_than_a_layers_experts(folder):
    tracemalloc.start()
    try:
        yield
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < read_tensors(folder)[f"model.{DOWN}"].nbytes


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_layers_experts_go_up_one_at_a_time(client, mixtral, monkeypatch, quantize):
    expected = load(client, mixtral, quantize=quantize).logits(PROMPTS[:1])
    monkeypatch.setattr(weights, "_MAX_JOINED_BYTES", 1 << 16)
    with holding_less_than_a_layers_experts(mixtral):
        model = load(client, mixtral, quantize=quantize)
    np.testing.assert_array_equal(model.logits(PROMPTS[:1]), expected)


def test_a_layers_experts_are_saved_one_at_a_time(mixtral, tmp_path):
    model = load(None, mixtral)
    with holding_less_than_a_layers_experts(mixtral):
        model.save(tmp_path / "saved")
    saved = safetensors.numpy.load_file(tmp_path / "saved/weights.safetensors")
    np.testing.assert_array_equal(saved[DOWN], read_tensors(mixtral)[f"model.{DOWN}"])

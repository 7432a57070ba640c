"""Unmodified tritonclient, perf_analyzer and grpcurl, each on the real MiniLM."""

import base64
import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from numpy.testing import assert_allclose

import kernelwire as kw
from server.engine.models.small_models import model_call
from support import manual

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Hi.",
    "A remote call should run the whole model.",
    "Rain fell all night, and by morning the river had covered the lower field.",
    "Where is the station?",
    "The tide came in again. " * 5,
    "Two plus two is four.",
]
# Both are saved in float32. Embeddings have length 1, and the states' elements reach about 6.
EMBEDDING_TOLERANCE, STATE_TOLERANCE = 1e-5, 1e-4


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def shown(start, server=None):
    """The manual's code block that starts like this, aimed at `server`."""
    block = manual.block("serving-models.md", start)
    return block.replace(manual.ADDRESS, server.address) if server else block


@pytest.fixture(scope="module")
def triton(missing):
    """The variables that put Triton's programs, and their Python, first on PATH."""
    folder = Path(os.environ.get("KERNELWIRE_TRITON_CLIENTS", "/nonexistent"))
    if not (folder / "requirements.txt").exists():
        missing("Triton's clients are not installed; ./dev test does that")
    return {"PATH": f"{folder}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{folder}/lib"}


def run_triton_program(triton, *arguments, **options):
    program = Path(__file__).with_name("triton_program.py")
    return json.loads(run("python", program, *arguments, env=triton, **options))


@pytest.fixture(scope="module")
def onnx_file(missing):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(MINILM, "model.safetensors")
        return huggingface_hub.hf_hub_download(MINILM_ONNX, "onnx/model.onnx")
    except OSError as error:
        return missing(f"the model hub cannot be reached: {str(error).splitlines()[0]}")


@pytest.fixture(scope="module")
def minilm(launcher, onnx_file, tmp_path_factory):
    """A server of both models, saved just as the manual says."""
    folder = tmp_path_factory.mktemp("minilm")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        manual.run_python(shown("import kernelwire"), launcher.shared()[0])
    (folder / "model.onnx").symlink_to(onnx_file)
    command = shown("python -m kernelwire.onnx_backend").replace("python", sys.executable, 1)
    run("bash", "-c", command, cwd=folder)
    server = launcher.start(f"--model_dir={folder / 'models'}")
    yield server
    launcher.finish(server)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def reference(onnx_file):
    """For each sentence, the token ids, and the states and the embedding from transformers."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModel.from_pretrained(MINILM).double().requires_grad_(False)
    results = []
    for sentence in SENTENCES:
        ids = tokenizer(sentence, return_tensors="pt").input_ids
        states = model(ids).last_hidden_state.numpy()
        results.append((ids.numpy(), states, states.mean(1) / np.linalg.norm(states.mean(1))))
    return results


def encoder_inputs(ids):
    return {"tokens": ids, "lengths": np.array([ids.shape[1]])}


def onnx_inputs(ids):
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def test_our_names_numbers_and_types_are_those_in_tritonclient(triton, inference_file):
    def pool_of(*files):
        pool = descriptor_pool.DescriptorPool()
        for file in files:
            pool.Add(file)
        return pool

    files = map(bytes.fromhex, reversed(run_triton_program(triton, "descriptors")))
    theirs = pool_of(*map(descriptor_pb2.FileDescriptorProto.FromString, files))
    ours = pool_of(inference_file).FindFileByName(inference_file.name)

    def describe(field):
        parts = (field.message_type, field.enum_type, field.containing_oneof)
        return field.number, field.type, field.is_repeated, [each and each.name for each in parts]

    def signature(method):
        names = method.input_type.full_name, method.output_type.full_name
        return names, method.client_streaming, method.server_streaming

    messages = list(ours.message_types_by_name.values())
    for message in messages:
        messages += message.nested_types
        twin = theirs.FindMessageTypeByName(message.full_name)
        for field in message.fields:
            assert describe(field) == describe(twin.fields_by_name[field.name]), field.full_name
    for enum in ours.enum_types_by_name.values():
        twins = theirs.FindEnumTypeByName(enum.full_name).values_by_name
        assert all(value.number == twins[value.name].number for value in enum.values)
    (service,) = ours.services_by_name.values()
    assert len(service.methods) == 9
    for method in service.methods:
        assert signature(method) == signature(theirs.FindMethodByName(method.full_name))


@pytest.mark.parametrize("model", ["minilm", "minilm-onnx"])
def test_tritonclient_runs_minilm(triton, minilm, reference, model):
    is_onnx = model == "minilm-onnx"
    output = "last_hidden_state" if is_onnx else "embeddings"
    inputs = [(onnx_inputs if is_onnx else encoder_inputs)(ids) for ids, _, _ in reference]
    calls = json.dumps(inputs, default=np.ndarray.tolist)
    got = run_triton_program(triton, "infer", minilm.address, model, output, input=calls)

    assert (got["ready"], got["server"]) == ([True] * 3, "kernelwire")
    assert got["config"].get("max_batch_size", 0) == (64 if is_onnx else 0)
    assert got["config"]["output"][0]["dims"] == ["-1", "384"]
    assert int(got["statistics"]["inference_count"]) >= 2 * len(SENTENCES)
    for way in ("unary", "streamed"):
        for index, (_, states, embedding) in enumerate(reference):
            expected, atol = (
                (states, STATE_TOLERANCE) if is_onnx else (embedding, EMBEDDING_TOLERANCE)
            )
            assert_allclose(got[way][str(index)], expected, rtol=0, atol=atol, err_msg=way)


def test_the_manuals_tritonclient_program_runs(triton, minilm, reference):
    program = shown("import numpy as np\nimport triton", minilm)
    printed = json.loads(run("python", "-c", program, env=triton))
    assert_allclose(printed, reference[0][2][0, :3], rtol=0, atol=EMBEDDING_TOLERANCE)


@pytest.mark.parametrize(
    ("start", "flags"), [("-i", ""), ("-i", "--async --streaming"), ("-m minilm", "")]
)
def test_perf_analyzer_measures_minilm(triton, minilm, tmp_path, start, flags):
    command = shown(f"perf_analyzer {start}", minilm).strip()
    # By a count of calls and with any spread, so that a loaded machine only makes it slower.
    brief = "--measurement-mode=count_windows --measurement-request-count=8 -s 999 -f report.csv"
    printed = run("bash", "-c", f"{command} {flags} {brief}", env=triton, cwd=tmp_path)
    with (tmp_path / "report.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["Inferences/Second"]) > 0, printed
    assert float(row["Server Compute Infer"]) > 0, printed
    assert re.search(r"Successful request count: [1-9]", printed), printed


def test_kernelwire_load_measures_minilm(minilm, tmp_path):
    brief = f"--server={minilm.address} --warmup=0s --duration=100ms --timeout=5m"
    run("bash", "-c", f"{shown('kernelwire load').strip()} {brief}", cwd=tmp_path)
    steps = json.loads((tmp_path / "minilm.json").read_text())["steps"]
    assert [step["calls"] == step["ok"] > 0 for step in steps] == [True, True]


def test_the_onnx_page_runs_minilm(server, onnx_file, reference, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").symlink_to(onnx_file)
    monkeypatch.chdir(tmp_path)
    states = manual.run_python(manual.block("onnx.md", "import"), server)["states"]
    assert_allclose(states, reference[0][1], rtol=0, atol=STATE_TOLERANCE)


def test_grpcurl_runs_minilm(minilm, reference, missing):
    if not shutil.which("grpcurl"):
        missing("grpcurl is not installed")
    reply = json.loads(run("bash", "-c", shown("grpcurl", minilm)))
    assert reply["id"] == "hi"
    assert reply["outputs"] == [{"name": "embeddings", "datatype": "FP32", "shape": ["1", "384"]}]
    (raw,) = reply["raw_output_contents"]
    embedding = np.frombuffer(base64.b64decode(raw), np.float32)
    assert_allclose(embedding, reference[0][2][0], rtol=0, atol=EMBEDDING_TOLERANCE)


@pytest.mark.parametrize("model", ["minilm", "minilm-onnx"])
def test_padding_leaves_minilms_results_as_they_are(minilm, reference, model):
    is_onnx = model == "minilm-onnx"
    requests = []
    for ids, _, _ in reference:
        inputs = (onnx_inputs if is_onnx else encoder_inputs)(ids)
        inputs = {name: a.astype(np.int64 if is_onnx else np.int32) for name, a in inputs.items()}
        call = model_call(model, inputs, return_timings=True)
        requests.append(kw.proto.ExecuteStreamRequest(call=call))

    client, largest_batch = minilm.connect(), 0
    while largest_batch < 3:  # Whether calls wait depends on timing.
        replies = list(client.rpc.ExecuteStream(iter(requests)))
        for reply, (_, states, embedding) in zip(replies, reference, strict=True):
            expected, atol = (
                (states, STATE_TOLERANCE) if is_onnx else (embedding, EMBEDDING_TOLERANCE)
            )
            data = reply.result.outputs[0].data
            got = np.frombuffer(data.raw, np.float32).reshape(data.dims)
            assert_allclose(got, expected, rtol=0, atol=atol)
            largest_batch = max(largest_batch, reply.result.timings.batched_calls)

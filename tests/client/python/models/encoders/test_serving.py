"""How calls reach the server: split and ragged, merged for a saved model, and from asyncio."""

import asyncio
import functools
import shutil

import numpy as np
import pytest

import kernelwire as kw
import kernelwire.aio
from kernelwire._execution.call import Call
from kernelwire.models import AsyncClassifier, AsyncEncoder, Classifier, Encoder
from reference.accuracy import assert_accurate
from support.checkpoints import edit_json, refused

TEXTS = [" ".join(["cat", "dog", "bird"][n % 3 :] + ["fish"] * (n % 11)) for n in range(24)]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
FLOAT32 = {"dtype": "float32", "progress": False}
# In float32, the order of the layers' longest sum decides the error of so few values.
assert_outputs = functools.partial(assert_accurate, sum_length=80)


def mean(states):
    return states.mean(0)


@pytest.fixture
def expected(oracle, embedder, reranker):
    """The embeddings of TEXTS, and the logits of PAIRS."""
    sequences = [each["input_ids"] for each in oracle.tokenized(embedder, TEXTS)]
    return (
        oracle.embeddings(embedder, sequences, "float32", mean),
        oracle.logits(reranker, oracle.tokenized(reranker, PAIRS), "float32"),
    )


@pytest.mark.parametrize(
    "limits", [{}, {"max_batch": 2}, {"max_tokens": 50}, {"max_tokens": 1}], ids=str
)
def test_calls_keep_to_their_limits_and_hold_no_padding(client, oracle, saved, monkeypatch, limits):
    sequences = [list(range(length)) for length in (1, 60, 3, 20, 20, 2, 9, 31, 1)]
    encoder = Encoder(client, saved("bert"), **FLOAT32, **limits)
    calls, finish = [], Call.finish

    def record(call, reply):
        sizes = {binding.uid: binding.data.dims[0] for binding in call.request.bindings}
        calls.append([sizes[encoder.plan.inputs[name].uid] for name in ("tokens", "offsets")])
        return finish(call, reply)

    monkeypatch.setattr(Call, "finish", record)
    embeddings = encoder.embed(sequences)
    assert_outputs(embeddings, *oracle.embeddings(saved("bert"), sequences, "float32", mean))
    assert sum(tokens for tokens, _ in calls) == sum(map(len, sequences))
    assert (len(calls) == 1) == (not limits)
    for tokens, offsets in calls:
        assert offsets - 1 <= limits.get("max_batch", 128)
        assert offsets == 2 or tokens <= limits.get("max_tokens", 16384)


async def call_until_merged(server, name):
    """Whether calls wait depends on timing. Only pytest's own timeout ends the attempts."""
    async with kw.aio.Client(server.address) as client:
        model = await client.model(name)
        rows = dict.fromkeys(
            model.inputs.keys() & {"tokens", "token_types"}, np.ones((4, 99), "i4")
        )
        inputs = {**rows, "lengths": np.int32([99, 1, 50, 7])}
        merged = 1
        while merged == 1:
            calls = (model.run(inputs, return_timings=True) for _ in range(8))
            merged = max(each.timings.batched_calls for each in await asyncio.gather(*calls))


def test_saved_models_take_text_and_share_launches(
    start_server, embedder, reranker, expected, tmp_path
):
    Encoder(None, embedder, pooling="mean", **FLOAT32).save(tmp_path / "models/embedder")
    Classifier(None, reranker, **FLOAT32).save(tmp_path / "models/reranker")
    for checkpoint in (embedder, reranker):
        shutil.rmtree(checkpoint)
    server = start_server(f"--model_dir={tmp_path / 'models'}", "--max_batch_launches=1")

    async def call_one_by_one():
        async with kw.aio.Client(server.address) as client:
            encoder, ranker = await client.encoder("embedder"), await client.classifier("reranker")
            embeddings = await asyncio.gather(*(encoder.embed([text]) for text in TEXTS))
            logits = await asyncio.gather(*(ranker.logits([pair]) for pair in PAIRS))
            return np.concatenate(embeddings), np.concatenate(logits)

    for actual, reference in zip(asyncio.run(call_one_by_one()), expected, strict=True):
        assert_outputs(actual, *reference)
    asyncio.run(call_until_merged(server, "embedder"))
    asyncio.run(call_until_merged(server, "reranker"))

    with server.connect() as client:
        assert_outputs(client.classifier("reranker").logits(PAIRS), *expected[1])
        assert client.classifier("reranker").labels == ["LABEL_0"]
        with refused("INVALID_ARGUMENT", r"'reranker' gives \['logits'\]"):
            client.encoder("reranker")
        with refused("NOT_FOUND", "other"):
            client.classifier("other")


def test_a_saved_tokenizer_is_the_checkpoints_or_absent(start_server, saved, embedder, tmp_path):
    models = tmp_path / "models"
    edit_json(embedder / "tokenizer_config.json", split_special_tokens=True)
    Encoder(None, embedder, **FLOAT32).save(models / "splitting")
    Encoder(None, saved("bert"), **FLOAT32).save(models / "without")
    edit_json(embedder / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.warns(UserWarning, match="only token ids.*BertJapaneseTokenizer"):
        Encoder(None, embedder, **FLOAT32).save(models / "unknown")

    with start_server(f"--model_dir={models}").connect() as client:
        assert client.encoder("splitting").tokenizer.encode("[MASK] Cat").ids == [2, 1, 1, 1, 5, 3]
        for name in ("without", "unknown"):
            assert client.encoder(name).embed([[2, 5, 3]]).shape == (1, 64)
            with refused("INVALID_ARGUMENT", "saved without a tokenizer"):
                client.encoder(name).embed(["cat"])


def test_without_a_client_a_model_only_saves(embedder):
    with refused("INVALID_ARGUMENT", "without a client"):
        Encoder(None, embedder).embed(["cat"])


def test_asyncio_loads_calls_and_releases(server, embedder, reranker, expected, tmp_path):
    async def run():
        async with kw.aio.Client(server.address) as client:
            with pytest.raises(TypeError, match=r"AsyncEncoder\.load"):
                Encoder(client, embedder)
            encoder, classifier = await asyncio.gather(
                AsyncEncoder.load(client, embedder, max_batch=5, **FLOAT32),
                AsyncClassifier.load(client, reranker, **FLOAT32),
            )
            assert_outputs(await encoder.embed(TEXTS), *expected[0])
            assert_outputs(await classifier.logits(PAIRS), *expected[1])
            [only] = await classifier.rank(TEXTS[0], TEXTS[-1:])
            assert only == (0, pytest.approx(expected[1][0][0, 0], abs=1e-5))
            await classifier.save(tmp_path / "saved")
            await encoder.release()
            with pytest.raises(kw.Error):
                await encoder.embed(TEXTS)

    asyncio.run(run())
    assert (tmp_path / "saved/tokenizer.json").exists()

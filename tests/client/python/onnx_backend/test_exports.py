"""Exports of real architectures, against transformers, each from one plan at several sizes."""

import io
import warnings

import numpy as np
import pytest

from kernelwire import onnx_backend

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def export(torch, model, forward, examples, dynamic_axes):
    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": lambda _, *args: forward(*args)})()
    wrapper.model = model
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The tracer warns of every Python branch.
        torch.onnx.export(
            wrapper.eval(),
            tuple(examples),
            file,
            dynamo=False,
            opset_version=17,
            input_names=list(dynamic_axes),
            dynamic_axes=dynamic_axes,
        )
    return file.getvalue()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_padded_batches(client, torch, transformers, family, attention):
    config = transformers.AutoConfig.for_model(family, **SIZES, intermediate_size=48)
    config.use_cache = False
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()

    def forward(ids, mask):
        return model(input_ids=ids, attention_mask=mask)[0]

    def batch(rows, length):
        mask = torch.arange(length) < length - torch.arange(rows)[:, None]
        return torch.randint(50, (rows, length)), mask.long()

    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
    prepared = onnx_backend.prepare(export(torch, model, forward, batch(2, 5), axes), client=client)
    for size in [(1, 1), (3, 9), (2, 40)]:
        inputs = batch(*size)
        np.testing.assert_allclose(prepared.run(inputs)[0], forward(*inputs), atol=2e-5)


def test_llama_decodes_with_a_past(client, torch, transformers):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=48, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()

    def forward(ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    def step(rows, new, past):
        mask = torch.ones(rows, past[0].shape[2] + new, dtype=torch.long)
        return torch.randint(50, (rows, new)), mask, *past

    axes = {"ids": {0: "batch", 1: "new"}, "mask": {0: "batch", 1: "total"}}
    axes |= {f"past{index}": {0: "batch", 2: "past"} for index in range(4)}
    example = step(2, 3, [torch.randn(2, 2, 4, 8) for _ in range(4)])
    prepared = onnx_backend.prepare(export(torch, model, forward, example, axes), client=client)
    past = [torch.zeros(3, 2, 0, 8)] * 4
    for new in (6, 1, 1, 2):
        inputs = step(3, new, past)
        _, *past = expected = forward(*inputs)
        for actual, wanted in zip(prepared.run(inputs), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-5)


def test_minilm_matches_its_reference(client, request):
    hub = pytest.importorskip("huggingface_hub")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {str(error).splitlines()[0]}")
    request.getfixturevalue("torch")
    transformers = request.getfixturevalue("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModel.from_pretrained(name)
    texts = ["Hi.", "A remote call should run the whole model.", "Rain fell all night. " * 12]
    batches = [texts[:1], texts[:2], texts, texts[:2] * 4, ["The tide came in again. " * 50]]

    cosines = []
    with onnx_backend.prepare(path, client=client) as prepared:
        for batch in batches:
            tokens = tokenizer(batch, padding=True, return_tensors="pt")
            mask = tokens["attention_mask"].numpy().astype(bool)
            states = [prepared.run(tokens)["last_hidden_state"], reference(**tokens)[0].numpy()]
            # Each token's state, and each text's pooled embedding.
            a, b = (np.vstack([s[mask], s.sum(1, where=mask[..., None])]) for s in states)
            a, b = (
                v / np.linalg.norm(v, axis=1, keepdims=True)
                for v in (a.astype("f8"), b.astype("f8"))
            )
            cosines.append((a * b).sum(1).min())
    assert np.min(cosines) >= 0.999, cosines

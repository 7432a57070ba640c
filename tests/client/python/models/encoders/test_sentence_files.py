"""The files that sentence-transformers stores beside a model are applied, or refused."""

import codecs
import json

import numpy as np
import pytest

from kernelwire.models import Encoder
from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS, edit_json, refused, save_words, write_tensors

# Of a sequence's [tokens, width], from position `first` on.
POOLS = {
    "cls": lambda h, first: h[first],
    "max": lambda h, first: h[first:].max(0),
    "mean": lambda h, first: h[first:].mean(0),
    "mean_sqrt_len_tokens": lambda h, first: h[first:].sum(0) / np.sqrt(len(h) - first),
    "weightedmean": lambda h, first: np.average(h[first:], 0, np.arange(first, len(h)) + 1),
    "lasttoken": lambda h, first: h[-1],
}


@pytest.fixture
def bert(reference, tmp_path):
    reference.save_random(tmp_path, "bert")
    save_words(tmp_path)
    return tmp_path


def save_modules(folder, *kinds, package="sentence_transformers.models"):
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"{package}.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize(
    ("tokenizer_config", "sentence_config", "kept"),
    [
        ({}, {}, [1, 4] + [5] * 62),
        ({"model_max_length": 10**30}, {}, [1, 4] + [5] * 62),
        ({"model_max_length": 3}, {}, [1, 4, 5]),
        ({"model_max_length": "3", "truncation_side": "left"}, {}, [1, 5, 6]),
        ({"model_max_length": 3}, {"max_seq_length": 4.0}, [1, 4, 5, 5]),
        ({}, {"max_seq_length": 3, "do_lower_case": True}, [1, 3, 5]),
    ],
)
def test_an_encoder_prepares_text_as_its_files_say(
    client, bert, tokenizer_config, sentence_config, kept
):
    edit_json(bert / "tokenizer_config.json", **tokenizer_config)
    edit_json(bert / "sentence_bert_config.json", **sentence_config)
    for path in bert.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    encoder = Encoder(client, bert, max_batch=np.uint8(2))
    text = "Cat " + "dog " * 80 + "bird"
    np.testing.assert_array_equal(encoder.embed(np.array([text])), encoder.embed(np.uint16([kept])))


def pooled(encoder, sentences, modes, first=0):
    states = [each.astype(np.float64) for each in encoder.hidden_states(sentences)]
    return np.array([np.concatenate([POOLS[mode](h, first) for mode in modes]) for h in states])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("stored", "modes"),
    [
        ({}, ["mean"]),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["cls"]),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, ["max", "lasttoken"]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, ["mean_sqrt_len_tokens"]),
        ({"pooling_mode_weightedmean_tokens": True}, ["weightedmean"]),
        ({"pooling_mode": ["mean", "cls"]}, ["mean", "cls"]),
        ({"pooling_mode": "cls", "pooling_mode_max_tokens": True}, ["cls"]),
    ],
    ids=str,
)
def test_an_encoder_pools_as_its_files_say(client, bert, stored, modes):
    save_modules(bert, "Transformer", "Pooling")
    edit_json(bert / "1_Pooling/config.json", **stored)
    encoder = Encoder(client, bert, dtype="float32")
    assert_accurate(encoder.embed(PROMPTS), pooled(encoder, PROMPTS, modes), sum_length=19)


@pytest.mark.parametrize(
    ("options", "finish"),
    [
        ({}, lambda rows: unit(rows)[:, :40]),
        ({"normalize": True}, lambda rows: unit(rows[:, :40])),
        ({"normalize": False, "pooling": "lasttoken"}, lambda rows: rows[:, :40]),
    ],
)
def test_embeddings_are_normalized_and_truncated(client, bert, options, finish):
    save_modules(bert, "Transformer", "Pooling", "Normalize")
    edit_json(bert / "1_Pooling/config.json")
    edit_json(bert / "config_sentence_transformers.json", truncate_dim=40)
    encoder = Encoder(client, bert, dtype="float32", **options)
    expected = finish(pooled(encoder, PROMPTS, [options.get("pooling", "mean")]))
    assert_accurate(encoder.embed(PROMPTS), expected, sum_length=64)


def save_dense(folder, rng, shapes, **settings):
    outputs, inputs = shapes["linear.weight"]
    edit_json(folder / "config.json", in_features=inputs, out_features=outputs, **settings)
    tensors = {name: np.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    write_tensors(folder, tensors)
    return tensors.values()


def test_dense_layers_follow_the_pooling(client, bert, rng):
    save_modules(bert, "Transformer", "Pooling", "Dense", "Dense", "Dense", "Normalize")
    edit_json(bert / "1_Pooling/config.json")
    w1, b1 = save_dense(bert / "2_Dense", rng, {"linear.weight": (48, 64), "linear.bias": (48,)})
    plain = {"bias": False, "use_residual": True, "activation_function": "torch.nn.Identity"}
    [w2] = save_dense(bert / "3_Dense", rng, {"linear.weight": (48, 48)}, **plain)
    plain["activation_function"] = "torch.nn.modules.activation.ReLU"
    shapes = dict.fromkeys(["linear.weight", "residual.weight"], (32, 48))
    w3, shortcut = save_dense(bert / "4_Dense", rng, shapes, **plain)

    encoder = Encoder(client, bert, dtype="float32")
    x = np.tanh(pooled(encoder, PROMPTS, ["mean"]) @ w1.T + b1)
    x = x + x @ w2.T
    expected = unit(np.maximum(x @ w3.T, 0) + x @ shortcut.T)
    assert_accurate(encoder.embed(PROMPTS), expected, sum_length=64)


@pytest.mark.parametrize(
    ("settings", "code", "named"),
    [
        ({"activation_function": "mine.Tanh"}, "UNIMPLEMENTED", "mine.Tanh"),
        ({"module_input_name": "token_embeddings"}, "UNIMPLEMENTED", "module_input_name"),
        ({"bias": False}, "UNIMPLEMENTED", "2_Dense .*linear.bias"),
        ({"use_residual": True}, "INVALID_ARGUMENT", "residual.weight"),
    ],
)
def test_a_dense_layer_that_does_not_fit_is_refused(client, bert, rng, settings, code, named):
    save_modules(bert, "Transformer", "Pooling", "Dense")
    edit_json(bert / "1_Pooling/config.json")
    save_dense(bert / "2_Dense", rng, {"linear.weight": (8, 64), "linear.bias": (8,)}, **settings)
    with refused(code, named):
        Encoder(client, bert)


def save_prompts(folder, include_prompt):
    save_modules(folder, "Transformer", "Pooling")
    pooling = {"pooling_mode": list(POOLS), "include_prompt": include_prompt}
    edit_json(folder / "1_Pooling/config.json", **pooling)
    prompts = {"prompts": {"query": "query: ", "pet": "cat "}, "default_prompt_name": "pet"}
    edit_json(folder / "config_sentence_transformers.json", **prompts)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_go_before_the_text(client, start_server, embedder, tmp_path, include_prompt):
    save_prompts(embedder, include_prompt)
    encoder = Encoder(client, embedder, dtype="float32")
    encoder.save(tmp_path / "models/prompted")
    # Each choice, and the ids up to the text.
    choices = [({}, [2, 5]), ({"prompt_name": "query"}, [2, 9, 10]), ({"prompt": ""}, [2])]
    with start_server(f"--model_dir={tmp_path / 'models'}").connect() as other:
        served = other.encoder("prompted")
        assert served.prompts == encoder.prompts == {"query": "query: ", "pet": "cat "}
        for choice, start in choices:
            first = 0 if include_prompt or start == [2] else len(start)
            expected = pooled(encoder, [[*start, 6, 3], [*start, 7, 8, 6, 3]], POOLS, first)
            for model in (encoder, served):
                embeddings = model.embed(["dog", "bird fish dog"], **choice)
                assert_accurate(embeddings, expected, sum_length=64)


@pytest.mark.parametrize(
    ("sentence", "choice", "cause"),
    [
        ("dog", {"prompt_name": "passage"}, r"'passage'; the model has \['query', 'pet'\]"),
        ("dog", {"prompt_name": "query", "prompt": "cat"}, "both"),
        ("dog", {"prompt": 3}, "prompt is 3"),
        ([2, 6, 3], {"prompt_name": "query"}, "sequence 0 is not text"),
        (("cat", "dog"), {}, "sequence 0 is .*expected text or a list of token ids"),
    ],
)
def test_a_mistaken_prompt_is_refused(client, embedder, sentence, choice, cause):
    save_prompts(embedder, True)
    with refused("INVALID_ARGUMENT", cause):
        Encoder(client, embedder).embed([sentence], **choice)


@pytest.mark.parametrize(
    ("file", "setting", "value", "named"),
    [
        ("config_sentence_transformers.json", "model_type", "SparseEncoder", "SparseEncoder"),
        ("sentence_bert_config.json", "transformer_task", "fill-mask", "transformer_task"),
        ("sentence_bert_config.json", "tokenizer_args", {"do_lower_case": True}, "tokenizer_args"),
        ("1_Pooling/config.json", "pooling_mode_median_tokens", True, "median"),
        ("1_Pooling/config.json", "pooling_mode", ["cls", "median"], "median"),
        ("2_Normalize/config.json", "module_input_name", "token_embeddings", "module_input_name"),
    ],
)
def test_an_unknown_setting_of_an_encoder_is_refused(client, bert, file, setting, value, named):
    save_modules(bert, "Transformer", "Pooling", "Normalize")
    edit_json(bert / "1_Pooling/config.json")
    edit_json(bert / file, **{setting: value})
    with refused("UNIMPLEMENTED", named):
        Encoder(client, bert)


def test_unknown_modules_are_refused(client, bert):
    save_modules(bert, "Transformer", "Pooling", "LayerNorm")
    with refused("UNIMPLEMENTED", "LayerNorm"):
        Encoder(client, bert)
    save_modules(bert, "Transformer", "Pooling", package="custom_code")
    with refused("UNIMPLEMENTED", "custom_code.Transformer"):
        Encoder(client, bert)


@pytest.mark.parametrize(
    "damage",
    [{"model": None}, {"normalizer": {"type": "Precompiled", "precompiled_charsmap": 1}}],
    ids=str,
)
def test_a_tokenizer_with_a_broken_step_is_named(client, bert, damage):
    edit_json(bert / "tokenizer.json", **damage)
    with refused("INVALID_ARGUMENT", "tokenizer.json is no usable tokenizer"):
        Encoder(client, bert).embed(["cat"])


def test_text_that_is_not_unicode_is_refused(client, bert):
    with refused("INVALID_ARGUMENT", "surrogates"):
        Encoder(client, bert).embed(["cat \udc80"])

"""How `generate` chooses tokens and when it stops."""

import numpy as np
import pytest

from kernelwire.models import Sampling
from support.checkpoints import PROMPTS, edit_json, load, refused, save_words


def draw(model, prompts=PROMPTS, count=8, **settings):
    return model.generate(prompts, count, sampling=Sampling(**settings), stop_tokens=[])


def until(stop, sequences):
    return [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in sequences]


def test_sampling_follows_its_seed_and_settings(client, llama):
    model = load(client, llama)
    assert draw(model, seed=1) == draw(model, seed=1) != draw(model, seed=2)
    greedy = model.generate(PROMPTS, 8, stop_tokens=[])
    assert draw(model, top_k=1) == draw(model, top_p=1e-6) == draw(model, temperature=0) == greedy
    assert draw(model, min_p=1) == greedy
    assert draw(model, top_k=50) != greedy


def test_sampling_without_a_seed_differs_from_call_to_call(client, llama):
    model, sampling = load(client, llama), Sampling()
    first, second = (model.generate(PROMPTS, 8, sampling=sampling, stop_tokens=[]) for _ in "12")
    assert first != second


@pytest.mark.parametrize("limits", [{}, {"max_batch": 2}, {"cache_tokens": 32}], ids=str)
def test_a_seeded_prompt_gets_the_same_tokens_in_any_company(client, llama, limits):
    alone = load(client, llama)
    expected = [draw(alone, [prompt], seed=42)[0] for prompt in PROMPTS]
    model = load(client, llama, page_size=4, **limits)
    assert draw(model, PROMPTS, seed=42) == expected
    assert draw(model, PROMPTS[::-1], seed=42) == expected[::-1]


def test_copies_of_a_prompt_draw_apart_and_more_tokens_only_extend(client, llama):
    model = load(client, llama, max_batch=2)
    long = draw(model, [[7]] * 4, 12, temperature=2, seed=0)
    assert len(set(map(tuple, long))) == 4
    assert draw(model, [[7]] * 3, 5, temperature=2, seed=0) == [tokens[:5] for tokens in long[:3]]


@pytest.mark.parametrize(
    "stored", [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.4}, {"temperature": 0.2}], ids=str
)
def test_sampling_defaults_to_the_checkpoints_settings(client, llama, stored):
    plain = load(client, llama)
    edit_json(llama / "generation_config.json", do_sample=True, **stored)
    model = load(client, llama)
    assert draw(model, seed=1) == draw(plain, seed=1, **stored) != draw(plain, seed=1)
    assert draw(model, seed=1, temperature=1, top_k=0, top_p=1, min_p=0) == draw(plain, seed=1)


@pytest.mark.parametrize("limits", [{}, {"max_tokens": 5, "max_batch": 2}], ids=str)
@pytest.mark.parametrize("penalty", [1.5, 0.7])
def test_the_repetition_penalty_is_that_of_transformers(client, reference, llama, penalty, limits):
    plain = reference.greedy(llama, PROMPTS, 20)
    edit_json(llama / "generation_config.json", repetition_penalty=penalty)
    expected = reference.greedy(llama, PROMPTS, 20)
    assert load(client, llama, **limits).generate(PROMPTS, 20, stop_tokens=[]) == expected != plain


def test_an_old_checkpoint_keeps_generation_settings_in_its_config(client, reference, llama):
    (llama / "generation_config.json").unlink()
    edit_json(llama / "config.json", repetition_penalty=1.5, num_beams=1, min_length=0)
    expected = reference.greedy(llama, PROMPTS, 20)
    assert load(client, llama).generate(PROMPTS, 20, stop_tokens=[]) == expected


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("suppress_tokens", [5]),
        ("bad_words_ids", [[5]]),
        ("min_new_tokens", 4),
        ("forced_eos_token_id", 0),
        ("stop_strings", ["\n"]),
        ("cache_implementation", "quantized"),
        ("typical_p", 0.5),
    ],
)
def test_a_generation_setting_is_refused_until_the_caller_unsets_it(client, llama, setting, value):
    expected = draw(load(client, llama), seed=1)
    edit_json(llama / "generation_config.json", **{setting: value})
    with refused("UNIMPLEMENTED", f"generation_config.json: {setting}"):
        draw(load(client, llama))
    assert draw(load(client, llama, generation_config={setting: None}), seed=1) == expected


def test_each_sequence_ends_at_its_own_stop_token(client, llama):
    model = load(client, llama)
    whole = model.generate(PROMPTS, 12, stop_tokens=[])
    stop = whole[0][3]
    told = [[] for _ in PROMPTS]
    stopped = model.generate(
        PROMPTS, 12, stop_tokens=[stop], on_token=lambda index, token: told[index].append(token)
    )
    assert stopped == told == until(stop, whole)


def test_a_stop_token_may_be_spelled_in_many_ways(client, llama):
    import tokenizers
    import torch

    model = load(client, llama)
    whole = model.generate(PROMPTS, 12, stop_tokens=[])
    stop = whole[0][3]
    words = tokenizers.models.WordLevel({"<end>": stop}, unk_token="<end>")
    tokenizers.Tokenizer(words).save(str(llama / "tokenizer.json"))
    for given in (stop, np.uint8(stop), np.array([stop]), torch.tensor([stop]), "<end>", ["<end>"]):
        assert model.generate(PROMPTS, 12, stop_tokens=given) == until(stop, whole), given
    for stored in (stop, str(stop), float(stop), [str(stop)]):
        edit_json(llama / "generation_config.json", eos_token_id=stored)
        assert load(client, llama).generate(PROMPTS, 12) == until(stop, whole), stored


@pytest.mark.parametrize("token", ["cat dog", "zebra", "", None, 2.5, -1, 96, [2]], ids=repr)
def test_a_stop_token_that_could_never_match_is_refused(client, llama, token):
    save_words(llama)
    with refused("INVALID_ARGUMENT", "stop_tokens"):
        load(client, llama).generate(PROMPTS, 4, stop_tokens=[token])


def test_an_end_token_that_is_no_id_is_refused(client, llama):
    edit_json(llama / "generation_config.json", eos_token_id="</s>")
    with refused("INVALID_ARGUMENT", "generation_config.json: eos_token_id is '</s>'"):
        load(client, llama)


def test_numpy_values_do_as_well_as_pythons(client, llama):
    sizes = {"cache_tokens": 250, "page_size": 4, "max_batch": 2, "max_tokens": 200}
    prompts = [[5, 6, 7], [8, 9, 10], [11, 12, 13]]
    expected = draw(load(client, llama, **sizes), prompts, 40, temperature=0.5, top_k=9, seed=3)
    model = load(client, llama, **{name: np.uint8(size) for name, size in sizes.items()})
    settings = {"temperature": np.float16(0.5), "top_k": np.array(9), "seed": np.uint64(3)}
    assert draw(model, np.uint16(prompts), np.int8(40), **settings) == expected
    assert draw(model, (list(row) for row in np.int64(prompts)), 40, **settings) == expected
    logits = model.logits(np.uint64(prompts[:1]), greedy_tokens=np.uint8(2))
    np.testing.assert_array_equal(logits, model.logits(prompts[:1], greedy_tokens=2))


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": -1}, {"temperature": "1"}, {"top_k": 1.5}, {"top_p": 2}, {"seed": 0.5}),
        *({"min_p": 2}, {"repetition_penalty": 0}, {"presence_penalty": np.nan}),
        *({"frequency_penalty": np.inf}, {"logit_bias": {96: 1}}, {"logit_bias": [1]}),
    ],
    ids=str,
)
def test_a_bad_sampling_setting_is_named(client, llama, settings):
    with refused("INVALID_ARGUMENT", f"{next(iter(settings))} is"):
        draw(load(client, llama), **settings)


def test_a_rendered_chat_template_gets_no_second_bos(client, reference, llama):
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }} {% endfor %}"
    save_words(llama, chat_template=template)
    tokenizer, model = reference.tokenizer(llama), load(client, llama)
    chat = [{"role": "user", "content": "cat dog"}]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False), "cat cat", ""]
    ids = [tokenizer.apply_chat_template(chat)["input_ids"], *tokenizer(texts[1:])["input_ids"]]
    assert ids == [[1, 3, 5], [1, 3, 3], [1]]
    for text, tokens in zip(texts, ids, strict=True):
        np.testing.assert_array_equal(model.logits([text]), model.logits([tokens]))

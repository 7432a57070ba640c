"""Whatever the server's scheduler does with a request, it gets the tokens of transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelwire.models import LanguageModel, Sampling
from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS, load, refused, save_words
from support.metrics import metric

COUNT = 24
# The last two repeat themselves, which invites speculation.
ALL_PROMPTS = [*PROMPTS, [*range(3, 20), 50], [4, 5, 6] * 9, [8] * 30]


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    reference.save_random(folder, "llama")
    save_words(folder, chat_template="{{ bos_token }}{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def expected(reference, folder):
    return reference.greedy(folder, ALL_PROMPTS, COUNT)


@pytest.fixture
def watched(start_server):
    return start_server("--metrics_listen=127.0.0.1:0")


@pytest.mark.parametrize(
    "limits",
    [
        {"cache_tokens": 8192},
        {"page_size": 4, "cache_tokens": 64},
        {"page_size": 4, "cache_tokens": 8192, "max_tokens": 7},
    ],
    ids=["roomy", "pre-empted", "chunked"],
)
def test_a_prompt_gets_its_tokens_alone_and_among_100_callers(watched, folder, expected, limits):
    with load(watched.connect(), folder, **limits) as model:

        def generate(prompt):
            return model.generate([prompt], COUNT, stop_tokens=[])[0]

        assert list(map(generate, ALL_PROMPTS)) == expected
        with ThreadPoolExecutor(102) as pool:
            assert list(pool.map(generate, 17 * ALL_PROMPTS)) == 17 * expected
    is_cramped = limits.get("cache_tokens") == 64
    assert (metric(watched, "preemptions_total") > 0) == is_cramped


def test_a_prefix_that_was_read_before_is_a_hit(client, folder, expected):
    model = load(client, folder, page_size=4)
    first, second = (model.complete(ALL_PROMPTS[i], COUNT, stop_tokens=[]) for i in (0, 3))
    assert (first.cached_tokens, second.cached_tokens) == (0, 16)
    assert [first.tokens, second.tokens] == [expected[0], expected[3]]


def test_a_sequence_that_repeats_itself_gets_its_tokens(watched, reference, folder):
    prompts = ALL_PROMPTS[-3:]
    expected = reference.greedy(folder, prompts, 32)
    model = load(watched.connect(), folder, page_size=4)
    assert [model.generate([p], 32, stop_tokens=[])[0] for p in prompts] == expected
    accepted, proposed = (metric(watched, f"{n}_tokens_total") for n in ("accepted", "proposed"))
    assert 0 < accepted < proposed


def logits_along(reference, folder, prompt, tokens):
    """In float64 and in float32, for each of the tokens."""
    return reference.next_logits(
        folder, [prompt + tokens[:n] for n in range(len(tokens))], "float32"
    )


def test_the_bias_and_the_penalties_apply_in_their_order(client, reference, folder, expected):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor, SequenceBiasLogitsProcessor

    prompt, bias = PROMPTS[2], {expected[2][0]: -np.inf, 9: 4.0, 17: 3.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": -0.7, "frequency_penalty": 0.4}
    sampling = Sampling(0, logit_bias=bias, **penalties)
    [tokens] = load(client, folder).generate([prompt], COUNT, sampling, stop_tokens=[])
    for step, row in enumerate(logits_along(reference, folder, prompt, tokens)[0]):
        read, scores = torch.tensor([prompt + tokens[:step]]), torch.tensor(row)[None]
        scores = SequenceBiasLogitsProcessor({(t,): b for t, b in bias.items()})(read, scores)
        scores = RepetitionPenaltyLogitsProcessor(1.3)(read, scores)[0].numpy()
        counts = np.bincount(tokens[:step], minlength=len(row))
        assert tokens[step] == np.argmax(scores + 0.7 * (counts > 0) - 0.4 * counts), step
    assert len(set(tokens)) < COUNT


def test_logprobs_are_the_models_own_whatever_the_sampling(client, reference, folder):
    import torch

    prompt = ALL_PROMPTS[-2]
    sampling = Sampling(0.7, top_k=5, seed=1, repetition_penalty=1.2, logit_bias={5: 3})
    reply = load(client, folder).complete(prompt, 12, sampling=sampling, stop_tokens=[], logprobs=3)
    exact, baseline = (
        torch.tensor(logits).to(dtype).log_softmax(-1).double().numpy()
        for logits, dtype in zip(
            logits_along(reference, folder, prompt, reply.tokens),
            (torch.float64, torch.float32),
            strict=True,
        )
    )
    top = np.argsort(-exact)[:, :3]
    assert [list(each.top) for each in reply.logprobs] == top.tolist()
    columns = np.column_stack([reply.tokens, top])
    actual = np.float32([[each.logprob, *each.top.values()] for each in reply.logprobs])
    assert_accurate(actual, *(np.take_along_axis(x, columns, 1) for x in (exact, baseline)))


def test_a_model_saved_without_a_server_is_served_as_it_is_leased(
    start_server, folder, expected, tmp_path
):
    options = {"dtype": "float32", "cache_tokens": 512, "progress": False}
    offline = LanguageModel(None, folder, **options)
    with refused("INVALID_ARGUMENT", "can only be saved"):
        offline.generate(PROMPTS)
    offline.save(tmp_path / "plain")
    changed = {"quantize": "int4", "generation_config": {"repetition_penalty": 1.5}}
    LanguageModel(None, folder, **options, **changed).save(tmp_path / "changed")
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert (tmp_path / "plain" / name).read_bytes() == (folder / name).read_bytes()

    client = start_server(f"--model_dir={tmp_path}").connect()
    assert client.language_model("plain").generate(ALL_PROMPTS, COUNT, stop_tokens=[]) == expected
    served, leased = client.language_model("changed"), load(client, folder, **changed)
    chat = [{"role": "user", "content": "cat dog"}]
    assert served.chat(chat, COUNT) == leased.chat(chat, COUNT)
    assert served.end_tokens == [json.loads((folder / "config.json").read_text())["eos_token_id"]]


def test_an_fp8_cache_rounds_keys_and_values_as_pytorch_does(client, folder):
    import torch
    import transformers

    class RoundingCache(transformers.DynamicCache):
        def update(self, k, v, *arguments, **options):
            k, v = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v))
            return super().update(k, v, *arguments, **options)

    def logits(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        with torch.no_grad():
            rows = [model(torch.tensor([p]), past_key_values=RoundingCache()) for p in PROMPTS]
        return torch.cat([row.logits[:, -1] for row in rows]).double().numpy()

    model = load(client, folder, cache_dtype="fp8_e4m3")
    assert_accurate(model.logits(PROMPTS), logits(torch.float64), logits(torch.float32))
    with refused("INVALID_ARGUMENT", "cache_dtype is int8"):
        load(client, folder, cache_dtype="int8")


@pytest.mark.large
def test_smollm2_gets_its_tokens_among_100_requests_in_a_small_cache(client, reference, download):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = load(client, folder, cache_tokens=256, page_size=8)
    story = "The lighthouse keeper climbed the stairs for the last time that winter. "
    texts = ["Gravity is", story + "He", story + "Once more: The lighthouse keeper"]
    prompts = [model.tokenizer.encode(text).ids for text in texts]
    expected = reference.greedy(folder, prompts, 12)
    assert model.generate(texts[-1:], 12, stop_tokens=[]) == expected[-1:]
    assert model.generate(34 * texts, 12, stop_tokens=[]) == 34 * expected

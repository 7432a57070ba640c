"""The `openai` package and a stock load tester, on SmolLM2 behind the `serve` command."""

import json
import shutil
import subprocess

import pytest

from support import manual
from support.gateway import ServeCommand, openai, openai_client

pytestmark = pytest.mark.cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "Once upon a time"
TOKENS = 10


@pytest.fixture(scope="module")
def url(device, tmp_path_factory):
    command = ServeCommand(tmp_path_factory.mktemp("smol"), MODEL, "--cache_tokens=4096")
    try:
        yield command.url
    finally:
        assert command.stop() == 0, command.log()


@pytest.fixture(scope="module")
def api(url):
    with openai_client(url) as client:
        yield client


@pytest.fixture(scope="module")
def greedy():
    """What transformers writes: for each input its text, and the counts of old and new tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    def continued(text):
        inputs = tokenizer(text, return_tensors="pt")
        count = inputs.input_ids.shape[1]
        new = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, count:]
        return tokenizer.decode(new, skip_special_tokens=True), count, len(new)

    rendered = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    return {"chat": continued(rendered), "completion": continued(PROMPT)}


def chat(api, **options):
    defaults = {"model": MODEL, "messages": QUESTION, "max_tokens": TOKENS, "temperature": 0}
    return api.chat.completions.create(**defaults | options)


def complete(api, **options):
    defaults = {"model": MODEL, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}
    return api.completions.create(**defaults | options)


def answer(api, kind, stream, **options):
    """The text, the finish reason and the usage."""
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = (chat if kind == "chat" else complete)(api, **options)
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]
    if kind == "chat":
        texts = [(choice.delta if stream else choice.message).content or "" for choice in choices]
    else:
        texts = [choice.text for choice in choices]
    return "".join(texts), choices[-1].finish_reason, parts[-1].usage


each_way = pytest.mark.parametrize(
    ("kind", "stream"), [(kind, stream) for kind in ("chat", "completion") for stream in (0, 1)]
)


@each_way
def test_greedy_text_and_usage_equal_those_of_transformers(api, greedy, kind, stream):
    text, reason, usage = answer(api, kind, stream)
    assert (text, usage.prompt_tokens, usage.completion_tokens) == greedy[kind]
    assert reason == {"chat": "stop", "completion": "length"}[kind]


@each_way
def test_a_stop_string_across_tokens_ends_the_text_and_the_work(api, greedy, kind, stream):
    whole, _, count = greedy[kind]
    space = whole.index(" ", 4)
    stop = whole[space - 1 : space + 2]
    text, reason, usage = answer(api, kind, stream, stop=[stop], max_tokens=500)
    assert (text, reason) == (whole.partition(stop)[0], "stop")
    assert usage.completion_tokens < count


def test_a_seed_repeats_a_sample(api):
    texts = [complete(api, temperature=1.5, seed=seed).choices[0].text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_come_with_each_token(api, stream):
    reply = chat(api, max_tokens=3, logprobs=True, top_logprobs=2, stream=stream)
    choices = [each for part in (reply if stream else [reply]) for each in part.choices]
    entries = [entry for each in choices if each.logprobs for entry in each.logprobs.content]
    assert [entry.token for entry in entries] == ["The", " capital", " of"]
    for entry in entries:
        first, second = entry.top_logprobs
        assert 0 >= entry.logprob == first.logprob > second.logprob


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"response_format": {"type": "json_object"}}, openai.BadRequestError, "not implement"),
        ({"n": 2, "temperature": 1}, openai.BadRequestError, "n is 2"),
        ({"n": 2, "temperature": 1, "stream": True}, openai.BadRequestError, "n is 2"),
        ({"max_tokens": 5000}, openai.BadRequestError, "leaves room"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"model": "another"}, openai.NotFoundError, "another"),
    ],
)
def test_a_bad_request_is_refused(api, options, error, complaint):
    with pytest.raises(error, match=complaint):
        chat(api, **options)


@pytest.mark.parametrize(("page", "start"), [("openai.md", "import"), ("README.md", "from openai")])
def test_the_manuals_example_runs(url, capsys, monkeypatch, page, start):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    code = manual.block(page, start)
    exec(code.replace("http://127.0.0.1:8000", url), {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("aiperf"), reason="aiperf is not installed")
def test_the_manuals_load_test_runs(url, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = manual.block("openai.md", "aiperf").replace("http://127.0.0.1:8000", url)
    subprocess.run(["bash", "-ec", command], cwd=tmp_path, check=True)
    [path] = tmp_path.rglob("profile_export_aiperf.json")
    report = json.loads(path.read_text())
    assert not report["error_summary"]
    assert report["request_count"]["avg"] == 8
    assert report["output_sequence_length"]["avg"] == 16

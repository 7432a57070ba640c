"""Chat templates and text against transformers."""

import pytest
from tokenizers import Tokenizer, models

from kernelwire.models import Checkpoint, Sampling
from kernelwire.models.chat_template import ChatTemplate
from kernelwire.models.conventions import CheckpointConventions, served_conventions
from support.checkpoints import edit_json, load, refused, save_words
from support.scripted_model import scripted

CHAT = [
    {"role": "system", "content": "cat"},
    {"role": "user", "content": "dog <é>"},
    {"role": "assistant", "content": "bird"},
    {"role": "user", "content": "fish"},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b> & 'c'"}}]
WORDS = "{{ bos_token }}{% for message in messages %}{{ message.content }} {% endfor %}"
TEMPLATES = {
    "blocks on lines": "{% for m in messages %}\n  {% if m.role %}\n{{ m.role }}\n {% endif %}\n"
    "{% endfor %}\n{% if add_generation_prompt %}go{% endif %}\n",
    "special tokens": "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ pad_token is defined }}",
    "tools": "{{ tools | tojson }} {{ messages[1] | tojson(indent=2) }} {{ documents is none }}",
    "loop controls": "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}"
    "x{% endfor %}",
    "generation": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% endfor %}",
    "date and variables": "{{ strftime_now('%Y') | length }} {{ enable_thinking }}",
}


@pytest.fixture
def folder(tmp_path):
    """Has a tokenizer, and no weights."""
    edit_json(tmp_path / "config.json", model_type="llama")
    save_words(tmp_path, eos_token={"__type": "AddedToken", "content": "</s>"})
    return tmp_path


def assert_renders_as_transformers(reference, folder, **variables):
    options = {"tokenize": False, "add_generation_prompt": True, **variables}
    expected = reference.tokenizer(folder).apply_chat_template(CHAT, **options)
    assert ChatTemplate(Checkpoint(folder)).render(CHAT, variables) == expected


@pytest.mark.parametrize("case", TEMPLATES)
def test_a_template_renders_as_in_transformers(reference, folder, case):
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[case])
    assert_renders_as_transformers(reference, folder)
    variables = {"tools": TOOLS, "enable_thinking": False, "add_generation_prompt": False}
    assert_renders_as_transformers(reference, folder, **variables)


def test_the_template_is_the_one_that_transformers_picks(reference, folder):
    named = [{"name": name, "template": name} for name in ("tool_use", "default")]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert_renders_as_transformers(reference, folder)
    assert_renders_as_transformers(reference, folder, tools=TOOLS)
    (folder / "chat_template.jinja").write_text("from the file é\n", "utf-8")
    assert_renders_as_transformers(reference, folder, tools=TOOLS)


def test_a_file_with_a_template_for_tools_is_used_and_saved(reference, folder):
    tokenizer = reference.tokenizer(folder)
    tokenizer.chat_template = {"default": "cat", "tool_use": "dog"}
    tokenizer.save_pretrained(folder)
    files = CheckpointConventions(Checkpoint(folder), {}).files()
    graph, weights = scripted(b"a")
    graph.save_model(folder / "saved", weights, files)
    for tools in (None, TOOLS):
        assert_renders_as_transformers(reference, folder, tools=tools)
        expected = tokenizer.apply_chat_template(CHAT, tools=tools)["input_ids"]
        assert served_conventions("saved", files).encode_chat(CHAT, {"tools": tools}) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GPT2Tokenizer", "unk_token": None},
        {"extra_special_tokens": {"image_token": "cat"}},
    ],
    ids=str,
)
def test_a_template_knows_the_tokens_that_transformers_names(reference, tmp_path, settings):
    edit_json(tmp_path / "config.json", model_type="llama")
    Tokenizer(models.BPE({"c": 0}, [])).save(str(tmp_path / "tokenizer.json"))
    template = "{{ eos_token }}|{{ unk_token }}|{{ image_token }}"
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template, **settings)
    assert_renders_as_transformers(reference, tmp_path)


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_final_message_is_continued_as_in_transformers(reference, folder, content):
    template = (
        "{% for m in messages %}[{{ " + content + " }}]{% endfor %}{{ add_generation_prompt }}"
    )
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    chat, variables = (
        [*CHAT, {"role": "assistant", "content": "a "}],
        {"continue_final_message": True},
    )
    expected = reference.tokenizer(folder).apply_chat_template(chat, tokenize=False, **variables)
    assert ChatTemplate(Checkpoint(folder)).render(chat, variables) == expected


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "fails"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_an_error_that_says_why(folder, template, complaint):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with refused("INVALID_ARGUMENT", complaint):
        ChatTemplate(Checkpoint(folder)).render(CHAT, {})


def test_chat_follows_do_sample_and_generate_does_not(client, reference, llama):
    save_words(llama, chat_template=WORDS)
    prompt = reference.tokenizer(llama).apply_chat_template(CHAT)["input_ids"]
    edit_json(llama / "generation_config.json", repetition_penalty=1.5, eos_token_id=None)
    [greedy] = reference.greedy(llama, [prompt], 24)
    assert load(client, llama).chat(CHAT, 24).tokens == greedy

    model = load(client, llama, generation_config={"do_sample": True, "temperature": 3})
    assert model.generate([prompt], 24) == [greedy]
    assert model.chat(CHAT, 24).tokens != greedy
    seeded = Sampling(seed=1)
    assert [model.chat(CHAT, 24, sampling=seeded).tokens] == model.generate([prompt], 24, seeded)


@pytest.mark.large
def test_smollm2_answers_as_in_transformers(client, reference, download):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = load(client, folder), reference.tokenizer(folder)
    for question in ("What is the capital of France?", "Repeat this: naïve café 東京 🙂"):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        [tokens] = reference.greedy(folder, [prompt], 32)
        if tokenizer.eos_token_id in tokens:
            tokens = tokens[: tokens.index(tokenizer.eos_token_id) + 1]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        reply = model.chat(chat, 32)
        assert (reply.tokens, reply.text) == (tokens, text)
        assert "".join(piece.text for piece in model.stream(chat, 32)) == text

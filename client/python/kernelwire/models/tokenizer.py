"""A checkpoint's tokenizer, put together as transformers' AutoTokenizer does it.

tokenizer.json does not have the last word. For most values of `tokenizer_class`, transformers keeps
that file's vocabulary and builds the steps around it from tokenizer_config.json.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import tokenizers
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from kernelwire._error import Error, invalid
from kernelwire.models.config import Config
from kernelwire.models.errors import require

if TYPE_CHECKING:
    from kernelwire.models.checkpoint import Checkpoint

# What older checkpoints of BERT have instead of tokenizer.json.
_WORD_LIST = "vocab.txt"
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", _WORD_LIST, *TEMPLATE_FILES.values()),
]
_Frame: TypeAlias = Callable[[Tokenizer, Config], processors.PostProcessor]
_NAMED_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FLAGS = ["single_word", "lstrip", "rstrip", "normalized", "special"]
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(checkpoint: Checkpoint, max_length: int | None) -> Tokenizer:
    stored = _stored_tokenizer(checkpoint)
    config = _settings(checkpoint)
    for setting in ("auto_map", "fast_tokenizer_files", "init_inputs"):
        config.require_default(setting)
    config.require_default("fix_mistral_regex", False)
    kind = _class_of(checkpoint.config, config, stored)
    if not checkpoint.has("tokenizer.json"):
        require("the model of tokenizer_class", kind.model, ["WordPiece"], stored.place)
    for name, token in kind.special_tokens.items():
        config.setdefault(name, token)

    with _blaming(f"{stored.place} is no usable tokenizer"):
        tokenizer = Tokenizer.from_str(json.dumps(stored))
        listed = _listed_tokens(checkpoint, config, tokenizer)
        side = tokenizer.truncation["direction"] if tokenizer.truncation else "right"
        if kind.build is not None:
            require("the model", type(tokenizer.model).__name__, [kind.model], stored.place)
            tokenizer = kind.build(tokenizer, config)
        _add_tokens(tokenizer, listed, _special_tokens(config))
        if kind.frame is not None:
            tokenizer.post_processor = kind.frame(tokenizer, config)
    tokenizer.encode_special_tokens = config.flag("split_special_tokens")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if max_length is not None:
        side = config.choice("truncation_side", ["left", "right"], side)
        tokenizer.enable_truncation(max_length, direction=side)
    return tokenizer


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return checkpoint.has("tokenizer.json") or checkpoint.has(_WORD_LIST)


def named_tokens(checkpoint: Checkpoint) -> dict[str, str | None]:
    """The texts of `bos_token` and the like, which a chat template may use."""
    config = _settings(checkpoint)
    kind = _CLASSES.get(_class_name(checkpoint.config, config), _TokenizerClass())
    extra = config.get("extra_special_tokens")
    tokens = kind.special_tokens | {k: v for k, v in config.items() if k.endswith("_token")}
    tokens |= extra if isinstance(extra, dict) else {}
    return {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in tokens.items()
        if isinstance(token, str | dict)
    }


def gives_token_types(checkpoint: Checkpoint) -> bool:
    """Whether transformers tells the model which text of a pair each token is from."""
    config = checkpoint.settings("tokenizer_config.json")
    if config.has("model_input_names"):
        return "token_type_ids" in config.array("model_input_names")
    return _class_name(checkpoint.config, config) == "BertTokenizer"


def encode_batch(
    tokenizer: Tokenizer, texts: Sequence[str | tuple[str, str]]
) -> list[tokenizers.Encoding]:
    """Of texts and pairs of them, on every core."""
    with _blaming("tokenizer.json cannot encode the text"):
        for text in texts:
            "".join(text if isinstance(text, tuple) else [text]).encode()  # As in `encode`.
        return list(tokenizer.encode_batch_fast(texts))


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = True) -> list[int]:
    with _blaming("tokenizer.json cannot encode the text"):
        text.encode()  # Names a lone surrogate, which the tokenizer calls a wrong type.
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """Adds no special tokens to text that starts with its own BOS, as a rendered chat does."""
    framed, plain = encode(tokenizer, text), encode(tokenizer, text, add_special_tokens=False)
    return plain if plain and framed[:2] == [plain[0], plain[0]] else framed


def single_token(tokenizer: Tokenizer, text: str, name: str) -> int:
    """The id of an entry of the vocabulary, such as "</s>", or of text that is one token."""
    ids = encode(tokenizer, text, add_special_tokens=False)
    if len(ids) == 1 and tokenizer.decode(ids, skip_special_tokens=False).strip() == text.strip():
        return ids[0]
    if (entry := tokenizer.token_to_id(text)) is None:
        found = [tokenizer.id_to_token(each) for each in ids]
        raise invalid(f"{name} is {text!r}, which encodes as {found}; expected a single token")
    return int(entry)


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """The tokenizers library raises plain Exception, and for a panic a BaseException of its own."""
    try:
        yield
    except (Error, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise invalid(f"{subject}: {error}") from error


def _settings(checkpoint: Checkpoint) -> Config:
    """tokenizer_config.json, with the special tokens that older checkpoints keep beside it."""
    config = checkpoint.settings("tokenizer_config.json")
    if not config.has("added_tokens_decoder"):
        config.update(checkpoint.settings("special_tokens_map.json"))
    return config


def _stored_tokenizer(checkpoint: Checkpoint) -> Config:
    """What tokenizer.json holds, or would hold."""
    if checkpoint.has("tokenizer.json") or not checkpoint.has(_WORD_LIST):
        return checkpoint.settings("tokenizer.json", required=True)
    path = str(checkpoint.path(_WORD_LIST))
    with _blaming(f"{path} is no usable vocabulary"):
        tokenizer = Tokenizer(tokenizers.models.WordPiece.from_file(path))
    return Config(path, json.loads(tokenizer.to_str()))


def _to_token(config: Config, name: str, value: Any, *, special: bool) -> AddedToken:
    """A token is written as its text, or as an object with `content` and flags."""
    fields = Config(f"{config.place}: {name}", {"content": value} if type(value) is str else value)
    flags = {flag: fields.flag(flag) for flag in _TOKEN_FLAGS if fields.has(flag)}
    return AddedToken(fields.text("content"), **flags | ({"special": True} if special else {}))


def _special_tokens(config: Config) -> list[AddedToken]:
    own = [name for name in config if name.endswith("_token") and type(config[name]) is str]
    named = [(name, config.get(name)) for name in dict.fromkeys(_NAMED_TOKENS + own)]
    for name in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(config.get(name), dict):
            named += config[name].items()
        else:
            named += [(name, token) for token in config.array(name)]
    return [_to_token(config, name, token, special=True) for name, token in named if token]


def _listed_tokens(checkpoint: Checkpoint, config: Config, stored: Tokenizer) -> list[AddedToken]:
    """The tokens that were added to the vocabulary, in the order of their ids."""
    if config.has("added_tokens_decoder"):
        listed = config.section("added_tokens_decoder")
        tokens = {int(key): _to_token(listed, key, listed[key], special=False) for key in listed}
    else:
        listed = checkpoint.settings("added_tokens.json")
        special = {token.content for token in _special_tokens(config)}
        tokens = {
            listed.integer(text, minimum=0): AddedToken(text, special=text in special)
            for text in listed
        } | stored.get_added_tokens_decoder()
    return [tokens[index] for index in sorted(tokens)]


def _add_tokens(tokenizer: Tokenizer, listed: list[AddedToken], special: list[AddedToken]) -> None:
    tokenizer.add_tokens(listed)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in special if token.content not in known])


def _text_of(config: Config, name: str) -> str:
    return str(_to_token(config, name, config[name], special=True).content)


def _with_vocabulary(stored: Tokenizer, **model_options: Any) -> Tokenizer:
    """A tokenizer with the model and the post-processor of `stored`, and no other step."""
    tokenizer = Tokenizer(stored.model)
    for option, value in model_options.items():
        setattr(tokenizer.model, option, value)
    tokenizer.post_processor = stored.post_processor
    return tokenizer


def _bert(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _with_vocabulary(stored, unk_token=_text_of(config, "unk_token"))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        strip_accents=config.flag("strip_accents") if config.has("strip_accents") else None,
        lowercase=config.flag("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _frame(processor: Any, closing: str = "sep_token", opening: str = "cls_token") -> _Frame:
    def make(tokenizer: Tokenizer, config: Config) -> processors.PostProcessor:
        texts = (_text_of(config, name) for name in (closing, opening))
        return processor(*((text, tokenizer.token_to_id(text)) for text in texts))

    return make


def _gpt2(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _with_vocabulary(stored, dropout=None)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(config.flag("add_prefix_space"))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _qwen2(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _gpt2(stored, config)
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(config.flag("add_prefix_space"), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return tokenizer


def _llama(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _with_vocabulary(stored, dropout=None, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if config.flag("add_prefix_space", True):
        scheme = "always" if config.flag("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _xlm_roberta(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _with_vocabulary(stored)
    is_sequence = isinstance(stored.normalizer, normalizers.Sequence)
    for step in stored.normalizer if is_sequence else [stored.normalizer]:
        if isinstance(step, normalizers.Precompiled):
            tokenizer.normalizer = step
    scheme = "always" if config.flag("add_prefix_space", True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def _gemma(stored: Tokenizer, config: Config) -> Tokenizer:
    unknown = {"unk_token": _text_of(config, "unk_token"), "fuse_unk": True, "byte_fallback": True}
    tokenizer = _with_vocabulary(stored, dropout=None, **unknown)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@dataclasses.dataclass(frozen=True)
class _TokenizerClass:
    """What a `tokenizer_class` makes of tokenizer.json. By default, it takes the file as it is.

    Attributes:
        model: The kind of vocabulary that `build` takes.
        build: Puts the class's own steps around the vocabulary.
        special_tokens: The defaults of `unk_token` and the like.
        frame: Makes the post-processor, which puts special tokens around a text.
    """

    model: str = ""
    build: Callable[[Tokenizer, Config], Tokenizer] | None = None
    special_tokens: dict[str, str] = dataclasses.field(default_factory=dict)
    frame: _Frame | None = None


_BERT_TOKENS = {f"{r}_token": f"[{r.upper()}]" for r in ("unk", "sep", "pad", "cls", "mask")}
_GPT2_TOKENS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
_QWEN2_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_XLM_TOKENS = _LLAMA_TOKENS | {"pad_token": "<pad>", "mask_token": "<mask>"}
_GEMMA_TOKENS = _XLM_TOKENS | {"bos_token": "<bos>", "eos_token": "<eos>"}
_ROBERTA_TOKENS = _XLM_TOKENS | {"sep_token": "</s>", "cls_token": "<s>"}
_MPNET_TOKENS = _ROBERTA_TOKENS | {"unk_token": "[UNK]"}
_BERT = _TokenizerClass("WordPiece", _bert, _BERT_TOKENS, _frame(processors.BertProcessing))
_ROBERTA_FRAME = _frame(processors.RobertaProcessing)
_XLM_FRAME = _frame(processors.RobertaProcessing, "eos_token", "bos_token")
_AS_STORED = "TokenizersBackend"
_CLASSES = {
    _AS_STORED: _TokenizerClass(),
    "PreTrainedTokenizer": _TokenizerClass(),
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "GemmaTokenizer": _TokenizerClass("BPE", _gemma, _GEMMA_TOKENS),
    "GPT2Tokenizer": _TokenizerClass("BPE", _gpt2, _GPT2_TOKENS),
    "LlamaTokenizer": _TokenizerClass("BPE", _llama, _LLAMA_TOKENS),
    "MPNetTokenizer": _TokenizerClass("WordPiece", _bert, _MPNET_TOKENS, _ROBERTA_FRAME),
    "Qwen2Tokenizer": _TokenizerClass("BPE", _qwen2, _QWEN2_TOKENS),
    "RobertaTokenizer": _TokenizerClass("BPE", _gpt2, _ROBERTA_TOKENS, _ROBERTA_FRAME),
    "XLMRobertaTokenizer": _TokenizerClass("Unigram", _xlm_roberta, _XLM_TOKENS, _XLM_FRAME),
}
# By model_type: the class if the checkpoint names none, and the class whatever it names.
_DEFAULT_CLASSES = {
    **dict.fromkeys(["bert", "distilbert"], "BertTokenizer"),
    **dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], "GemmaTokenizer"),
    **dict.fromkeys(["qwen3", "qwen3_moe"], "Qwen2Tokenizer"),
    "gpt2": "GPT2Tokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_FIXED_CLASSES = {
    **dict.fromkeys(["deepseek_v3", "mistral", "mixtral", "modernbert", "phi3"], _AS_STORED),
    "qwen2": "Qwen2Tokenizer",
}


def _class_name(model: Config, config: Config) -> str:
    model_type = model.text("model_type", "")
    default = model.text("tokenizer_class", _DEFAULT_CLASSES.get(model_type, _AS_STORED))
    named = config.text("tokenizer_class", default).removesuffix("Fast")
    return _FIXED_CLASSES.get(model_type, named)


def _class_of(model: Config, config: Config, stored: Config) -> _TokenizerClass:
    name = _class_name(model, config)
    # DeepSeek's checkpoints name this class for vocabularies of bytes, which it would garble.
    if name == "LlamaTokenizer" and stored.section("decoder").get("type") == "ByteLevel":
        name = _AS_STORED
    require("tokenizer_class", name, _CLASSES, config.place)
    return _CLASSES[name]

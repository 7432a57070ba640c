"""Text from tokens as they come, however the server groups them into replies."""

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from kernelwire import proto
from kernelwire._generation.transcript import Transcript, join
from support.scripted_model import END, byte_tokenizer

TEXT = "Grüße aus 東京 🙂🙂, and  the end.\n\nThe rest"


def trained(pre_tokenizer, decoder, alphabet=()):
    """Small enough to leave characters of bytes split, and words too."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    size = len(alphabet or set(TEXT)) + 15
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=list(alphabet))
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


@pytest.fixture(scope="module", params=["byte fallback", "byte level", "metaspace"])
def tokenizer(request):
    if request.param == "byte level":
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return trained(to_bytes, decoders.ByteLevel(), to_bytes.alphabet())
    if request.param == "metaspace":
        return trained(pre_tokenizers.Metaspace(), decoders.Metaspace())
    return byte_tokenizer()


def pieces_of(tokenizer, tokens, group, stops=(), ending=proto.FINISH_REASON_LENGTH):
    transcript, pieces = Transcript(tokenizer.decode, stops), []
    for start in range(0, len(tokens), group):
        reply = proto.GenerateResponse(tokens=tokens[start : start + group])
        reply.finish_reason = ending if start + group >= len(tokens) else 0
        pieces.append(transcript.add(reply))
        if pieces[-1].finish_reason:
            break
    return pieces


@pytest.mark.parametrize("group", [1, 2, 5, 1000])
def test_the_pieces_add_up_to_the_text(tokenizer, group):
    tokens = tokenizer.encode(TEXT).ids
    whole = join(pieces_of(tokenizer, tokens, group, stops=["end!", "rest."]))
    assert (whole.text, whole.tokens, whole.finish_reason) == (TEXT, tokens, "length")


@pytest.mark.parametrize("group", [1, 3, 1000])
@pytest.mark.parametrize("stop", ["\n\n", "京 🙂", "🙂,", "G", "d  th", "rest"])
def test_nothing_from_a_stop_string_on_is_given(tokenizer, group, stop):
    tokens = tokenizer.encode(TEXT).ids
    whole = join(pieces_of(tokenizer, tokens, group, stops=["never", stop]))
    assert (whole.text, whole.finish_reason) == (TEXT.partition(stop)[0], "stop")
    count = next(n for n in range(len(tokens) + 1) if stop in tokenizer.decode(tokens[:n]))
    assert whole.tokens == tokens[:count]


def test_the_text_goes_on_where_its_prompt_ends(tokenizer):
    tokens = tokenizer.encode(TEXT).ids
    for count in range(1, len(tokens)):
        if TEXT.startswith(start := tokenizer.decode(tokens[:count])) and start:
            reply = proto.GenerateResponse(tokens=tokens[count:])
            assert start + Transcript(tokenizer.decode, [], tokens[:count]).add(reply).text == TEXT


def test_a_character_that_the_length_cuts_short_is_left_out(tokenizer):
    tokens = tokenizer.encode(TEXT).ids
    texts = [join(pieces_of(tokenizer, tokens[:n], 1)).text for n in range(1, len(tokens))]
    assert all(map(TEXT.startswith, texts))


def test_text_is_held_back_only_while_it_may_begin_a_stop_string():
    pieces = pieces_of(byte_tokenizer(), list(b"aabaaab!"), 1, stops=["aab!"])
    assert [piece.text for piece in pieces] == ["", "", "", "aab", "", "a", "", ""]


@pytest.mark.parametrize("last", [END, ord("\n")])
def test_a_stop_token_is_among_the_tokens_and_not_in_the_text(last):
    whole = join(pieces_of(byte_tokenizer(), [*b"hi", last], 1, ending=proto.FINISH_REASON_STOP))
    assert (whole.text, whole.tokens, whole.finish_reason) == ("hi", [*b"hi", last], "stop")

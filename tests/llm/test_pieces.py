"""Streamed text, against decoding all the tokens at once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llm import tiny_models
from tokenizers import Tokenizer, decoders, models, normalizers

from asynctriton.text.llm.pieces import Detokenizer, StopFilter
from asynctriton.text.source import read_tokenizer

seeded = settings(derandomize=True, max_examples=200, deadline=None)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return read_tokenizer(tiny_models.write(tmp_path_factory.mktemp("tiny"))).compile()


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's: spaces belong to words, the first is dropped, and rare text is bytes."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer.compile()


def pieces(tokenizer, tokens, *, continues_text=False):
    detokenizer = Detokenizer(tokenizer, continues_text=continues_text)
    return [*map(detokenizer.add, tokens), detokenizer.rest()]


@seeded
@given(tokens=st.lists(st.sampled_from([*"a é日🙂\ufffd".encode(), 256, 255])))
def test_pieces_join_to_the_decoded_text_even_when_it_is_not_utf8(byte_level, tokens):
    assert "".join(pieces(byte_level, tokens)) == byte_level.decode(tokens)


@seeded
@given(text=st.text("ab é日🙂\n"))
def test_no_piece_splits_a_character_or_loses_a_space(byte_level, sentencepiece, text):
    for tokenizer in (byte_level, sentencepiece):
        assert "".join(pieces(tokenizer, tokenizer.encode(text).ids)) == text


def test_an_answer_that_continues_a_prompt_keeps_its_first_space(sentencepiece):
    tokens = sentencepiece.encode("b a").ids
    assert pieces(sentencepiece, tokens, continues_text=True) == [" b", " a", ""]


@seeded
@given(
    parts=st.lists(st.text("abc", max_size=3), min_size=1),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_no_part_of_a_stop_string_gets_out_and_nothing_else_is_lost(parts, stops):
    stop_filter, seen, sent = StopFilter(stops), "", ""
    for count, part in enumerate(parts, 1):
        seen += part
        sent += stop_filter.add(part, last=count == len(parts))
        if stop_filter.stopped:
            break
        held = seen.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    starts = [seen.index(stop) for stop in stops if stop in seen]
    assert sent == seen[: min(starts, default=None)]
    assert stop_filter.stopped == bool(starts)

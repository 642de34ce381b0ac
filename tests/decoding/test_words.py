"""Compares word-level constraints with a regular expression applied to the decoded text."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import decoding

E_ACUTE = "é".encode()
SPELLINGS = [b"", b" a", b" A", b" c", b"at", b" cat", b"s", b",", b" ", b"'s"]
SPELLINGS += [E_ACUTE, E_ACUTE[:1], E_ACUTE[1:]]
WORDS, MAX_LENGTH, EOS = decoding.Words.of(SPELLINGS), 8, 0
PREFIXES = st.lists(st.integers(1, len(SPELLINGS) - 1), max_size=MAX_LENGTH - 1)


def decode_words(tokens):
    text = b"".join(SPELLINGS[token] for token in tokens).decode(errors="surrogateescape")
    return re.findall(r"[\w\udc80-\udcff]+", text.lower())


@jax.jit
def _call_constraint(constraint, prefixes, position):
    return constraint(prefixes, position, jnp.arange(len(SPELLINGS)))


def get_allowed_mask(constraint, tokens):
    prefixes = np.array([[tokens + [EOS] * (MAX_LENGTH - len(tokens))]])
    return _call_constraint(constraint, prefixes, len(tokens)).tolist()[0][0]


def list_next_words(tokens):
    """Returns the words after each possible next token, or None if it leaves them unchanged."""
    extended = [decode_words([*tokens, token]) for token in range(len(SPELLINGS))]
    return [words if words != decode_words(tokens) else None for words in extended]


@given(PREFIXES)
def test_ban_blocks_every_tokenization_of_a_word(tokens):
    expected = [not words or words[-1] not in ("cat", "aé") for words in list_next_words(tokens)]
    assert get_allowed_mask(WORDS.ban(["Cat", "aé"]), tokens) == expected


@pytest.mark.slow
@settings(max_examples=100)
@given(PREFIXES, st.integers(1, 3))
def test_no_repeat_blocks_tokens_that_complete_a_repeated_ngram(tokens, n):
    def ends_in_repeat(words):
        return any(words[start : start + n] == words[-n:] for start in range(len(words) - n))

    expected = [not words or not ends_in_repeat(words) for words in list_next_words(tokens)]
    assert get_allowed_mask(WORDS.no_repeat(n), tokens) == expected


@given(PREFIXES)
def test_length_limits_count_words(tokens):
    word_count = len(decode_words(tokens))
    is_eos_allowed, *allowed_mask = get_allowed_mask(WORDS.between(2, 3, EOS), tokens)
    assert is_eos_allowed == (word_count >= 2)
    for is_allowed, words in zip(allowed_mask, list_next_words(tokens)[1:], strict=True):
        if word_count < 3:
            assert is_allowed
        elif words:
            assert is_allowed == (len(words) == word_count)


@given(PREFIXES)
def test_no_ending_on_ignores_trailing_punctuation(tokens):
    constraint = WORDS.no_ending_on(["a"], EOS, max_words=2)
    is_eos_allowed, *allowed_mask = get_allowed_mask(constraint, tokens)
    assert is_eos_allowed == (decode_words(tokens)[-1:] != ["a"])
    next_words = list_next_words(tokens)[1:]
    assert allowed_mask == [
        not words or (len(words), words[-1]) != (2, "a") for words in next_words
    ]

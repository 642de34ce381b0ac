"""Word-level constraints for subword vocabularies.

A word is a case-insensitive run of letters and digits, independent of its tokenization. The token
that would complete a disallowed word is masked, so banning "cat" also blocks " cat" + "nip".
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int, UInt32

from decoding.types import Constraint, Position, Prefixes

_LETTERS = re.compile(r"(?:[^\W_]|[\udc80-\udcff])+")
"""Letters, digits and escaped bytes: a token may hold only part of a UTF-8 character."""
_HASH_BASE = 0x01000193


class Words(NamedTuple):
    """Per-token lookup tables. Words are compared by a polynomial rolling hash of their bytes."""

    hashes: UInt32[Array, " vocab"]
    """The hash of the token's letters, or 0 if it has none."""
    multipliers: UInt32[Array, " vocab"]
    """Appending the token turns a word's hash `h` into `h * multipliers + hashes`."""
    starts_with_letter: Bool[Array, " vocab"]
    ends_with_letter: Bool[Array, " vocab"]

    @classmethod
    def of(cls, spellings: Sequence[bytes]) -> "Words":
        """Builds the tables from each token's UTF-8 bytes. No token may span two words.

        >>> words = Words.of([b"", b" a", b" c", b"at", b" Cat"])
        >>> words.ban(["cat"])(jnp.array([[[1, 2, 0]]]), 2, jnp.arange(5))[0, 0].tolist()
        [True, True, True, False, False]
        """
        texts = [spelling.decode(errors="surrogateescape") for spelling in spellings]
        token_letters = ["".join(_LETTERS.findall(text)) for text in texts]
        hashes, multipliers = np.array(list(map(_hash_word, token_letters)), np.uint32).T
        return cls(
            hashes=jnp.asarray(hashes),
            multipliers=jnp.asarray(multipliers),
            starts_with_letter=jnp.asarray(np.array([_is_letter(text[:1]) for text in texts])),
            ends_with_letter=jnp.asarray(np.array([_is_letter(text[-1:]) for text in texts])),
        )

    def ban(self, words: Sequence[str]) -> Constraint:
        """Disallows `words` at every position."""
        return Partial(_mask_banned_words, self, _hash_words(words))

    def between(self, min_words: int, max_words: int, eos: int) -> Constraint:
        """Disallows EOS before `min_words` words, and any new word after `max_words` words."""
        return Partial(_mask_by_word_count, self, min_words, max_words, eos)

    def no_ending_on(self, words: Sequence[str], eos: int, max_words: int = 0) -> Constraint:
        """Disallows `words` as the last word. Pass `max_words` if the length is also limited."""
        return Partial(_mask_bad_endings, self, _hash_words(words), eos, max_words)

    def no_repeat(self, n: int) -> Constraint:
        """Disallows repeated n-grams of words."""
        return Partial(_mask_repeated_ngrams, self, jnp.arange(1, n))

    def require_boundary_at(self, position: int) -> Constraint:
        """Requires a word boundary before the token at `position`."""
        return Partial(_mask_word_continuations, self, position)


def _is_letter(character: str) -> bool:
    return bool(_LETTERS.match(character))


def _hash_word(word: str) -> tuple[int, int]:
    """Returns the rolling hash of `word`, and `_HASH_BASE ** byte_count`, both modulo 2**32."""
    word_hash, word_bytes = 0, word.lower().encode(errors="surrogateescape")
    for byte in word_bytes:
        word_hash = (word_hash * _HASH_BASE + byte) % 2**32
    return word_hash, pow(_HASH_BASE, len(word_bytes), 2**32)


def _hash_words(texts: Sequence[str]) -> UInt32[Array, " words"]:
    words = [word for text in texts for word in _LETTERS.findall(text)]
    return jnp.asarray(np.array([_hash_word(word)[0] for word in words], np.uint32))


class _ParsedPrefixes(NamedTuple):
    """The prefixes as word hashes, and the effect of each candidate next token."""

    words: UInt32[Array, "batch width length"]
    word_count: Int[Array, "batch width 1"]
    last_word: UInt32[Array, "batch width 1"]
    ends_with_letter: Bool[Array, "batch width 1"]
    starts_word: Bool[Array, "batch width vocab"]
    """Whether the token starts a new word."""
    next_word: UInt32[Array, "batch width vocab"]
    """The word that the token starts or extends, or 0 if the token has no letters."""


def _parse_prefixes(
    tables: Words, prefixes: Prefixes, position: Position, token_ids: Array
) -> _ParsedPrefixes:
    def preview_tokens(parsed: _ParsedPrefixes, tokens: Array) -> _ParsedPrefixes:
        hashes = tables.hashes[tokens]
        extends_word = parsed.ends_with_letter & tables.starts_with_letter[tokens]
        shifted_hashes = jnp.where(extends_word, parsed.last_word * tables.multipliers[tokens], 0)
        next_word = shifted_hashes + hashes
        return parsed._replace(starts_word=(hashes > 0) & ~extends_word, next_word=next_word)

    def append_token(index: Array, parsed: _ParsedPrefixes) -> _ParsedPrefixes:
        token = prefixes[..., index, None]
        parsed = preview_tokens(parsed, token)
        word_count = parsed.word_count + parsed.starts_word
        last_word = jnp.where(parsed.next_word > 0, parsed.next_word, parsed.last_word)
        is_last_word = jnp.arange(prefixes.shape[-1]) == word_count - 1
        return parsed._replace(
            words=jnp.where(is_last_word, last_word, parsed.words),
            word_count=word_count,
            last_word=last_word,
            ends_with_letter=tables.ends_with_letter[token],
        )

    words = jnp.zeros_like(prefixes, jnp.uint32)
    zero, false = words[..., :1], words[..., :1].astype(bool)
    empty = _ParsedPrefixes(words, zero.astype(jnp.int32), zero, false, false, zero)
    return preview_tokens(jax.lax.fori_loop(0, position, append_token, empty), token_ids)


def _mask_banned_words(
    tables: Words, banned_words: Array, prefixes: Prefixes, position: Position, token_ids: Array
) -> Array:
    parsed = _parse_prefixes(tables, prefixes, position, token_ids)
    return ~jnp.isin(parsed.next_word, banned_words)


def _mask_by_word_count(
    tables: Words,
    min_words: int,
    max_words: int,
    eos: int,
    prefixes: Prefixes,
    position: Position,
    token_ids: Array,
) -> Array:
    parsed = _parse_prefixes(tables, prefixes, position, token_ids)
    can_continue = (parsed.word_count < max_words) | (parsed.ends_with_letter & ~parsed.starts_word)
    return jnp.where(token_ids == eos, parsed.word_count >= min_words, can_continue)


def _mask_bad_endings(
    tables: Words,
    bad_endings: Array,
    eos: int,
    max_words: int,
    prefixes: Prefixes,
    position: Position,
    token_ids: Array,
) -> Array:
    parsed = _parse_prefixes(tables, prefixes, position, token_ids)
    is_at_limit = parsed.word_count + parsed.starts_word == max_words
    is_bad_at_limit = is_at_limit & jnp.isin(parsed.next_word, bad_endings)
    return ~jnp.where(token_ids == eos, jnp.isin(parsed.last_word, bad_endings), is_bad_at_limit)


def _mask_repeated_ngrams(
    tables: Words, lags: Array, prefixes: Prefixes, position: Position, token_ids: Array
) -> Array:
    parsed = _parse_prefixes(tables, prefixes, position, token_ids)
    indices = jnp.arange(parsed.words.shape[-1])

    def get_banned_words(index: Int[Array, "batch width 1"]) -> Array:
        """Returns the earlier words whose n - 1 preceding words equal those of word `index`."""
        context = jnp.take_along_axis(parsed.words, jnp.maximum(index - lags, 0), axis=-1)
        earlier_contexts = parsed.words[..., indices[:, None] - lags]
        has_same_context = (earlier_contexts == context[..., None, :]).all(axis=-1)
        would_repeat = has_same_context & (indices >= len(lags)) & (indices < index)
        return jnp.where(would_repeat, parsed.words, 0)[..., None, :]

    new_index, last_index = parsed.word_count, parsed.word_count - 1
    banned_as_new, banned_as_last = get_banned_words(new_index), get_banned_words(last_index)
    banned_words = jnp.where(parsed.starts_word[..., None], banned_as_new, banned_as_last)
    is_repeat = banned_words == parsed.next_word[..., None]
    return (parsed.next_word == 0) | ~is_repeat.any(axis=-1)


def _mask_word_continuations(
    tables: Words, boundary: int, prefixes: Prefixes, position: Position, token_ids: Array
) -> Array:
    return (position != boundary) | ~tables.starts_with_letter[token_ids]

"""Token-level constraints: masks over the next token, accepted by every strategy."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Int

from decoding.compilation import wrap_callables
from decoding.types import Constraint, Logits, Position, Prefixes


def apply_constraint(
    logits: Logits, constraint: Constraint | None, prefixes: Prefixes, position: Position
) -> Logits:
    """Sets the logits of disallowed tokens to `-inf`."""
    if constraint is None:
        return logits
    is_allowed = constraint(prefixes, position, jnp.arange(logits.shape[-1]))
    return jnp.where(is_allowed, logits, -jnp.inf)


def all_of(*constraints: Constraint) -> Constraint:
    """Allows a token only if all `constraints` allow it."""
    return Partial(_intersect_masks, wrap_callables(constraints))


def _intersect_masks(constraints: Sequence[Constraint], *arguments: Array) -> Array:
    masks = (constraint(*arguments) for constraint in constraints)
    return functools.reduce(jnp.logical_and, masks, jnp.array(True))


def ban(tokens: Sequence[int]) -> Constraint:
    """Disallows `tokens` at every position, like `suppress_tokens` in `transformers`."""
    return Partial(_mask_banned_tokens, jnp.asarray(tokens, jnp.int32))


def _mask_banned_tokens(
    banned_tokens: Array, prefixes: Prefixes, position: Position, token_ids: Array
) -> Array:
    return ~jnp.isin(token_ids, banned_tokens)


def words_between(min_words: int, max_words: int, eos: int) -> Constraint:
    """Disallows EOS before `min_words` tokens, and forces it after `max_words` tokens."""
    if min_words > max_words:
        raise ValueError(f"min_words={min_words} must not exceed max_words={max_words}.")
    return Partial(_mask_by_length, min_words, max_words, eos)


def _mask_by_length(
    min_words: int,
    max_words: int,
    eos: int,
    prefixes: Prefixes,
    position: Position,
    token_ids: Array,
) -> Array:
    return jnp.where(token_ids == eos, position >= min_words, position < max_words)


def no_ending_on(tokens: Sequence[int], eos: int, max_words: int = 0) -> Constraint:
    """Disallows EOS directly after any of `tokens`.

    If another constraint forces EOS after `max_words` tokens, pass that limit: `tokens` are then
    also disallowed at the last position before it.
    """
    return Partial(_mask_bad_endings, jnp.asarray(tokens, jnp.int32), eos, max_words)


def _mask_bad_endings(
    bad_endings: Array,
    eos: int,
    max_words: int,
    prefixes: Prefixes,
    position: Position,
    token_ids: Array,
) -> Array:
    has_bad_ending = (position > 0) & jnp.isin(prefixes[..., position - 1, None], bad_endings)
    avoids_ending_now = ~(has_bad_ending & (token_ids == eos))
    avoids_ending_at_limit = ~((position == max_words - 1) & jnp.isin(token_ids, bad_endings))
    return avoids_ending_now & avoids_ending_at_limit


def start_with(tokens: Sequence[int] | Int[ArrayLike, "batch length"]) -> Constraint:
    """Forces a prefix: one for the entire batch, or one per input, right-padded with -1."""
    forced_tokens = jnp.atleast_2d(jnp.asarray(tokens, jnp.int32))
    forced_tokens = jnp.pad(forced_tokens, ((0, 0), (0, 1)), constant_values=-1)
    return Partial(_mask_by_forced_prefix, forced_tokens)


def _mask_by_forced_prefix(
    forced_tokens: Array, prefixes: Prefixes, position: Position, token_ids: Array
) -> Array:
    forced_token = forced_tokens[:, jnp.minimum(position, forced_tokens.shape[1] - 1), None, None]
    return (forced_token < 0) | (token_ids == forced_token)


def no_repeat(n: int) -> Constraint:
    """Disallows repeated n-grams of tokens, like `no_repeat_ngram_size` in `transformers`."""
    if n < 1:
        raise ValueError(f"The n-gram size n must be at least 1, got {n}.")
    return Partial(_mask_repeated_ngrams, jnp.arange(1, n))


def _mask_repeated_ngrams(
    lags: Array, prefixes: Prefixes, position: Position, token_ids: Array
) -> Array:
    # An earlier token is banned if its n - 1 preceding tokens equal the prefix's last n - 1.
    batch_size, width, length = prefixes.shape
    vocab_size = len(token_ids)
    positions = jnp.arange(length)
    earlier_contexts = prefixes[..., positions[:, None] - lags]
    current_context = prefixes[..., None, position - lags]
    has_same_context = (earlier_contexts == current_context).all(axis=-1)
    would_repeat = has_same_context & (positions >= len(lags)) & (positions < position)
    banned_tokens = jnp.where(would_repeat, prefixes, vocab_size)  # out of bounds, so dropped
    rows = jnp.arange(batch_size)[:, None, None], jnp.arange(width)[:, None]
    is_allowed = jnp.ones((batch_size, width, vocab_size), bool)
    return is_allowed.at[*rows, banned_tokens].set(False, mode="drop")

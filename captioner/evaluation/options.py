"""Builds the length penalty, beam rule and constraints that `Options` describe."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import ArrayLike

import decoding
from captioner.config.search import DEFAULT_OPTIONS, Options
from captioner.errors import InputError
from captioner.metrics.diversity import DANGLING_WORDS
from captioner.metrics.tokenizer import tokenize
from captioner.models.caption_lengths import get_length_schedule
from captioner.models.interface import CaptionModel, Tokenizer

_WORD_LEVEL_OPTIONS = ("ban", "min_words", "max_words", "no_repeat", "no_dangling", "prefix")


def build_length_penalty(
    options: Options, alpha: ArrayLike, expected_length: float
) -> decoding.LengthPenalty:
    return {
        "gnmt": decoding.gnmt(alpha),
        "power": decoding.power(alpha),
        "word_reward": decoding.word_reward(alpha, expected_length),
        "bp_norm": decoding.bp_norm(expected_length),
        "none": decoding.gnmt(0.0),
    }[options.length_rule]


def build_beam_rule(options: Options) -> decoding.Rule:
    base_rule = {"likeliest": decoding.likeliest, "keep_live": decoding.keep_live}[options.rule]
    if options == options.without_pruning():
        return base_rule
    return decoding.pruned(
        base_rule,
        ratio=options.prune_ratio,
        difference=options.prune_difference or jnp.inf,
        word_ratio=options.prune_word_ratio,
        children=options.prune_children,
    )


def build_constraint(options: Options, model: CaptionModel) -> decoding.Constraint:
    """Translates the word-level constraints in `options` to one constraint on `model`'s tokens."""
    tokenizer, max_length = model.tokenizer, get_length_schedule(model)[-1]
    for name in ("min_words", "max_words"):
        if getattr(options, name) >= max_length:
            raise InputError(f"--{name} is above this model's limit of {max_length - 1} words.")
    constraints = [decoding.ban([] if options.allow_unknown else tokenizer.barred)]
    if all(
        getattr(options, name) == getattr(DEFAULT_OPTIONS, name) for name in _WORD_LEVEL_OPTIONS
    ):
        return decoding.all_of(*constraints)

    spellings, eos = tokenizer.token_bytes, tokenizer.eos
    words = decoding.Words.of(spellings) if spellings else _WordTokenConstraints(tokenizer)
    if banned_words := options.ban.replace(",", " ").split():
        constraints.append(words.ban(banned_words))
    if options.min_words or options.max_words:
        constraints.append(words.between(options.min_words, options.max_words or max_length, eos))
    if options.no_repeat:
        constraints.append(words.no_repeat(options.no_repeat))
    if options.no_dangling:
        constraints.append(words.no_ending_on(DANGLING_WORDS.split(), eos, options.max_words))
    if prefix_tokens := tokenizer.encode(options.prefix)[:-1]:
        _check_prefix_words(options.prefix, tokenizer, banned_words)
        max_words = options.max_words or max_length - 1
        if len(prefix_tokens) >= max_length or len(tokenize(options.prefix)) > max_words:
            raise InputError(f"--prefix is longer than the limit of {max_words} words.")
        constraints += [
            decoding.start_with(prefix_tokens),
            words.require_boundary_at(len(prefix_tokens)),
        ]
    return decoding.all_of(*constraints)


def _check_prefix_words(prefix: str, tokenizer: Tokenizer, banned_words: Sequence[str]) -> None:
    normalized_banned_words = set(tokenize(" ".join(banned_words)))
    for word in prefix.split():
        is_unknown = not set(tokenizer.barred).isdisjoint(tokenizer.encode(word))
        if is_unknown or not normalized_banned_words.isdisjoint(tokenize(word)):
            raise InputError(f"--prefix has {word!r}, which is banned or not in the vocabulary.")


@dataclasses.dataclass(frozen=True)
class _WordTokenConstraints:
    """The interface of `decoding.Words`, for a vocabulary in which every token is a word."""

    tokenizer: Tokenizer
    between, no_repeat = staticmethod(decoding.words_between), staticmethod(decoding.no_repeat)

    def ban(self, words: Sequence[str]) -> decoding.Constraint:
        return decoding.ban(_encode_known_words(self.tokenizer, " ".join(words)))

    def no_ending_on(self, words: Sequence[str], eos: int, max_words: int) -> decoding.Constraint:
        tokens = _encode_known_words(self.tokenizer, " ".join(words))
        return decoding.no_ending_on(tokens, eos, max_words)

    def require_boundary_at(self, position: int) -> decoding.Constraint:
        return decoding.all_of()


def get_dangling_tokens(tokenizer: Tokenizer) -> list[int]:
    return _encode_known_words(tokenizer, DANGLING_WORDS)


def _encode_known_words(tokenizer: Tokenizer, text: str) -> list[int]:
    return [token for token in tokenizer.encode(text)[:-1] if token not in tokenizer.barred]

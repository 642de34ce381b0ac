"""Combines a model with search options, and decodes one batch of images."""

import dataclasses
import functools
import operator
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int

import decoding
from captioner.checkpoints import Checkpoint
from captioner.checkpoints.backfill import backfill_training_digest
from captioner.config.search import DEFAULT_OPTIONS, Options
from captioner.errors import InputError
from captioner.evaluation.options import build_beam_rule, build_constraint, build_length_penalty
from captioner.evaluation.token_cider import build_training_cider, compute_pairwise_cider
from captioner.metrics.cider import Cider
from captioner.models.ensemble import make_ensemble
from captioner.models.interface import CaptionModel, LazyFeatures
from captioner.runtime import sharding
from captioner.runtime.compiler import jit_by_precision
from captioner.settings import check_values
from captioner.storage.training_digest import TrainingDataDigest

_MASKED_LOGIT = -1e9
"""Finite, so that a hypothesis survives where a constraint forbids the forced EOS."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """A pytree, so that decoders which differ only in their weights share compiled searches."""

    model: CaptionModel
    options: Options = dataclasses.field(metadata={"static": True}, repr=False)
    constraint: decoding.Constraint = dataclasses.field(repr=False)
    expected_length: float = dataclasses.field(repr=False)
    cider: Cider | None = dataclasses.field(repr=False)
    """MBR's default utility, with the document frequencies of the model's training split. None for
    a subword model."""
    temperature: float | None = dataclasses.field(default=None, repr=False)
    """None means 1. It is a leaf, since each value in the static `options` would recompile."""
    forces_final_eos: bool = dataclasses.field(default=False, metadata={"static": True}, repr=False)
    """Whether EOS has probability 1 at the last position; see `length_growth`."""

    def __post_init__(self) -> None:
        assert self.options.temperature == 1, "pass the temperature to `of` or `with_options`"

    @classmethod
    def of(cls, *members: Checkpoint, options: Options = DEFAULT_OPTIONS) -> "Decoder":
        """Builds the decoder of one checkpoint, or of an ensemble of several."""
        model = make_ensemble([member.model for member in members])
        expected_length, cider = options.expected_length, None
        if options.length_rule in ("word_reward", "bp_norm") and not expected_length:
            expected_length = _compute_mean_training_length(members[0])
        uses_cider_utility = options.strategy.startswith("mbr") and options.utility == "cider"
        if uses_cider_utility and not model.tokenizer.token_bytes:
            references = _require_history(members[0]).load_references(members[0].config.data)
            cider = build_training_cider(model.tokenizer, references)
        decoder = cls(
            model=model,
            # Each search takes its width and alpha as arguments, so they are not static here.
            options=dataclasses.replace(options, beam_size=1, alpha=0.0, temperature=1.0),
            constraint=build_constraint(options, model),
            expected_length=expected_length,
            cider=cider,
        )
        return sharding.replicate_tree(decoder.with_options(temperature=options.temperature))

    def with_options(self, **overrides: Any) -> "Decoder":
        """Returns a decoder with these options replaced, and the same model and constraints."""
        options, temperature = dataclasses.replace(self.options, **overrides), self.temperature
        if "temperature" in overrides:
            check_values(options, "--")  # later checks see `options.temperature == 1`
            temperature = None if options.temperature == 1 else options.temperature
            options = dataclasses.replace(options, temperature=1.0)
        return dataclasses.replace(self, options=options, temperature=temperature)

    def with_max_length(self, max_length: int, forces_final_eos: bool = False) -> "Decoder":
        model = self.model.with_max_length(max_length)
        return dataclasses.replace(self, model=model, forces_final_eos=forces_final_eos)

    def load_features(self, paths: Sequence[Path]) -> LazyFeatures:
        return self.model.load_features(paths)

    def build_search_space(self, features: Any) -> decoding.SearchSpace:
        """Returns the model's search space, with the temperature and constraints applied."""
        space = self.model.build_search_space(features)
        space["constraint"] = self.constraint
        if self.temperature is not None:
            space["step"] = decoding.with_temperature(space["step"], self.temperature)
        if self.forces_final_eos:
            space["step"] = _force_eos(space["step"], space["eos"], space["max_length"] - 1)
        return space

    def get_length_penalty(self, alpha: ArrayLike) -> decoding.LengthPenalty:
        return build_length_penalty(self.options, alpha, self.expected_length)

    @property
    def state_penalty(self) -> decoding.StatePenalty | None:
        beta = self.options.coverage
        return decoding.coverage(beta, self.model.get_cumulative_attention) if beta else None

    @property
    def budget(self) -> int:
        return self.options.budget or self.model.budget

    @property
    def rule(self) -> decoding.Rule:
        return build_beam_rule(self.options)

    def decode_texts(self, hypotheses: decoding.Hypotheses) -> list[list[str]]:
        """Returns each image's captions, or one empty caption if the constraints allowed none."""
        return [
            list(map(self.model.tokenizer.decode, tokens[lengths > 0].tolist())) or [""]
            for tokens, lengths in zip(hypotheses.tokens, hypotheses.lengths, strict=True)
        ]


def _force_eos(step: decoding.Step, eos: int, eos_position: int) -> decoding.Step:
    def step_with_forced_eos(state: Any, tokens: Array, position: Array) -> tuple[Array, Any]:
        logits, state = step(state, tokens, position)
        eos_only_logits = jnp.where(jnp.arange(logits.shape[-1]) == eos, 0, _MASKED_LOGIT)
        return jnp.where(position == eos_position, eos_only_logits, logits), state

    return step_with_forced_eos


def _compute_mean_training_length(checkpoint: Checkpoint) -> float:
    """Returns the mean length of the training captions, in the model's tokens."""
    history, tokenizer = _require_history(checkpoint), checkpoint.model.tokenizer
    if not tokenizer.token_bytes:
        return history.mean_length
    references = history.load_references(checkpoint.config.data)
    lengths = (len(tokenizer.encode(text)) for captions in references for text in captions)
    return statistics.mean(lengths)


def _require_history(checkpoint: Checkpoint) -> TrainingDataDigest:
    if not (source := checkpoint.config.data.source):
        raise InputError("This model has no training captions to measure: give --expected_length.")
    if not (history := backfill_training_digest(checkpoint).history):
        raise InputError(
            f"This search needs the checkpoint's training data, which was at {source}."
        )
    return history


@functools.partial(jit_by_precision, static_argnames=("width", "count", "compactions"))
def search_batch(
    decoder: Decoder,
    features: Any,
    image_indices: Int[Array, " batch"],
    alphas: Float[Array, " alphas"],
    *,
    width: int,
    count: int,
    compactions: int = 0,
) -> list[decoding.Hypotheses]:
    """Returns the first `count` hypotheses per image, for each alpha. `image_indices` seed each
    image's samples."""
    search_shard = functools.partial(_search_shard, width, count, compactions)
    return sharding.map_over_shards(search_shard, (decoder, alphas), features, image_indices)


def _search_shard(
    width: int,
    count: int,
    compactions: int,
    decoder: Decoder,
    alphas: Array,
    features: Any,
    image_indices: Array,
) -> list[decoding.Hypotheses]:
    options, space = decoder.options, decoder.build_search_space(features)
    penalized_space: dict[str, Any] = {**space, "state_penalty": decoder.state_penalty}
    length_penalties = [decoder.get_length_penalty(alpha) for alpha in alphas]

    def run_beam_search(count: int) -> list[decoding.Hypotheses]:
        trellis = decoding.explore(
            **penalized_space,
            width=width,
            count=count,
            length_penalties=length_penalties,
            rule=decoder.rule,
            compactions=compactions,
        )
        rank = functools.partial(decoding.rank, trellis, count=count, eos=space["eos"])
        return [rank(length_penalty=penalty) for penalty in length_penalties]

    def draw_samples(sample_count: int, stream: int) -> decoding.Hypotheses:
        key = jax.random.fold_in(jax.random.key(options.seed), stream)
        return decoding.sample(
            **space,
            key=jax.vmap(functools.partial(jax.random.fold_in, key))(image_indices),
            width=sample_count,
            top_k=options.top_k or None,
            top_p=options.top_p if options.top_p < 1 else None,
            compactions=compactions,
        )

    def rerank_by_mbr(candidates_by_alpha: list[decoding.Hypotheses]) -> list[decoding.Hypotheses]:
        pseudo_references = draw_samples(options.mbr_samples, stream=1)
        utility = Partial(compute_pairwise_cider, decoder.cider)
        return [
            decoding.minimum_bayes_risk(candidates, pseudo_references, utility)
            for candidates in candidates_by_alpha
        ]

    def search_each_alpha(strategy: Any, **settings: Any) -> list[decoding.Hypotheses]:
        def search_alpha(alpha: Array) -> decoding.Hypotheses:
            penalty = decoder.get_length_penalty(alpha)
            return strategy(**penalized_space, **settings, length_penalty=penalty)

        stacked = jax.lax.map(search_alpha, alphas)
        return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(len(alphas))]

    match options.strategy:
        case "beam":
            results = run_beam_search(count)
        case "sample":
            results = [draw_samples(width, stream=0)] * len(alphas)
        case "mbr":
            results = rerank_by_mbr([draw_samples(width, stream=0)]) * len(alphas)
        case "mbr_beam":
            results = rerank_by_mbr(run_beam_search(width))
        case "diverse":
            group_settings = {"groups": options.groups, "diversity": options.diversity}
            results = search_each_alpha(decoding.diverse_beam_search, width=width, **group_settings)
        case _:
            results = search_each_alpha(decoding.exact_search, budget=width)
    return jax.tree.map(lambda field: field[:, :count], results)

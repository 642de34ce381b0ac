"""A model ensemble, which averages its members' next-token probabilities."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import decoding
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.interface import CaptionModel, LazyFeatures, Reading, Tokenizer, Weights
from captioner.models.packing import PackedCaptions
from decoding.types import DEFAULT_LAYOUT


def make_ensemble(members: Sequence[CaptionModel]) -> CaptionModel:
    """Returns the ensemble of `members`, or the member itself if there is only one."""
    if any(member.tokenizer != members[0].tokenizer for member in members):
        raise InputError(
            "Tokenizer mismatch: the checkpoints of an ensemble must share one vocabulary."
        )
    return Ensemble(list(members)) if len(members) > 1 else members[0]


@dataclasses.dataclass(frozen=True)
class _EnsembleFeatures:
    """Each member's features of the same images."""

    member_features: list[LazyFeatures]

    def __len__(self) -> int:
        return len(self.member_features[0])

    def __getitem__(self, indices: np.ndarray | slice) -> list:
        return [features[indices] for features in self.member_features]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ensemble(CaptionModel):
    members: list[CaptionModel]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.members[0].tokenizer

    @property
    def max_length(self) -> int:
        return min(member.max_length for member in self.members)

    @property
    def can_exceed_max_length(self) -> bool:
        return all(member.can_exceed_max_length for member in self.members)

    def with_max_length(self, max_length: int) -> "Ensemble":
        return Ensemble([member.with_max_length(max_length) for member in self.members])

    @property
    def precision(self) -> str:
        return self.members[0].precision

    @property
    def has_batched_state(self) -> bool:
        return all(member.has_batched_state for member in self.members)

    @property
    def budget(self) -> int:
        return min(member.budget for member in self.members)

    def get_feature_caches(self) -> list[FeatureCache]:
        return [cache for member in self.members for cache in member.get_feature_caches()]

    def load_features(self, paths: Sequence[Path]) -> LazyFeatures:
        return _EnsembleFeatures([member.load_features(paths) for member in self.members])

    def with_weights(self, weights: Weights) -> NoReturn:
        raise InputError("Cannot train an ensemble. Train each member checkpoint separately.")

    def build_search_space(self, features: list) -> decoding.SearchSpace:
        spaces = [
            member.build_search_space(member_features)
            for member, member_features in zip(self.members, features, strict=True)
        ]
        member_steps = [space["step"] for space in spaces]
        member_layouts = [space.get("layout", DEFAULT_LAYOUT) for space in spaces]
        step, layout = decoding.ensemble(member_steps, member_layouts)
        return decoding.SearchSpace(
            step=step,
            state=[space["state"] for space in spaces],
            layout=layout,
            max_length=self.max_length,
            bos=self.tokenizer.bos,
            eos=self.tokenizer.eos,
        )

    def get_cumulative_attention(self, state: list) -> Array:
        attentions = [
            member.get_cumulative_attention(member_state)
            for member, member_state in zip(self.members, state, strict=True)
        ]
        region_counts = [attention.shape[-1] for attention in attentions]
        if len(set(region_counts)) > 1:
            raise InputError(
                "--coverage requires the same region count in every ensemble member's encoder, "
                f"got {region_counts}."
            )
        return jnp.stack(attentions).mean(axis=0)

    def run_teacher_forcing(
        self, features: Any, packed: PackedCaptions, width: int, dropout: Dropout = NO_DROPOUT
    ) -> Reading:
        """The attention weights are the first member's, since region counts may differ."""
        outputs = [
            member.run_teacher_forcing(member_features, packed, width, dropout)
            for member, member_features in zip(self.members, features, strict=True)
        ]
        member_log_probs = jnp.stack([jax.nn.log_softmax(output.logits) for output in outputs])
        log_probs = jax.nn.logsumexp(member_log_probs, axis=0) - math.log(len(outputs))
        return dataclasses.replace(outputs[0], logits=log_probs)

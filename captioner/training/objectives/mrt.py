"""Minimum risk training (Shen et al., 2016)."""

import jax
from jaxtyping import Array

from captioner.config import MinimumRisk
from captioner.training.candidate_step import on_candidates
from captioner.training.candidates import Candidates


@on_candidates
def objective(candidates: Candidates, stage: MinimumRisk) -> Array:
    """`-sum(Q reward)` over the distinct candidates, with `Q` proportional to `p ** sharpness`."""
    scaled_log_probs = stage.sharpness * candidates.log_probs
    probabilities = jax.nn.softmax(scaled_log_probs, where=candidates.distinct)
    return -(probabilities * candidates.rewards).sum(axis=-1)

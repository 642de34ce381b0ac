"""Direct preference optimization (Rafailov et al., 2023), with preferences from the reward."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from captioner.config import Preference
from captioner.training.candidate_step import on_candidates
from captioner.training.candidates import Candidates


@on_candidates
def objective(candidates: Candidates, stage: Preference) -> Array:
    """`-mean(log sigmoid(beta (h_chosen - h_rejected)))`, where `h = log p - log p_start`. An
    image's highest-reward candidate is chosen, and each lower-reward candidate is rejected."""
    log_ratios = candidates.log_probs - candidates.starting.log_probs
    is_chosen = ~candidates.beats.any(axis=1)
    pair_mask = candidates.beats & is_chosen[:, :, None]
    margins = log_ratios[:, :, None] - log_ratios[:, None]
    pair_losses = -jax.nn.log_sigmoid(stage.beta * margins)
    pair_counts = jnp.maximum(pair_mask.sum(axis=(1, 2)), 1)
    return pair_losses.sum(axis=(1, 2), where=pair_mask) / pair_counts

"""Policy gradients: self-critical sequence training (Rennie et al., 2017), and GRPO (Shao et al.,
2024)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from captioner.config import SelfCritical
from captioner.training.candidate_step import on_candidates
from captioner.training.candidates import Candidates
from captioner.training.objective import Metrics


@on_candidates
def objective(candidates: Candidates, stage: SelfCritical) -> tuple[Array, Metrics]:
    """REINFORCE, `-mean((reward - baseline) log p)`, whose gradient on samples is an unbiased
    estimate of that of the negative expected reward. GRPO is equation 3 of Shao et al.:

        -mean_captions(mean_tokens(clipped_surrogate - kl_weight * kl))
    """
    baselines = compute_baselines(candidates.rewards, stage.baseline, candidates.greedy_rewards)
    advantages = candidates.rewards - baselines
    metrics = {"baseline": 100 * baselines.mean(axis=-1)}
    if stage.standardise:  # GRPO takes the sample standard deviation, as in TRL
        advantages /= candidates.rewards.std(axis=-1, ddof=int(stage.is_grpo), keepdims=True) + 1e-4
    if stage.is_grpo:
        lengths = jnp.maximum(candidates.lengths, 1)
        surrogates = sum_clipped_surrogates(candidates, advantages, stage.clip) / lengths
        if stage.kl_weight:
            metrics["kl"] = sum_kl_estimates(candidates) / lengths
            surrogates -= stage.kl_weight * metrics["kl"]
    elif stage.on_policy:
        surrogates = advantages * candidates.log_probs
    else:
        surrogates = sum_clipped_surrogates(candidates, advantages, stage.clip)
    return -surrogates.mean(axis=-1), metrics


def sum_clipped_surrogates(
    candidates: Candidates, advantages: Float[Array, "batch width"], clip: float
) -> Float[Array, "batch width"]:
    """`sum_t min(r A, clip(r, 1 - e, 1 + e) A)`, where `r` is a token's probability ratio to the
    rollout policy (Schulman et al., 2017). At `r = 1` its gradient is that of REINFORCE."""
    reading = candidates.reading
    ratios = jnp.exp(reading.token_log_probs - candidates.proposal_log_probs)
    clipped_ratios = ratios.clip(1 - clip, 1 + clip)
    token_advantages = jnp.take_along_axis(advantages, reading.packed.segment_ids, axis=1)
    surrogates = jnp.minimum(ratios * token_advantages, clipped_ratios * token_advantages)
    return reading.by_caption(surrogates)


def sum_kl_estimates(candidates: Candidates) -> Float[Array, "batch width"]:
    """`sum_t (q - log q - 1)` with `q = p_start / p`: equation 4 of Shao et al."""
    log_ratios = candidates.starting.token_log_probs - candidates.reading.token_log_probs
    return candidates.reading.by_caption(jnp.expm1(log_ratios) - log_ratios)


def compute_baselines(
    rewards: Float[Array, "batch width"], baseline: str, greedy_rewards: Array
) -> Array:
    """Returns the greedy caption's reward (Rennie et al.), the mean of all of an image's rewards
    (Cornia et al., 2020), or the mean of its other rewards (leave-one-out; Luo, 2020)."""
    match baseline:
        case "greedy":
            return greedy_rewards
        case "mean":
            return rewards.mean(axis=-1, keepdims=True)
    return (rewards.sum(axis=-1, keepdims=True) - rewards) / (rewards.shape[-1] - 1)

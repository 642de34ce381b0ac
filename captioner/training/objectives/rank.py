"""Pairwise ranking: the model's scores should order its candidates as their rewards do."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

import decoding
from captioner.config import Ranking
from captioner.training.candidate_step import on_candidates
from captioner.training.candidates import Candidates
from captioner.training.objective import Metrics


@on_candidates
def objective(candidates: Candidates, stage: Ranking) -> tuple[Array, Metrics]:
    """With `s` the length-normalized score and `r` the reward, over pairs with `r_i > r_j`:

        logistic    mean((r_i - r_j) softplus(-sharpness (s_i - s_j)))
        hinge       sum(max(0, margin d - (s_i - s_j)) / (n - d))

    where `d` is the difference in rank among `n` candidates. The hinge loss is that of BRIO (Liu et
    al., 2022). With `alpha=0` and a `kl_weight`, it resembles SLiC (Zhao et al., 2022).
    """
    normalize = {"gnmt": decoding.gnmt, "power": decoding.power}[stage.length_rule](stage.alpha)
    scores = normalize(candidates.log_probs, jnp.maximum(candidates.lengths, 1))
    pair_mask, score_gaps = candidates.beats, _subtract_pairwise(scores)
    pair_counts = jnp.maximum(pair_mask.sum(axis=(1, 2)), 1)
    if stage.form == "logistic":
        reward_gaps = _subtract_pairwise(candidates.rewards)
        pair_losses = reward_gaps * jax.nn.softplus(-stage.sharpness * score_gaps)
        losses = pair_losses.sum(axis=(1, 2), where=pair_mask) / pair_counts
    else:
        ranks = pair_mask.sum(axis=1)  # the number of candidates with a higher reward
        rank_gaps = -_subtract_pairwise(ranks)
        candidate_counts = candidates.distinct.sum(axis=-1)[:, None, None]
        pairs_per_gap = jnp.maximum(candidate_counts - rank_gaps, 1)
        pair_losses = jax.nn.relu(stage.margin * rank_gaps - score_gaps) / pairs_per_gap
        losses = pair_losses.sum(axis=(1, 2), where=pair_mask)
    accuracy = (pair_mask & (score_gaps > 0)).sum(axis=(1, 2)) / pair_counts
    return losses, {"ordered": accuracy}


def _subtract_pairwise(values: Array) -> Array:
    return values[:, :, None] - values[:, None]

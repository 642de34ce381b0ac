"""Minimum Bayes risk (MBR) decoding (Kumar & Byrne, 2004)."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from decoding.compilation import jit_strategy
from decoding.types import Hypotheses

Utility = Callable[[Hypotheses, Hypotheses], Float[Array, "batch candidates samples"]]
"""`(candidates, samples) -> utilities`, with each sample as a pseudo-reference."""


@jit_strategy()
def minimum_bayes_risk(candidates: Hypotheses, samples: Hypotheses, utility: Utility) -> Hypotheses:
    """Reranks `candidates` by their mean `utility` over `samples`, which becomes their score."""
    sample_mask = samples.lengths[:, None] > 0
    utility_sums = jnp.where(sample_mask, utility(candidates, samples), 0).sum(axis=-1)
    expected_utilities = utility_sums / jnp.maximum(sample_mask.sum(axis=-1), 1)
    rescored = candidates._replace(
        scores=jnp.where(candidates.lengths > 0, expected_utilities, -jnp.inf),
        expansions=candidates.expansions + samples.expansions[:, :1],
    )
    return rescored.sort_by_score()

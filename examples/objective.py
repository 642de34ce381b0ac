"""An objective plugin: reward-weighted cross-entropy on the model's samples.

captioner train --config.best.objective=examples/objective.py:best_of --config.best.epochs=2
"""

import jax
from jaxtyping import Array, Float

from captioner.config import Stage
from captioner.training.objectives import Candidates, on_candidates


@on_candidates
def best_of(
    candidates: Candidates, stage: Stage, *, sharpness: float = 10.0
) -> Float[Array, " batch"]:
    """Cross-entropy on an image's candidates, each weighted by the softmax of its reward."""
    shares = jax.nn.softmax(sharpness * candidates.rewards, where=candidates.real)
    return -(shares * candidates.log_probs).sum(axis=-1)

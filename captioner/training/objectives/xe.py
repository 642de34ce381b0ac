"""Cross-entropy on the next token of each reference."""

import jax
from jaxtyping import Array

from captioner.config import CrossEntropy
from captioner.models.interface import Reading
from captioner.training.objective import Metrics
from captioner.training.references import on_references


@on_references
def objective(reading: Reading, stage: CrossEntropy) -> tuple[Array, Metrics]:
    """With label smoothing `e` (Szegedy et al., 2016): `-(1 - e) log p(token) - e mean(log p)`."""
    smoothing = stage.label_smoothing
    negative_log_likelihood = -reading.token_log_probs
    uniform_loss = jax.nn.logsumexp(reading.logits, axis=-1) - reading.logits.mean(axis=-1)
    losses = (1 - smoothing) * negative_log_likelihood + smoothing * uniform_loss
    return losses, {"cross_entropy": negative_log_likelihood}

"""Show, Attend and Tell, with hard attention (Xu et al., 2015): each token attends to one region.

Training on references samples that region. Every other pass takes the argmax, so that a caption's
probability is deterministic.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from captioner.models.architecture import Architecture
from captioner.models.dropout import Dropout
from captioner.models.interface import Reading
from captioner.models.kinds import show_attend_tell
from captioner.models.packing import PackedCaptions
from captioner.models.recurrent import Activations, AttentionWeights, Memory


class Model(show_attend_tell.Model):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        super().__init__(architecture, rngs)
        self.reinforce_weight = architecture.config.place_weight
        self.entropy_weight = architecture.config.place_entropy
        self.soft_attention_probability = architecture.config.soft_share
        self.baseline_moving_average = nnx.Param(jnp.zeros(()))
        """The REINFORCE baseline: the mean token log-probability. The optimizer updates a
        parameter with this name suffix as an exponential moving average."""

    def attend(self, memory: Memory, hidden: Activations) -> tuple[Activations, AttentionWeights]:
        one_hot_region = _select_region(self.compute_attention_weights(memory, hidden))
        return self.compute_context(memory, one_hot_region), one_hot_region

    def penalty(self, memory: Memory, attention: Array) -> Array:
        """Returns zeros: the doubly stochastic penalty applies only to soft attention."""
        return jnp.zeros(attention.shape[:2])

    def read(self, memory: Memory, packed: PackedCaptions, width: int, dropout: Dropout) -> Reading:
        if dropout.latent_key is None:
            return super().read(memory, packed, width, dropout)
        batch_size, length = packed.inputs.shape
        soft_key, gumbel_key = jax.random.split(dropout.latent_key)
        is_soft = jax.random.bernoulli(soft_key, self.soft_attention_probability, (batch_size, 1))
        gumbel_noise = jax.random.gumbel(gumbel_key, (batch_size, length, memory.regions.shape[1]))
        return self.unroll_with_sampling(memory, packed, width, dropout, gumbel_noise, is_soft)

    def unroll_with_sampling(
        self,
        memory: Memory,
        packed: PackedCaptions,
        width: int,
        dropout: Dropout,
        gumbel_noise: Float[Array, "batch length regions"],
        is_soft: Bool[Array, "batch 1"],
    ) -> Reading:
        """Runs teacher forcing with sampled regions, or with soft attention where `is_soft`.

        The returned penalties are a surrogate loss whose value is 0. Its gradient is the REINFORCE
        estimator for the regions plus an entropy bonus, and moves the baseline toward the batch's
        mean token log-probability.
        """

        def step_cell(memory: Memory, carry: tuple, embeddings: Activations, noise: Array) -> tuple:
            hidden, _ = carry
            weights = self.compute_attention_weights(memory, hidden)
            applied_weights = jnp.where(is_soft[..., None], weights, _select_region(weights, noise))
            context = self.compute_context(memory, applied_weights)
            carry, output = self.step_lstm(carry, embeddings, context)
            return carry, output, weights

        logits, weights = self.unroll_cell(
            step_cell, memory, packed.inputs, packed.positions, dropout, gumbel_noise
        )
        outputs = Reading(packed=packed, width=width, logits=logits, attention=weights)
        log_weights = jnp.log(jnp.maximum(weights, 1e-30))
        sampled_regions = _select_region(weights, gumbel_noise)
        region_log_probs = outputs.by_caption((sampled_regions * log_weights).sum(axis=-1))
        entropy = outputs.by_caption(-(weights * log_weights).sum(axis=-1))

        baseline = self.baseline_moving_average[...]
        token_advantages = stop_gradient(outputs.token_log_probs) - baseline
        advantages = stop_gradient(outputs.by_caption(token_advantages))
        objective = self.reinforce_weight * advantages * region_log_probs
        objective += self.entropy_weight * entropy
        baseline_loss = outputs.by_caption(token_advantages**2 / 2)
        surrogate_loss = baseline_loss - jnp.where(is_soft, 0, objective)
        penalties = surrogate_loss - stop_gradient(surrogate_loss)
        return dataclasses.replace(outputs, penalties=penalties)


def _select_region(weights: Float[Array, "... regions"], gumbel_noise: Array | float = 0) -> Array:
    """Returns the one-hot argmax of `weights` or, with `gumbel_noise`, a sample from them."""
    return jax.nn.one_hot((jnp.log(weights) + gumbel_noise).argmax(axis=-1), weights.shape[-1])

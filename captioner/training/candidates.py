"""The inputs of a loss on generated captions: their tokens, rewards and log-probabilities."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from captioner.models.interface import Reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidates:
    """Each image's `stage.samples` captions. XLA removes any field that the loss does not use."""

    tokens: Int[Array, "batch width length"]
    lengths: Int[Array, "batch width"]
    """In tokens, including EOS."""
    rewards: Float[Array, "batch width"]
    greedy_rewards: Float[Array, "batch 1"]
    """The greedy caption's reward, if `stage.needs_greedy`."""
    reading: Reading
    """The policy's teacher-forced outputs. The gradient flows through these."""
    starting: Reading
    """The outputs of the reference policy: the frozen parameters that the stage started from."""
    proposal_log_probs: Float[Array, "batch length"]
    """The token log-probabilities under the parameters that generated the candidates."""

    @property
    def log_probs(self) -> Float[Array, "batch width"]:
        return self.reading.log_probs

    @property
    def real(self) -> Bool[Array, "batch width"]:
        """The padding mask: False for a slot that the search could not fill."""
        return self.lengths > 0

    @property
    def distinct(self) -> Bool[Array, "batch width"]:
        """False for padding, and for a duplicate of an earlier candidate."""
        is_equal = (self.tokens[:, :, None] == self.tokens[:, None]).all(axis=-1)
        is_duplicate = jnp.tril(is_equal & self.real[:, None], -1).any(axis=-1)
        return self.real & ~is_duplicate

    @property
    def beats(self) -> Bool[Array, "batch width width"]:
        """`[:, i, j]` is whether distinct candidate `i` has a higher reward than `j`."""
        has_higher_reward = self.rewards[:, :, None] > self.rewards[:, None]
        return has_higher_reward & self.distinct[:, :, None] & self.distinct[:, None]

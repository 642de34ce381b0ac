"""Normalization and projection of an encoder's region features to the decoder's hidden size."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from captioner.layers import Linear
from captioner.models.dropout import Dropout


def get_region_mask(
    features: Float[Array, "batch regions features"],
) -> Bool[Array, "batch regions"]:
    """Returns a mask that is false for padding regions, whose first feature is NaN."""
    return ~jnp.isnan(features[..., 0])


def compute_feature_statistics(
    features: Float[np.ndarray, "batch regions features"],
) -> dict[str, Array]:
    """Returns the `mean` and `deviation` parameters of `RegionProjection`.

    Region 0, the global image feature, has separate statistics. The other regions are pooled.
    """
    groups = np.split(features.astype(np.float32), [1], axis=1)
    region_counts = [group.shape[1] for group in groups]
    mean = np.repeat([np.nanmean(group, axis=(0, 1)) for group in groups], region_counts, axis=0)
    std = np.repeat([np.nanstd(group, axis=(0, 1)) for group in groups], region_counts, axis=0)
    # Without a floor, a feature that is nearly constant in training could dominate at inference.
    std = np.maximum(std, 0.25 * std.mean() + 1e-6)
    return jax.device_put({"mean": mean, "deviation": std})


class RegionProjection(nnx.Module):
    """Standardizes and projects encoder features. Attribute names are checkpoint keys."""

    def __init__(self, feature_shape: tuple[int, int], size: int, precision: str, rngs: nnx.Rngs):
        region_count, feature_size = feature_shape
        # Training-set mean and standard deviation. They are stored as parameters, but frozen.
        self.mean = nnx.Param(jnp.zeros(feature_shape))
        self.deviation = nnx.Param(jnp.ones(feature_shape))
        self.project = Linear(feature_size, size, precision, rngs)
        self.summarise = Linear(feature_size, size, precision, rngs)
        # The summary is added to every token embedding, and would dominate it if unnormalized.
        self.summary_norm = nnx.LayerNorm(
            size, scale_init=nnx.initializers.constant(0.3), rngs=rngs
        )
        self.places = nnx.Param(0.2 * rngs.normal((region_count, size)))  # position embeddings
        self.norm = nnx.LayerNorm(size, rngs=rngs)

    def __call__(
        self, features: Float[Array, "batch regions features"], dropout: Dropout
    ) -> tuple[Float[Array, "batch 1 size"], Float[Array, "batch regions size"]]:
        """Returns the global image embedding (the summary), and one embedding per region."""
        mean, std = jax.lax.stop_gradient((self.mean[...], self.deviation[...]))
        region_mask = get_region_mask(features)[..., None]
        x = dropout.drop_features(jnp.where(region_mask, (features - mean) / std, 0))
        regions = self.norm(jax.nn.gelu(self.project(x)) + self.places[...])
        return self.summary_norm(self.summarise(x[:, :1])), regions

import jax
import numpy as np
import pytest

from captioner.models.kv_cache import MAX_MASKED_WIDTH, KVCache


@pytest.mark.parametrize("width", [3, 20, MAX_MASKED_WIDTH + 1])
def test_hypotheses_attend_only_to_their_ancestors_at_every_position(width):
    rng, max_length = np.random.default_rng(0), 10
    attend_to_cache = jax.jit(KVCache.attend_to_cache)
    keys, values = rng.normal(size=(2, 1, 2, max_length * width, 4)).astype(np.float32)
    queries = rng.normal(size=(1, 2, width, 4)).astype(np.float32)
    ancestor_indices = rng.integers(width, size=(1, width, max_length))
    for position in range(max_length):
        slots = (np.arange(max_length) * width + ancestor_indices[0])[:, : position + 1]
        weights = np.exp(np.einsum("hws,hwls->hwl", queries[0], keys[0][:, slots]))
        weights /= weights.sum(axis=-1, keepdims=True)
        expected = np.einsum("hwl,hwls->hws", weights, values[0][:, slots])

        cache = KVCache([], np.where(np.arange(max_length) <= position, ancestor_indices, -1))
        actual = attend_to_cache(cache, (keys, values), position, queries)
        np.testing.assert_allclose(actual[0], expected, atol=1e-5)

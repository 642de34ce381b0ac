import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from decoding.top_k import select_top_extensions
from tests.decoding.toy_models import SEEDS


@given(SEEDS, st.sampled_from([(1, 64), (5, 1000), (70, 130)]), st.booleans())
def test_two_level_top_k_matches_a_stable_sort(seed, shape, has_ties):
    rng, (width, vocab_size) = np.random.default_rng(seed), shape
    arrays = rng.normal(size=(2, *shape)), rng.normal(size=(2, width))
    log_probs, prefix_log_probs = (np.float32(x.round() if has_ties else x) for x in arrays)
    tokens, parents, values = jax.device_get(
        jax.jit(select_top_extensions)(log_probs, prefix_log_probs)
    )
    sums = (log_probs + prefix_log_probs[..., None]).reshape(2, -1)
    expected_indices = np.argsort(-sums, kind="stable")[:, :width]
    np.testing.assert_array_equal(parents * vocab_size + tokens, expected_indices)
    np.testing.assert_array_equal(values, np.take_along_axis(sums, expected_indices, 1))

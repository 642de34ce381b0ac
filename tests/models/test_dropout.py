import jax
import jax.numpy as jnp
import numpy as np

from captioner.models.dropout import Dropout

ONES = jnp.ones((400, 256))


def test_masks_have_the_configured_rate_and_are_independent():
    first, second = (Dropout(jax.random.key(seed), 0.3) for seed in (0, 1))
    outputs = np.array([first(ONES), first(ONES), second(ONES), second(ONES)])
    np.testing.assert_allclose((outputs == 0).mean(axis=(1, 2)), 0.3, atol=0.01)
    np.testing.assert_allclose(outputs.mean(axis=(1, 2)), 1, atol=0.01)
    masks = [*outputs, np.roll(outputs[0], 1, axis=0), np.roll(outputs[0], 1, axis=1)]
    np.testing.assert_allclose(np.corrcoef(np.reshape(masks, (6, -1))), np.eye(6), atol=0.015)


def test_dropout_without_a_key_is_the_identity():
    np.testing.assert_array_equal(Dropout(None, 0.5)(ONES), ONES)

import jax
import numpy as np
import pytest

from captioner.config import Stage
from captioner.training.optimizer import make_optimizer, make_schedule


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"decay": "none"}, {0: 1, 99: 1}),
        ({"decay": "cosine"}, {0: 1, 50: 0.5, 100: 0}),
        ({"decay": "cosine", "warmup": 0.2}, {0: 1 / 21, 20: 1, 60: 0.5}),
        ({"decay": "step"}, {29: 1, 30: 0.8, 59: 0.8, 60: 0.64}),
        ({"decay": "step", "warmup": 0.1}, {10: 1, 29: 1, 30: 0.8}),
        ({"decay": "inverse_sqrt", "warmup": 0.1}, {10: 1, 43: 0.5}),
    ],
)
def test_schedule_has_known_learning_rates(settings, expected):
    stage = Stage(epochs=10, learning_rate=1.0, **settings)
    schedule = make_schedule(stage, updates_per_epoch=10)
    actual = [schedule(step) for step in expected]
    np.testing.assert_allclose(actual, list(expected.values()), atol=1e-6)


def test_weight_decay_applies_to_projections_and_embeddings_of_every_model_type():
    decayed = {"layers.0.query.kernel": (2, 2), "embedding": (2, 2)}  # trained from scratch
    decayed |= {"layers.0.mlp.up_proj.down.kernel": (2, 2)}  # LoRA
    decayed |= {"layers.0.mlp.up_proj.weight": (2, 2), "embed_tokens.weight": (2, 2)}  # lora_rank=0
    exempt = {"bias": (2,), "regions.mean": (2, 2), "layers.0.input_layernorm.weight": (2,)}
    params = {name: np.ones(shape, np.float32) for name, shape in (decayed | exempt).items()}
    adamw = make_optimizer(Stage(learning_rate=0.1, weight_decay=0.5), 10)
    gradients = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(lambda: adamw.update(gradients, adamw.init(params), params))()
    for name, update in updates.items():
        np.testing.assert_allclose(update, -0.05 * (name in decayed), rtol=1e-6, err_msg=name)

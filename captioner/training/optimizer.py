"""AdamW with gradient clipping, warm-up and learning rate decay. Each stage has a new optimizer."""

from typing import Any

import jax.numpy as jnp
import optax

from captioner.config import Stage
from captioner.models.interface import Weights

MOVING_AVERAGE_RATE = 0.1


def make_schedule(stage: Stage, updates_per_epoch: int) -> optax.Schedule:
    peak, total_steps = stage.learning_rate, stage.epochs * updates_per_epoch
    warmup_steps = int(stage.warmup * total_steps)

    # `join_schedules` counts a decay's steps from the end of the warm-up.
    def decay_in_steps(step: Any) -> Any:
        decay_count = (warmup_steps + step) // (stage.decay_every * updates_per_epoch)
        return peak * stage.decay_rate**decay_count

    def decay_by_inverse_sqrt(step: Any) -> Any:
        return peak * jnp.sqrt((warmup_steps + 1) / (warmup_steps + 1 + step))

    decay = {
        "cosine": optax.cosine_decay_schedule(peak, total_steps - warmup_steps),
        "step": decay_in_steps,
        "inverse_sqrt": decay_by_inverse_sqrt,
        "none": optax.constant_schedule(peak),
    }[stage.decay]
    warmup = optax.linear_schedule(peak / (warmup_steps + 1), peak, warmup_steps)
    return optax.join_schedules([warmup, decay], [warmup_steps])


def make_optimizer(stage: Stage, updates_per_epoch: int) -> optax.GradientTransformation:
    """Returns the stage's AdamW.

    A parameter whose name ends in `moving_average` is updated by SGD instead. Under the loss
    `(parameter - x) ** 2 / 2`, that makes it an exponential moving average of `x`.
    """
    schedule = make_schedule(stage, updates_per_epoch)
    adamw: Any = optax.chain(
        optax.clip_by_global_norm(stage.clip_norm),
        optax.adamw(schedule, b2=0.98, weight_decay=stage.weight_decay, mask=_get_decay_mask),
    )

    # `optax.partition` would drop those parameters' leaves from the state that checkpoints store.
    def compute_updates(updates: Any, state: optax.OptState, params: Any = None) -> Any:
        gradients, opt_state = updates, state  # Optax's names are part of its interface
        sgd_gradients = {
            name: gradient
            for name, gradient in gradients.items()
            if name.endswith("moving_average")
        }
        adamw_gradients = gradients | optax.tree.zeros_like(sgd_gradients)
        updates, opt_state = adamw.update(adamw_gradients, opt_state, params)
        return updates | optax.tree.scale(-MOVING_AVERAGE_RATE, sgd_gradients), opt_state

    return optax.GradientTransformation(adamw.init, compute_updates)


def _get_decay_mask(params: Weights) -> dict[str, bool]:
    """Selects projection and embedding matrices. Flax calls them `kernel` and `embedding`. PyTorch
    calls them `weight`, as it does the scale vectors of normalization layers."""
    return {
        name: name.endswith(("kernel", "embedding")) or (name.endswith("weight") and param.ndim > 1)
        for name, param in params.items()
    }

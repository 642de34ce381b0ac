"""Temperature scaling and ensembling. Both return a `Step`, so they work with every strategy."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from decoding.compilation import wrap_callables
from decoding.types import DEFAULT_LAYOUT, Layout, Logits, Position, State, Step, Tokens


def with_temperature(step: Step, temperature: ArrayLike) -> Step:
    """Divides the logits of `step` by `temperature`. A search then reports `log_probs` under the
    scaled distribution."""
    if isinstance(temperature, int | float) and not temperature > 0:
        raise ValueError(f"temperature must be positive, got {temperature}.")
    return Partial(_step_with_temperature, wrap_callables(step), temperature)


def _step_with_temperature(
    step: Step, temperature: ArrayLike, state: State, tokens: Tokens, position: Position
) -> tuple[Logits, State]:
    logits, state = step(state, tokens, position)
    return logits.astype(jnp.float32) / temperature, state


def ensemble(steps: Sequence[Step], layouts: Sequence[Layout] = ()) -> tuple[Step, Layout]:
    """Averages the members' next-token probabilities. The state is the list of member states."""
    layouts = wrap_callables(list(layouts) or [DEFAULT_LAYOUT] * len(steps))
    tile_functions, reorder_functions = zip(*layouts, strict=True)
    layout = Layout(
        tile=Partial(_apply_per_member, tile_functions),
        reorder=Partial(_apply_per_member, reorder_functions),
    )
    return Partial(_step_ensemble, wrap_callables(list(steps))), layout


def _apply_per_member(
    functions: Sequence[Callable], states: Sequence[State], *arguments: Array | int
) -> list:
    return [function(state, *arguments) for function, state in zip(functions, states, strict=True)]


def _step_ensemble(
    steps: Sequence[Step], states: Sequence[State], tokens: Tokens, position: Position
) -> tuple[Logits, list[State]]:
    member_logits, states = zip(*_apply_per_member(steps, states, tokens, position), strict=True)
    log_probs = [jax.nn.log_softmax(logits.astype(jnp.float32)) for logits in member_logits]
    return jax.nn.logsumexp(jnp.stack(log_probs), axis=0) - math.log(len(steps)), list(states)

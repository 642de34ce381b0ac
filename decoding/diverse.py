"""Diverse beam search with Hamming diversity (Vijayakumar et al., 2016).

It runs `explore` on a batch of `batch * groups` inputs, one per group. Only the selection rule
couples the groups.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from decoding.beam import explore
from decoding.compilation import jit_strategy
from decoding.length import NO_PENALTY
from decoding.top_k import select_top_extensions
from decoding.trellis import rank
from decoding.types import (
    DEFAULT_LAYOUT,
    Constraint,
    Extensions,
    Hypotheses,
    Layout,
    LengthPenalty,
    Logits,
    State,
    StatePenalty,
    Step,
    gather_beams,
    get_batch_size,
)


@jit_strategy("width", "groups", "max_length")
def diverse_beam_search(
    step: Step,
    state: State,
    *,
    width: int,
    groups: int,
    diversity: ArrayLike,
    eos: ArrayLike,
    length_penalty: LengthPenalty = NO_PENALTY,
    state_penalty: StatePenalty | None = None,
    constraint: Constraint | None = None,
    layout: Layout = DEFAULT_LAYOUT,
    **options: Any,
) -> Hypotheses:
    """Returns the top `width / groups` hypotheses of every group, sorted together by score.

    Groups select sequentially. A token is penalised by `diversity` times the number of hypotheses
    in earlier groups that selected it at this position. The penalty affects only that selection,
    and is excluded from `log_probs` and `scores`.
    """
    if width % groups:
        raise ValueError(f"width={width} must be divisible by groups={groups}.")
    batch_size, group_width = get_batch_size(state), width // groups

    def merge_groups(array: Array) -> Array:
        return array.reshape(batch_size, width, *array.shape[2:])

    def split_groups(array: Array) -> Array:
        return array.reshape(batch_size * groups, group_width, *array.shape[2:])

    def step_groups(state: State, tokens: Array, position: Array) -> tuple[Logits, State]:
        logits, state = step(state, merge_groups(tokens), position)
        return split_groups(logits), state

    def constrain_groups(prefixes: Array, position: Array, token_ids: Array) -> Array:
        is_allowed = constraint(merge_groups(prefixes), position, token_ids) if constraint else True
        return split_groups(jnp.broadcast_to(is_allowed, (batch_size, width, len(token_ids))))

    def reorder_groups(state: State, parents: Array) -> State:
        return layout.reorder(state, merge_groups(parents) + group_offsets)

    def select_diverse(log_probs: Logits, live_log_probs: Array, eos: ArrayLike) -> Extensions:
        rows = jnp.arange(batch_size)[:, None]

        def select_group(token_counts: Array, group: list[Array]) -> tuple[Array, Extensions]:
            log_probs, live_log_probs = group
            tokens, parents, penalised_log_probs = select_top_extensions(
                log_probs - diversity * token_counts[:, None], live_log_probs
            )
            model_log_probs = (
                gather_beams(live_log_probs, parents) + log_probs[rows, parents, tokens]
            )
            extensions = Extensions(tokens, parents, model_log_probs)
            extensions = extensions.mask_slots(penalised_log_probs == -jnp.inf)
            return token_counts.at[rows, tokens].add(penalised_log_probs > -jnp.inf), extensions

        inputs_by_group = [
            array.reshape(batch_size, groups, *array.shape[1:]).swapaxes(0, 1)
            for array in (log_probs, live_log_probs)
        ]
        token_counts = jnp.zeros((batch_size, log_probs.shape[-1]))
        _, extensions = jax.lax.scan(select_group, token_counts, inputs_by_group)
        return jax.tree.map(lambda field: field.swapaxes(0, 1).reshape(-1, group_width), extensions)

    group_offsets = jnp.arange(width) // group_width * group_width
    # No early stopping: a group whose result is final still penalises the groups after it.
    trellis = explore(
        step_groups,
        jnp.zeros(batch_size * groups),  # only sets the batch size; `tile` returns the model state
        width=group_width,
        eos=eos,
        rule=select_diverse,
        constraint=constrain_groups,
        state_penalty=state_penalty and (lambda state: split_groups(state_penalty(state))),
        layout=Layout(tile=lambda *_: layout.tile(state, width), reorder=reorder_groups),
        **options,
    )
    hypotheses = rank(trellis, count=group_width, eos=eos, length_penalty=length_penalty)
    hypotheses = jax.tree.map(merge_groups, hypotheses)
    expansions = hypotheses.expansions.sum(axis=-1, keepdims=True) // group_width
    return hypotheses._replace(expansions=expansions.repeat(width, axis=-1)).sort_by_score()

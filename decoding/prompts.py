"""Adapters for language models: prompts, and several end-of-sequence tokens."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Int

from decoding.compilation import wrap_callables
from decoding.types import (
    DEFAULT_LAYOUT,
    Layout,
    Logits,
    Position,
    SearchSpace,
    State,
    Step,
    Tokens,
)

_PromptedState = tuple[State, tuple[Int[Array, " batch"], Int[Array, " batch"]]]
"""`(model_state, (prompt_lengths, last_prompt_tokens))`."""


def with_prompts(
    space: SearchSpace, prompts: Int[ArrayLike, "batch length"] | Sequence[Sequence[int]]
) -> SearchSpace:
    """Returns the search space of continuations of BOS + `prompts`, right-padded with -1.

    Prompts are excluded from scores, lengths, constraints and results. The model's positions
    continue from the end of each prompt, so its cache must hold the prompt and the continuation,
    and every leaf of its state must be `[batch, ...]`. A state penalty receives a pair whose first
    element is the model state.
    """
    prompt_tokens = jnp.asarray(prompts, jnp.int32)
    input_tokens = jnp.pad(prompt_tokens, ((0, 0), (1, 0)), constant_values=space["bos"])
    step, layout = wrap_callables((space["step"], space.get("layout", DEFAULT_LAYOUT)))
    prompted_space = space.copy()
    prompted_space.update(
        step=Partial(_step_after_prompt, step),
        state=(space["state"], input_tokens),
        layout=Layout(Partial(_prefill_prompts, step, layout), Partial(_reorder_state, layout)),
    )
    return prompted_space


def _prefill_prompts(
    step: Step, layout: Layout, initial_state: tuple[State, Array], width: int
) -> _PromptedState:
    """Feeds the model all input tokens but the last, which replaces BOS at search position 0."""
    state, input_tokens = initial_state
    prompt_lengths = (input_tokens[:, 1:] >= 0).sum(axis=-1)

    def prefill_position(position: Array, state: State) -> State:
        tokens = jnp.maximum(input_tokens[:, position, None], 0).repeat(width, axis=1)
        _, next_state = step(state, tokens, position)
        is_in_prompt = position < prompt_lengths
        return jax.tree.map(
            lambda new, old: jnp.where(is_in_prompt, new.T, old.T).T, next_state, state
        )

    state = jax.lax.fori_loop(0, prompt_lengths.max(), prefill_position, layout.tile(state, width))
    last_prompt_tokens = input_tokens[jnp.arange(len(input_tokens)), prompt_lengths]
    return state, (prompt_lengths, last_prompt_tokens)


def _step_after_prompt(
    step: Step, prompted_state: _PromptedState, tokens: Tokens, position: Position
) -> tuple[Logits, _PromptedState]:
    # `step` takes one position for the batch, and prompts differ in length, so it is vmapped.
    def step_one_input(state: State, tokens: Array, position: Position) -> tuple[Array, State]:
        outputs = step(*jax.tree.map(lambda leaf: leaf[None], (state, tokens)), position)
        return jax.tree.map(lambda leaf: leaf[0], outputs)

    state, (prompt_lengths, last_prompt_tokens) = prompted_state
    tokens = jnp.where(position > 0, tokens, last_prompt_tokens[:, None])
    logits, state = jax.vmap(step_one_input)(state, tokens, prompt_lengths + position)
    return logits, (state, (prompt_lengths, last_prompt_tokens))


def _reorder_state(
    layout: Layout, prompted_state: _PromptedState, parents: Int[Array, "batch width"]
) -> _PromptedState:
    state, prompt_fields = prompted_state
    return layout.reorder(state, parents), prompt_fields


def with_ends(step: Step, eos: int, others: Sequence[int]) -> Step:
    """Returns a `Step` that moves the probability of the end tokens `others` to `eos`."""
    other_eos_ids = jnp.asarray(others, jnp.int32)
    return Partial(_step_with_merged_eos, wrap_callables(step), eos, other_eos_ids)


def merge_eos_logits(
    logits: Logits, eos: ArrayLike, other_eos_ids: Sequence[int] | Array
) -> Logits:
    """Gives `eos` the summed probability of all end tokens, and masks `other_eos_ids`.

    A text is the same whichever token ends it, so its probability is the sum over them.
    """
    end_tokens = jnp.append(jnp.asarray(other_eos_ids, jnp.int32), eos)
    logits = logits.astype(jnp.float32)
    merged_logit = jax.nn.logsumexp(logits[..., end_tokens], axis=-1)
    return logits.at[..., end_tokens].set(-jnp.inf).at[..., eos].set(merged_logit)


def _step_with_merged_eos(
    step: Step, eos: int, other_eos_ids: Array, state: State, tokens: Tokens, position: Position
) -> tuple[Logits, State]:
    logits, state = step(state, tokens, position)
    return merge_eos_logits(logits, eos, other_eos_ids), state

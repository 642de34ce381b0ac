"""Beam selection rules, which decide the extensions that a step keeps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from decoding.compilation import wrap_callables
from decoding.top_k import select_top_extensions
from decoding.types import Extensions, Logits, gather_beams

Rule = Callable[[Logits, Float[Array, "batch width"], ArrayLike], Extensions]
"""`(next_token_log_probs, live_log_probs, eos) -> extensions`. The first `width` extensions form
the next beam; any further ones must end in EOS."""


def likeliest(log_probs: Logits, live_log_probs: Array, eos: ArrayLike) -> Extensions:
    """The default rule: the top `width` extensions. A finished one occupies its slot this step."""
    return select_top_extensions(log_probs, live_log_probs)


def keep_live(log_probs: Logits, live_log_probs: Array, eos: ArrayLike) -> Extensions:
    """The rule of `transformers`: the top `width` non-EOS extensions continue, and EOS extensions
    among the overall top `width` are stored in extra slots. Width 1 is then not greedy search."""
    is_eos = jnp.arange(log_probs.shape[-1]) == eos
    continuing = select_top_extensions(jnp.where(is_eos, -jnp.inf, log_probs), live_log_probs)
    overall_top = select_top_extensions(log_probs, live_log_probs)
    finished = overall_top.mask_slots(overall_top.tokens != eos)
    return jax.tree.map(lambda *fields: jnp.concatenate(fields, axis=1), continuing, finished)


def pruned(
    rule: Rule = likeliest,
    *,
    ratio: float = 0,
    difference: float = jnp.inf,
    word_ratio: float = 0,
    children: int | None = None,
) -> Rule:
    """Adds the four pruning criteria of Freitag & Al-Onaizan (2017) to `rule`.

    A candidate that `rule` selects is pruned if

    - its probability is below `ratio` times the best candidate's;
    - its log-probability is more than `difference` below the best candidate's;
    - its last token's probability is below `word_ratio` times the highest last-token one; or
    - at least `children` better candidates have the same parent.

    The best candidate is never pruned. `Hypotheses.expansions` measures the saving.
    """
    margin = jnp.minimum(difference, -jnp.log(ratio))
    token_margin = -jnp.log(word_ratio)
    max_children = children or jnp.inf
    return Partial(_select_and_prune, wrap_callables(rule), margin, token_margin, max_children)


def _select_and_prune(
    rule: Rule,
    margin: Array,
    token_margin: Array,
    max_children: ArrayLike,
    log_probs: Logits,
    live_log_probs: Array,
    eos: ArrayLike,
) -> Extensions:
    extensions = rule(log_probs, live_log_probs, eos)
    parents, sequence_log_probs = extensions.parents, extensions.log_probs
    token_log_probs = jnp.where(
        sequence_log_probs > -jnp.inf,
        sequence_log_probs - gather_beams(live_log_probs, parents),
        -jnp.inf,
    )
    ranks = jnp.argsort(jnp.argsort(-sequence_log_probs))
    siblings = parents[..., None] == parents[:, None]
    higher_ranked_siblings = siblings & (ranks[..., None] > ranks[:, None])
    is_pruned = (
        (sequence_log_probs < sequence_log_probs.max(axis=-1, keepdims=True) - margin)
        | (token_log_probs < token_log_probs.max(axis=-1, keepdims=True) - token_margin)
        | (higher_ranked_siblings.sum(axis=-1) >= max_children)
    )
    return extensions.mask_slots(is_pruned & (ranks > 0))


def is_default_rule(rule: Rule) -> bool:
    return getattr(rule, "func", rule) is likeliest  # `jit_strategy` wraps it in a `Partial`


def supports_exact_pruning(rule: Rule) -> bool:
    """Whether upper-bound pruning (`prune=True`) leaves the best hypothesis of `rule` unchanged."""
    return is_default_rule(rule)


def count_extensions(
    rule: Rule, live_log_probs: Float[Array, "batch width"], eos: ArrayLike
) -> int:
    """Returns the number of extensions per step that `rule` selects for a beam of this shape."""
    return jax.eval_shape(rule, live_log_probs[..., None], live_log_probs, eos).tokens.shape[1]

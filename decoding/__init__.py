"""Compiled, batched decoding for any autoregressive model. It imports nothing from `captioner`.

A model is a `Step` function and its state:

>>> import jax.numpy as jnp
>>> transitions = jnp.log(jnp.array([[0, 0.6, 0.4], [0.3, 0.5, 0.2], [0.9, 0.1, 0]]))
>>> def step(state, tokens, position):
...     return transitions[tokens], state
>>> hypotheses = beam_search(step, jnp.zeros(1), width=2, max_length=4, bos=0, eos=0)
>>> hypotheses.tokens[0, 0, : hypotheses.lengths[0, 0]].tolist()
[2, 0]
"""

from decoding.attribution import Verdict, attribute, fell_off, rescore
from decoding.beam import beam_search, explore, greedy
from decoding.branch_and_bound import prove
from decoding.constraints import all_of, ban, no_ending_on, no_repeat, start_with, words_between
from decoding.diverse import diverse_beam_search
from decoding.exact import best_dropped, exact_search
from decoding.length import bp_norm, gnmt, power, word_reward
from decoding.mbr import minimum_bayes_risk
from decoding.models import ensemble, with_temperature
from decoding.multi_width import explore_stacked_widths, explore_widths
from decoding.prompts import merge_eos_logits, with_ends, with_prompts
from decoding.rules import Rule, keep_live, likeliest, pruned, supports_exact_pruning
from decoding.sampling import sample
from decoding.state_penalties import coverage
from decoding.trellis import Trellis, rank
from decoding.types import (
    Constraint,
    Hypotheses,
    Layout,
    LengthPenalty,
    SearchSpace,
    StatePenalty,
    Step,
)
from decoding.words import Words

__all__ = [
    "Constraint",
    "Hypotheses",
    "Layout",
    "LengthPenalty",
    "Rule",
    "SearchSpace",
    "StatePenalty",
    "Step",
    "Trellis",
    "Verdict",
    "Words",
    "all_of",
    "attribute",
    "ban",
    "beam_search",
    "best_dropped",
    "bp_norm",
    "coverage",
    "diverse_beam_search",
    "ensemble",
    "exact_search",
    "explore",
    "explore_stacked_widths",
    "explore_widths",
    "fell_off",
    "gnmt",
    "greedy",
    "keep_live",
    "likeliest",
    "merge_eos_logits",
    "minimum_bayes_risk",
    "no_ending_on",
    "no_repeat",
    "power",
    "prove",
    "pruned",
    "rank",
    "rescore",
    "sample",
    "start_with",
    "supports_exact_pruning",
    "with_ends",
    "with_prompts",
    "with_temperature",
    "word_reward",
    "words_between",
]

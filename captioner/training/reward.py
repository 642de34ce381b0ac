"""Rewards of candidate captions.

For a word-level model, CIDEr-D and BLEU-4 are computed from token ids and compiled with the search.
Every other term is computed from decoded text, on the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from captioner.config.stages import OnCandidates
from captioner.evaluation.token_cider import build_training_cider
from captioner.metrics import Corpus, ngrams
from captioner.metrics.bleu import compute_sentence_bleu
from captioner.metrics.cider import Cider
from captioner.metrics.scorer import Scorer
from captioner.models.vocabulary import Vocabulary
from captioner.training.objective import StageContext
from decoding import Hypotheses

Reward = Callable[[Int[Array, " batch"], Hypotheses], Float[Array, "batch width"]]
"""Maps indices of training images, and their candidates, to rewards."""
HostReward = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps indices of training images, and their candidates' tokens, to rewards."""
TextReward = Callable[[Sequence[int], Sequence[str], Sequence[bool]], np.ndarray]
"""Maps each caption's image index, text and EOS flag to one reward."""

ROUGE_SCALE = 10
"""Gives ROUGE-L the range of CIDEr-D, 0 to 10, so that a stage's other weights suit both."""


class _DecodedCandidate(NamedTuple):
    image: int
    caption: str
    finished: bool


def make_device_reward(context: StageContext) -> Reward:
    """Returns the reward terms that run on the device."""
    if context.model.tokenizer.token_bytes or not _has_ngram_reward(context.stage):
        return Partial(_return_zeros)
    cider = build_training_cider(
        context.model.tokenizer, context.split.references, context.stage.reward_eos
    )
    return Partial(functools.partial(_score_hypotheses, context.stage), cider)


def make_host_reward(context: StageContext) -> HostReward | None:
    """Returns the reward terms that run on the host, or None if there are none."""
    tokenizer, terms = context.model.tokenizer, []
    if metric_weights := _list_metric_weights(context.stage):
        terms.append(_make_metric_reward(context, metric_weights))
    if tokenizer.token_bytes and _has_ngram_reward(context.stage):
        terms.append(_make_word_ngram_reward(context))

    def compute_rewards(images: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        candidates = [
            _DecodedCandidate(image, tokenizer.decode(caption), tokenizer.eos in caption)
            for image, captions in zip(images.tolist(), tokens.tolist(), strict=True)
            for caption in captions
        ]
        unique = list(dict.fromkeys(candidates))
        totals = np.sum([term(*zip(*unique, strict=True)) for term in terms], axis=0)
        reward_by_candidate = dict(zip(unique, totals, strict=True))
        rewards = [reward_by_candidate[candidate] for candidate in candidates]
        return np.array(rewards, np.float32).reshape(tokens.shape[:2])

    return compute_rewards if terms else None


def _get_cider_weight(stage: OnCandidates) -> float:
    return 0.0 if stage.base_reward == "rouge_l" else stage.cider_weight


def _has_ngram_reward(stage: OnCandidates) -> bool:
    return bool(_get_cider_weight(stage) or stage.bleu_weight)


def _list_metric_weights(stage: OnCandidates) -> list[tuple[str, float]]:
    """Returns the name and weight of each reward term that a `Scorer` computes."""
    names = stage.reward_metrics
    terms = list(zip(names, np.broadcast_to(stage.reward_weights, len(names)), strict=True))
    if stage.base_reward == "rouge_l" and stage.cider_weight:
        terms.append(("rouge_l", ROUGE_SCALE * stage.cider_weight))
    return terms


def _return_zeros(images: Array, hypotheses: Hypotheses) -> Array:
    return 0.0 * hypotheses.lengths


def _score_hypotheses(
    stage: OnCandidates, cider: Cider, images: Array, hypotheses: Hypotheses
) -> Array:
    tokens, lengths, finished = hypotheses.tokens, hypotheses.lengths, hypotheses.finished
    return _score_ngrams(stage, cider, images, tokens, lengths, finished)


def _score_ngrams(
    stage: OnCandidates, cider: Cider, images: Any, tokens: Any, lengths: Any, finished: Any
) -> Any:
    """Returns the weighted sum of CIDEr-D and BLEU-4, for NumPy or JAX arrays."""
    lengths = lengths if stage.reward_eos else lengths - finished
    matches = ngrams.match_ngrams(cider.references, images, tokens, lengths)
    rewards = _get_cider_weight(stage) * cider(images, matches, lengths)
    if stage.bleu_weight:
        rewards += stage.bleu_weight * compute_sentence_bleu(
            cider.references, images, matches, lengths
        )
    return rewards


def _make_metric_reward(
    context: StageContext, metric_weights: Sequence[tuple[str, float]]
) -> TextReward:
    split, (names, weights) = context.split, zip(*metric_weights, strict=True)
    scorer = Scorer(
        Corpus(split.ids, split.references, split.paths), names, context.metric_settings
    )
    return lambda images, captions, finished: (
        np.array(weights) @ scorer.score_sentences(images, captions)
    )


def _make_word_ngram_reward(context: StageContext) -> TextReward:
    """For a subword model: CIDEr-D and BLEU-4 on the words of the decoded text."""
    references = context.split.references
    texts = (text for image_references in references for text in image_references)
    vocabulary = Vocabulary.from_captions([], 1).extend_vocabulary(texts)
    cider = build_training_cider(vocabulary, references, context.stage.reward_eos)

    def compute_rewards(
        images: Sequence[int], captions: Sequence[str], finished: Sequence[bool]
    ) -> np.ndarray:
        word_ids = list(map(vocabulary.extend_vocabulary(captions).encode, captions))
        max_length = max(map(len, word_ids))
        tokens = np.array([np.pad(ids, (0, max_length - len(ids))) for ids in word_ids])
        has_eos = np.array(finished)
        lengths = np.array(list(map(len, word_ids))) - ~has_eos  # `encode` always appends EOS
        columns = tokens[:, None], lengths[:, None], has_eos[:, None]
        return _score_ngrams(context.stage, cider, np.array(images), *columns)[:, 0]

    return compute_rewards

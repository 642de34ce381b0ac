"""Diversity and degeneration statistics of generated captions. Rates are percentages."""

from collections import Counter
from collections.abc import Container, Sequence

import numpy as np

from captioner.metrics import bleu
from captioner.metrics.ngrams import MAX_ORDER
from captioner.metrics.tokenizer import Words

DANGLING_WORDS = (
    "a an the and or of with in on at to for from by into near its his her their is are"
)
"""English function words that mark a caption as incomplete when it ends in one."""


def compute_degeneration_statistics(
    captions: Sequence[Words], training_captions: Container[tuple[str, ...]] | None
) -> dict[str, float | None]:
    """Returns corpus statistics of one caption per image.

    `novel` is the rate of captions not in `training_captions`, or None if those are unknown.
    """

    def compute_rate(count: int) -> float:
        return 100 * count / len(captions)

    sentences, dangling_words = list(map(tuple, captions)), DANGLING_WORDS.split()
    novel_rate = None
    if training_captions is not None:
        novel_rate = compute_rate(sum(words not in training_captions for words in sentences))
    return {
        "mean_length": sum(map(len, sentences)) / len(sentences),
        "words_used": len({word for words in sentences for word in words}),
        "distinct": compute_rate(len(set(sentences))),
        "novel": novel_rate,
        "repeats": compute_rate(sum(map(has_repetition, sentences))),
        "dangling": compute_rate(sum(words[-1] in dangling_words for words in sentences if words)),
        "empty": sentences.count(()),
    }


def has_repetition(words: Words) -> bool:
    """Whether a word occurs twice consecutively, or a bigram occurs twice."""
    bigram_counts = _count_ngrams(words, 2)
    return any(first == second or count > 1 for (first, second), count in bigram_counts.items())


def compute_diversity_statistics(
    caption_sets: Sequence[Sequence[Words]],
) -> dict[str, float | None]:
    """Returns diversity statistics of several captions per image.

    `distinct1` and `distinct2` are means over images. `self_bleu` is corpus BLEU-4 with an image's
    other captions as each caption's references; lower is more diverse.
    """
    distinct_rates = {
        f"distinct{n}": sum(compute_distinct_n(captions, n) for captions in caption_sets)
        / len(caption_sets)
        for n in (1, 2)
    }
    rows = [_sum_self_bleu_statistics(captions) for captions in caption_sets if len(captions) > 1]
    self_bleu = 100 * float(bleu.compute_corpus_bleu(np.sum(rows, axis=0))[-1]) if rows else None
    return {**distinct_rates, "self_bleu": self_bleu}


def compute_distinct_n(captions: Sequence[Words], n: int) -> float:
    """Distinct-n: the number of distinct n-grams per 100 words (Li et al., 2016)."""
    distinct_ngrams = {ngram for words in captions for ngram in _count_ngrams(words, n)}
    return 100 * len(distinct_ngrams) / max(1, sum(map(len, captions)))


def _sum_self_bleu_statistics(captions: Sequence[Words]) -> np.ndarray:
    """Sums the BLEU statistics of `captions`, each scored with the others as its references."""
    match_counts = []
    for n in range(1, MAX_ORDER + 1):
        counts_by_ngram: dict[tuple[str, ...], list[int]] = {}
        for words in captions:
            for ngram, count in _count_ngrams(words, n).items():
                counts_by_ngram.setdefault(ngram, [0]).append(count)
        # Clipping changes only the largest count of an n-gram, to the second largest.
        clipped_totals = (
            sum(counts) - max(counts) + sorted(counts)[-2] for counts in counts_by_ngram.values()
        )
        match_counts.append(sum(clipped_totals))
    lengths = np.array(list(map(len, captions)))
    other_lengths = np.where(np.eye(len(lengths), dtype=bool), np.inf, lengths)
    totals = bleu.stack_statistics(np.zeros((len(lengths), MAX_ORDER)), lengths, other_lengths)
    totals = totals.sum(axis=0)
    totals[:MAX_ORDER] = match_counts
    return totals


def _count_ngrams(words: Words, n: int) -> Counter:
    return Counter(zip(*(words[start:] for start in range(n)), strict=False))

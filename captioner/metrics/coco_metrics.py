"""BLEU, ROUGE-L and CIDEr-D as `Metric` classes. BLEU and CIDEr-D use one n-gram index."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from captioner.errors import InputError, format_item_list
from captioner.metrics import bleu, ngrams
from captioner.metrics.cider import Cider
from captioner.metrics.interface import Corpus, Metric, PerImageStatistics, tokenize_captions
from captioner.metrics.rouge import compute_rouge_l
from captioner.metrics.tokenizer import Words

MAX_BATCH_ELEMENTS = 2**20
"""Bounds the size of the intermediate arrays of one n-gram lookup."""


class MatchBatch(NamedTuple):
    """N-gram matches of captions with equal length and similar reference counts."""

    rows: np.ndarray
    """The index of each caption in the input."""
    references: ngrams.ReferenceIndex
    images: np.ndarray
    matches: list[ngrams.Matches]
    lengths: np.ndarray


class CorpusIndex:
    """The n-gram index of a corpus, with bucketed lookup of captions."""

    def __init__(self, corpus: Corpus):
        pairs = zip(corpus.ids, corpus.words, strict=True)
        if empty_ids := [image for image, references in pairs if not references]:
            raise InputError(
                f"These images have only empty references:{format_item_list(empty_ids, 10)}"
            )
        self._token_ids: dict[str, int] = defaultdict(itertools.count().__next__)
        self.references = ngrams.build_ngram_index(
            [list(map(self._encode_words, references)) for references in corpus.words]
        )
        reference_counts = list(map(len, corpus.words))
        self._padded_reference_counts = 2 ** np.ceil(np.log2(reference_counts)).astype(int)
        self._last_lookup: tuple[tuple, list[MatchBatch]] = ((), [])

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> list[MatchBatch]:
        """Caches the last result, because BLEU and CIDEr-D look up the same captions."""
        key = (tuple(images), tuple(captions))
        cached_key, batches = self._last_lookup
        if cached_key != key:
            batches = list(self.iterate_batches(np.asarray(images), tokenize_captions(captions)))
            self._last_lookup = key, batches
        return batches

    def iterate_batches(
        self, images: np.ndarray, captions: Sequence[Words]
    ) -> Iterator[MatchBatch]:
        """Buckets by caption length and reference count, which minimises padding."""
        rows_by_shape = defaultdict(list)
        reference_counts = self._padded_reference_counts[images].tolist()
        for row, shape in enumerate(zip(map(len, captions), reference_counts, strict=True)):
            rows_by_shape[shape].append(row)
        for (length, reference_count), bucket in rows_by_shape.items():
            ids_by_image = self.references.ids_by_image[:, :reference_count]
            references = self.references._replace(ids_by_image=ids_by_image)
            elements_per_caption = max(length, 1) * max(length, reference_count)
            batch_size = max(1, MAX_BATCH_ELEMENTS // elements_per_caption)
            for start in range(0, len(bucket), batch_size):
                rows = bucket[start : start + batch_size]
                # An empty caption gets one padding token, which its length of 0 masks.
                token_ids = [[self._encode_words(captions[row]) or [0]] for row in rows]
                tokens, lengths = np.array(token_ids, np.int32), np.full((len(rows), 1), length)
                matches = ngrams.match_ngrams(references, images[rows], tokens, lengths)
                yield MatchBatch(np.array(rows), references, images[rows], matches, lengths)

    def _encode_words(self, words: Words) -> list[int]:
        return [self._token_ids[word] for word in words]


class Bleu(Metric):
    columns = ("bleu4", "bleu1", "bleu2", "bleu3")
    statistics = ("bleu",)
    scale = 100

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        statistics = np.zeros((len(captions), bleu.STATISTIC_COUNT))
        for batch in self.corpus.shared(CorpusIndex)(images, captions):
            match_counts = bleu.count_clipped_matches(batch.matches)[:, 0]
            reference_lengths = bleu.get_reference_lengths(batch.references, batch.images)
            statistics[batch.rows] = bleu.stack_statistics(
                match_counts, batch.lengths[:, 0], reference_lengths
            )
        return {"bleu": statistics}

    def each(self, images: Sequence[int], captions: Sequence[str], column: str) -> np.ndarray:
        order = int(column.removeprefix("bleu"))
        return 100 * bleu.compute_smoothed_bleu(self(images, captions)["bleu"])[:, order - 1]


class RougeL(Metric):
    columns = ("rouge_l",)
    scale = 100

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        pairs = zip(tokenize_captions(captions), images, strict=True)
        scores = [compute_rouge_l(words, self.corpus.words[image]) for words, image in pairs]
        return {"rouge_l": 100 * np.array(scores, float)}


class CiderD(Metric):
    columns = ("cider",)
    scale = 100

    def __init__(self, corpus: Corpus):
        if len(corpus.ids) < 2:
            raise InputError(
                "CIDEr requires at least 2 images with references to compute document "
                f"frequencies, got {len(corpus.ids)}."
            )
        super().__init__(corpus)
        self._index = corpus.shared(CorpusIndex)
        self._cider = Cider.from_references(self._index.references)

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        scores = np.zeros(len(captions))
        for batch in self._index(images, captions):
            cider = self._cider._replace(references=batch.references)
            scores[batch.rows] = cider(batch.images, batch.matches, batch.lengths)[:, 0]
        return {"cider": 100 * scores}

    def score_leave_one_out(self) -> np.ndarray:
        """Returns each image's mean score of one reference against its other references, or `inf`
        if it has only one."""
        images, reference_indices = np.nonzero(self._index.references.ids_by_image >= 0)
        captions = [words for references in self.corpus.words for words in references]
        caption_sums = np.zeros(len(images))
        for batch in self._index.iterate_batches(images, captions):
            cider = self._cider._replace(references=batch.references)
            scores = cider.score_per_reference(batch.images, batch.matches, batch.lengths)[:, 0]
            is_other_reference = np.arange(scores.shape[1]) != reference_indices[batch.rows, None]
            caption_sums[batch.rows] = scores.sum(axis=-1, where=is_other_reference)
        reference_counts = np.bincount(images)
        pair_counts = reference_counts * (reference_counts - 1)
        means = 100 * np.bincount(images, caption_sums) / np.maximum(pair_counts, 1)
        return np.where(pair_counts > 0, means, np.inf)

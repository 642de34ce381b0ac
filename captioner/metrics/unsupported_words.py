"""A hallucination penalty on words that occur in no reference. Unlike CHAIR, it needs no labels."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from captioner.metrics.interface import Corpus, Metric, PerImageStatistics, tokenize_captions


class UnsupportedWords(Metric):
    """Sums the normalised idf, `1 - log df / log N`, over a caption's distinct words that occur in
    none of its references. `df` is the number of the `N` images whose references contain the word.
    So a rare word costs about 1, and "a" about 0. Plural suffixes are ignored."""

    columns = ("unsupported",)
    lower_is_better = True
    scale = 100

    def __init__(self, corpus: Corpus):
        super().__init__(corpus)
        self._stems_by_image = [
            {_strip_plural(word) for words in references for word in words}
            for references in corpus.words
        ]
        document_frequencies = Counter(stem for stems in self._stems_by_image for stem in stems)
        log_image_count = math.log(max(len(self._stems_by_image), 2))
        self._idf = {
            stem: 1 - math.log(frequency) / log_image_count
            for stem, frequency in document_frequencies.items()
        }

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        penalties = []
        for image, words in zip(images, tokenize_captions(captions), strict=True):
            unsupported_stems = set(map(_strip_plural, words)) - self._stems_by_image[image]
            penalties.append(math.fsum(self._idf.get(stem, 1) for stem in unsupported_stems))
        return {"unsupported": self.scale * np.array(penalties)}


@functools.lru_cache(2**16)
def _strip_plural(word: str) -> str:
    """Maps "bus" and "buses", or "horse" and "horses", to one stem, but not "can" and "cane"."""
    return re.sub(r"([sxz]|[cs]h)e$", r"\1", word.removesuffix("s")).rstrip("s")

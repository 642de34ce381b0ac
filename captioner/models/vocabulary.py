"""The word-level tokenizer of models that are trained from scratch."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from captioner.metrics.tokenizer import detokenize, tokenize

EOS = 0
"""Also serves as BOS and as padding, so the model cannot emit either of those by mistake."""
UNK = 1
MAX_LENGTH = 512
_SPECIAL_TOKENS = ("<eos>", "<unk>")


def compute_max_length(captions: Iterable[Sequence]) -> int:
    """Returns the 99th-percentile length of the tokenized `captions`, plus 1 for EOS."""
    percentile = np.quantile([len(caption) for caption in captions], 0.99, method="higher")
    return min(int(percentile) + 1, MAX_LENGTH)


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...] = dataclasses.field(repr=False)
    """Indexed by token id, starting with EOS and UNK."""
    split_words: Callable[[str], list[str]] = dataclasses.field(default=tokenize, repr=False)
    """Splits text into words."""

    bos = EOS
    eos = EOS
    barred = (UNK,)
    token_bytes = None

    @classmethod
    def from_captions(cls, captions: Iterable[Sequence[str]], min_count: int) -> "Vocabulary":
        """Returns the words that occur at least `min_count` times, most frequent first."""
        counts = Counter(word for caption in captions for word in caption)
        frequent_words = {word for word, count in counts.items() if count >= min_count}
        frequent_words -= set(_SPECIAL_TOKENS)
        sorted_words = sorted(frequent_words, key=lambda word: (-counts[word], word))
        return cls((*_SPECIAL_TOKENS, *sorted_words))

    def __len__(self) -> int:
        return len(self.words)

    @property
    def regular_words(self) -> tuple[str, ...]:
        """The words without the special tokens EOS and UNK."""
        return self.words[UNK + 1 :]

    def encode(self, text: str) -> list[int]:
        return [*(self._token_ids.get(word, UNK) for word in self.split_words(text)), EOS]

    def decode(self, tokens: Iterable[int]) -> str:
        return detokenize(self.words[token] for token in tokens if token != EOS)

    def format_token(self, token: int) -> str:
        return self.words[token]

    def extend_vocabulary(self, texts: Iterable[str]) -> "Vocabulary":
        new_words = {
            word for text in texts for word in self.split_words(text)
        } - self._token_ids.keys()
        return dataclasses.replace(self, words=(*self.words, *sorted(new_words)))

    @functools.cached_property
    def _token_ids(self) -> dict[str, int]:
        """Excludes the special tokens, so that a literal "<eos>" in a caption does not end it."""
        return {word: token for token, word in enumerate(self.regular_words, UNK + 1)}

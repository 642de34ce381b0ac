"""Length limits for training captions and for decoding. All token counts include EOS."""

from collections.abc import Iterable, Sequence

import numpy as np

from captioner.config import Model
from captioner.encoders.repository import Repository
from captioner.io.console import log_info
from captioner.models.interface import CaptionModel
from captioner.models.pretrained.tokenizer import get_tokenizer
from captioner.models.vocabulary import MAX_LENGTH as MAX_WORD_LENGTH

MAX_SUBWORD_LENGTH = 2048
"""The highest limit that a pretrained model gets by default."""
OUTLIER_FACTOR = 2
"""Every training row is padded to the longest caption. So a caption that is more than this many
times the 99th percentile does not raise the limit."""
LIMIT_MULTIPLIERS = (1, 5, 10, 20)
"""Each limit compiles and restarts a search, and a length-normalized beam runs close to its limit.
So the limits are few, but at most double once searches are long."""


def count_subwords(model: Model, captions: Iterable[str]) -> list[int]:
    """Returns each caption's token count under the pretrained `model`, without loading it."""
    tokenizer = get_tokenizer(Repository.open(model.base, model.revision), model.verbatim_captions)
    return [len(tokenizer.encode(caption)) for caption in captions]


def choose_max_length(model: Model, token_counts: Sequence[int]) -> int:
    """Returns the default `data.max_length` for training captions of these lengths."""
    counts = np.array(token_counts or [1])
    percentile_99 = int(np.quantile(counts, 0.99, method="higher"))
    if not (model.is_pretrained and model.verbatim_captions):
        return min(percentile_99, MAX_WORD_LENGTH)
    longest = int(counts[counts <= OUTLIER_FACTOR * percentile_99].max())
    return min(longest, MAX_SUBWORD_LENGTH)


def report_truncated_captions(token_counts: Sequence[int], max_length: int, model: Model) -> None:
    if truncated_count := sum(count > max_length for count in token_counts):
        unit = "subword" if model.is_pretrained else "word"
        log_info(
            f"{truncated_count:,} of {len(token_counts):,} training captions exceed the limit of "
            f"{max_length:,} {unit} tokens, and are truncated without EOS. The longest needs "
            f"--config.data.max_length={max(token_counts)}."
        )


def get_length_schedule(model: CaptionModel) -> list[int]:
    """Returns the ascending limits at which decoding tries to finish a caption."""
    if not model.can_exceed_max_length:
        return [model.max_length]
    ceiling = max(model.max_length, MAX_SUBWORD_LENGTH)
    return sorted({min(factor * model.max_length, ceiling) for factor in LIMIT_MULTIPLIERS})

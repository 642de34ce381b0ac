"""The model interface that objectives, sweeps, error analysis and commands depend on."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError, format_item_list
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.packing import PackedCaptions
from decoding import SearchSpace
from decoding.types import State

Weights = dict[str, Array]


class Tokenizer(Protocol):
    """Maps text to a model's token ids and back. Metrics receive text, and tokenize it again."""

    @property
    def bos(self) -> int: ...

    @property
    def eos(self) -> int: ...

    @property
    def barred(self) -> tuple[int, ...]:
        """Special tokens, such as the unknown word, which decoding suppresses."""

    @property
    def token_bytes(self) -> Sequence[bytes] | None:
        """Each subword token's UTF-8 bytes, with spaces. None for a word-level vocabulary."""

    def encode(self, text: str) -> list[int]:
        """Returns the token ids, followed by EOS."""

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text, without EOS."""

    def format_token(self, token: int) -> str:
        """Returns the display text of one token."""

    def extend_vocabulary(self, texts: Iterable[str]) -> Self:
        """Returns a tokenizer extended so that `texts` have no unknown word."""


class LazyFeatures(Protocol):
    """The features of a list of images, loaded lazily when indexed."""

    def __len__(self) -> int: ...

    def __getitem__(self, images: np.ndarray | slice, /) -> Any: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """The outputs of a teacher-forced forward pass. A row packs `width` captions of one image, so
    `length` is their total token count."""

    packed: PackedCaptions
    width: int
    logits: Float[Array, "batch length vocab"]
    attention: Float[Array, "batch length regions"]
    penalties: Float[Array, "batch width"] | float = 0.0
    """The model's auxiliary loss for each caption."""

    @property
    def token_log_probs(self) -> Float[Array, "batch length"]:
        return -optax.softmax_cross_entropy_with_integer_labels(self.logits, self.packed.targets)

    @property
    def log_probs(self) -> Float[Array, "batch width"]:
        """Each caption's log-probability, including EOS. It is 0 for an empty slot."""
        return self.by_caption(self.token_log_probs)

    @property
    def entropies(self) -> Float[Array, "batch length"]:
        """The entropy of the next-token distribution at each position."""
        expected_logit = (jax.nn.softmax(self.logits) * self.logits).sum(axis=-1)
        return jax.nn.logsumexp(self.logits, axis=-1) - expected_logit

    def by_caption(self, values: Float[Array, "batch length"]) -> Float[Array, "batch width"]:
        """Sums `values` over each caption's tokens."""
        return self.packed.sum_by_caption(values, self.width)


class CaptionModel(abc.ABC):
    """A pytree, so that models which differ only in their weights share compiled programs."""

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    @abc.abstractmethod
    def max_length(self) -> int:
        """The maximum number of tokens in a caption, including EOS."""

    @property
    def can_exceed_max_length(self) -> bool:
        """Whether a caption that reaches `max_length` may be decoded again with a higher limit."""
        return False

    def with_max_length(self, max_length: int) -> Self:
        """Returns the model with a fixed `max_length`. It requires `can_exceed_max_length`."""
        raise NotImplementedError(f"The max_length of {type(self).__name__} cannot be changed.")

    @property
    def precision(self) -> str:
        """The operand type of its weight matmuls, which selects the compiler's options."""
        return "float32"

    @property
    def has_batched_state(self) -> bool:
        """Whether every leaf of a search's state is `[batch, ...]`, so that a search can drop
        finished images from it."""
        return False

    @property
    def supports_prefix_trees(self) -> bool:
        """Whether `run_teacher_forcing` accepts a `prefix_tree` row as well as packed captions."""
        return False

    @property
    def image_cost(self) -> int:
        """The approximate cost of processing one image, in caption tokens."""
        return 10

    @property
    def budget(self) -> int:
        """The default maximum beam width of exact search."""
        return 4096

    @abc.abstractmethod
    def get_feature_caches(self) -> list[FeatureCache]:
        """Returns the feature cache of each of its frozen encoders."""

    @abc.abstractmethod
    def with_weights(self, weights: Weights) -> Self:
        """Returns the model with its trainable weights replaced."""

    @abc.abstractmethod
    def build_search_space(self, features: Any) -> SearchSpace:
        """Returns the unconstrained search space for a batch of images."""

    @abc.abstractmethod
    def get_cumulative_attention(self, state: State) -> Float[Array, "batch width regions"]:
        """Returns each hypothesis's cumulative attention to each region; 1 for padding."""

    @abc.abstractmethod
    def run_teacher_forcing(
        self, features: Any, packed: PackedCaptions, width: int, dropout: Dropout = NO_DROPOUT
    ) -> Reading:
        """Runs a differentiable, teacher-forced forward pass."""

    def find_unreadable_images(self, paths: Sequence[Path]) -> dict[Path, str]:
        """Returns an error message for each file that cannot be encoded."""
        messages = {}
        for cache in self.get_feature_caches():
            messages |= cache.find_unreadable_images(paths)
        return messages

    def load_features(self, paths: Sequence[Path]) -> LazyFeatures:
        """Returns the images' features, for `build_search_space` and `run_teacher_forcing`."""
        (cache,) = self.get_feature_caches()
        check_images_readable(cache.find_unreadable_images(paths))
        return cache.load_features(paths)


def check_images_readable(error_messages: dict[Path, str]) -> None:
    if lines := [f"{path}: {message}" for path, message in error_messages.items()]:
        raise InputError(f"These images cannot be read:{format_item_list(lines)}")

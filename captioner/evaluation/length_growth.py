"""Decodes again, with a higher length limit, only the images whose captions reach the limit.

A search's memory is proportional to its limit, and its early stopping is later at a higher one. So
a pretrained model starts at a limit that suits short captions, and follows `get_length_schedule`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from captioner.evaluation.decoder import Decoder
from captioner.models.caption_lengths import get_length_schedule
from captioner.models.interface import LazyFeatures
from decoding import Hypotheses

ImageIndices = Int[np.ndarray, " images"]


@dataclasses.dataclass(frozen=True)
class _FeatureSubset:
    features: LazyFeatures
    image_indices: ImageIndices

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, key: np.ndarray | slice) -> Any:
        return self.features[self.image_indices[key]]


def search_until_finished[Results](
    decoder: Decoder,
    features: LazyFeatures,
    run_search: Callable[[Decoder, LazyFeatures, ImageIndices], Results],
) -> Results:
    """Calls `run_search(decoder, features, image_indices)` at each limit that some image needs.

    `run_search` returns a pytree of `Hypotheses`, such as one per width and alpha. Within each,
    only the rows that reached the previous limit are replaced, so a result does not depend on the
    other images, widths or alphas. `image_indices` are the subset's indices in `features`.
    """
    image_indices = np.arange(len(features))
    limits = get_length_schedule(decoder.model)
    if len(limits) == 1:
        return run_search(decoder, features, image_indices)

    def search_subset(limit: int, image_indices: ImageIndices) -> Results:
        # A beam ranks any finished hypothesis above the truncated ones. Ending them all at the
        # first limit lets one that would win with more tokens rank first, and so trigger the next
        # search. At higher limits, length normalization would let every repetition loop win.
        limited = decoder.with_max_length(limit, forces_final_eos=limit == limits[0])
        return run_search(limited, _FeatureSubset(features, image_indices), image_indices)

    results = search_subset(limits[0], image_indices)
    for limit in limits[1:]:
        all_hypotheses = jax.tree.leaves(results, is_leaf=_is_hypotheses)
        image_indices = np.flatnonzero(np.any(list(map(_reaches_limit, all_hypotheses)), axis=0))
        if not image_indices.size:
            break
        replace_rows = functools.partial(_replace_rows, image_indices, decoder.model.tokenizer.eos)
        longer_results = search_subset(limit, image_indices)
        results = jax.tree.map(replace_rows, results, longer_results, is_leaf=_is_hypotheses)
    return results


def _is_hypotheses(node: object) -> bool:
    return isinstance(node, Hypotheses)


def _reaches_limit(hypotheses: Hypotheses) -> Bool[np.ndarray, " images"]:
    return (np.asarray(hypotheses.lengths) == hypotheses.tokens.shape[-1]).any(axis=-1)


def _replace_rows(
    image_indices: ImageIndices, eos: int, shorter: Hypotheses, longer: Hypotheses
) -> Hypotheses:
    """Replaces the rows of `shorter` that reach its limit. `longer` holds `image_indices`."""
    is_replaced = _reaches_limit(shorter)[image_indices]
    padding = ((0, 0), (0, 0), (0, longer.tokens.shape[-1] - shorter.tokens.shape[-1]))
    padded_tokens = np.pad(shorter.tokens, padding, constant_values=eos)
    merged = jax.tree.map(np.array, shorter)._replace(tokens=padded_tokens)
    for merged_field, longer_field in zip(merged, longer, strict=True):
        merged_field[image_indices[is_replaced]] = np.asarray(longer_field)[is_replaced]
    return merged

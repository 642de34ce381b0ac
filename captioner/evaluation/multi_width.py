"""Decodes each image's best caption at several beam widths, in one shared search.

The beams share the model's state in slots, one for each distinct prefix. An image is *certified* if
a narrow beam proves that no wider beam can beat its caption. When many images are, as after SCST,
the narrow beams run first, and only the uncertified images get the wide search.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import decoding
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.length_growth import search_until_finished
from captioner.evaluation.predict import (
    choose_batch_size,
    map_in_batches,
    predict,
    should_compile_second_step,
)
from captioner.models.interface import LazyFeatures
from captioner.runtime import sharding
from captioner.runtime.compiler import jit_by_precision
from decoding import Hypotheses

MAX_NARROW_WIDTH = 5
PROBE_IMAGE_COUNT = 16
"""Images decoded to estimate the fraction that the narrow beams certify."""
EXTRA_SLOT_COUNT = 3
"""Slots for the prefixes that a narrower beam keeps and the widest does not."""
NARROW_STEP_DIVISOR = 3
"""Once pruning leaves this many times fewer prefixes than slots, a smaller step extends them."""

ImageIndices = Int[np.ndarray, " images"]


class _SearchResult(NamedTuple):
    hypotheses: Hypotheses
    """Its leaves are `[images, widths, alphas, ...]`."""
    is_complete: Bool[Array, " images"]
    """False if a beam overflowed the slots, which invalidates the image's hypotheses."""
    is_certified: Bool[Array, " images"]


def predict_widths(
    decoder: Decoder, features: LazyFeatures, widths: Sequence[int], alphas: Sequence[float]
) -> list[list[Hypotheses]]:
    """Returns the result of `predict` for each of the ascending `widths`."""
    if len(widths) < 2:
        return [predict(decoder, features, width, alphas) for width in widths]
    return search_until_finished(
        decoder,
        features,
        lambda decoder, subset, _: _search_widths(decoder, subset, widths, alphas),
    )


def _search_widths(
    decoder: Decoder, features: LazyFeatures, widths: Sequence[int], alphas: Sequence[float]
) -> list[list[Hypotheses]]:
    search = _MultiWidthSearch(decoder, features, tuple(widths), alphas)
    images = np.arange(len(features))
    if search.is_narrow_first_cheaper():
        hypotheses = search.decode_narrow_first(images)
    else:
        hypotheses = search.decode_all_widths(images)
    return [
        [
            Hypotheses(*(leaf[:, width_index, alpha_index] for leaf in hypotheses))
            for alpha_index in range(len(alphas))
        ]
        for width_index in range(len(widths))
    ]


@dataclasses.dataclass(frozen=True)
class _MultiWidthSearch:
    """Schedules the passes over the images.

    On an accelerator, compilation costs more than decoding. So there it makes a single pass, with
    enough slots that no beam can overflow.
    """

    decoder: Decoder
    features: LazyFeatures
    widths: tuple[int, ...]
    alphas: Sequence[float]

    @property
    def slot_count(self) -> int:
        if sharding.has_accelerator():
            return sum(self.widths)
        return min(self.widths[-1] + EXTRA_SLOT_COUNT, sum(self.widths))

    @property
    def narrow_widths(self) -> tuple[int, ...]:
        return tuple(width for width in self.widths if width <= MAX_NARROW_WIDTH)

    @property
    def narrow_pass_slot_count(self) -> int:
        return min(MAX_NARROW_WIDTH + 1, sum(self.narrow_widths))

    def is_narrow_first_cheaper(self) -> bool:
        """Decodes the first images, to estimate whether a narrow pass saves more than it costs."""
        has_narrow_and_wide = 0 < len(self.narrow_widths) < len(self.widths)
        has_many_images = len(self.features) > 2 * PROBE_IMAGE_COUNT
        if sharding.has_accelerator() or not (has_narrow_and_wide and has_many_images):
            return False
        probe = self._run_pass(np.arange(PROBE_IMAGE_COUNT), self.widths, self.slot_count)
        return bool(probe.is_certified.mean() > self.narrow_pass_slot_count / self.slot_count)

    def decode_all_widths(self, images: ImageIndices) -> Hypotheses:
        result = self._run_pass(images, self.widths, self.slot_count)
        if (overflowed_rows := np.flatnonzero(~result.is_complete)).size:
            retried = self._retry_overflowed(images[overflowed_rows])
            _assign_rows(result.hypotheses, overflowed_rows, retried)
        return result.hypotheses

    def decode_narrow_first(self, images: ImageIndices) -> Hypotheses:
        result = self._run_pass(images, self.narrow_widths, self.narrow_pass_slot_count)
        # For a certified image, each wide beam's result is that of the last narrow beam.
        beam_indices = np.minimum(np.arange(len(self.widths)), len(self.narrow_widths) - 1)
        hypotheses = jax.tree.map(lambda leaf: leaf[:, beam_indices], result.hypotheses)
        if (remaining_rows := np.flatnonzero(~(result.is_complete & result.is_certified))).size:
            _assign_rows(hypotheses, remaining_rows, self.decode_all_widths(images[remaining_rows]))
        return hypotheses

    def _run_pass(
        self, images: ImageIndices, widths: tuple[int, ...], slot_count: int
    ) -> _SearchResult:
        has_narrow_step = (
            slot_count > 2 * MAX_NARROW_WIDTH
            and decoding.supports_exact_pruning(self.decoder.rule)
            and should_compile_second_step(len(self.features) * slot_count)
        )
        narrow_step_slots = slot_count // NARROW_STEP_DIVISOR if has_narrow_step else None
        batch_size = choose_batch_size(self.decoder.model, self.features, slot_count)
        return self._run_batches(images, widths, slot_count, narrow_step_slots, batch_size)

    def _retry_overflowed(self, images: ImageIndices) -> Hypotheses:
        """Decodes with a slot for every hypothesis of every beam. Overflow is rare, so this
        compiles the smallest program: one image per batch, and no narrow step."""
        return self._run_batches(
            images, self.widths, sum(self.widths), narrow_step_slots=None, batch_size=1
        ).hypotheses

    def _run_batches(
        self,
        images: ImageIndices,
        widths: tuple[int, ...],
        slot_count: int,
        narrow_step_slots: int | None,
        batch_size: int,
    ) -> _SearchResult:
        search_batch = functools.partial(
            _search_batch(self.decoder.model.precision),
            self.decoder,
            np.array(self.alphas, np.float32),
            widths,
            slot_count,
            narrow_step_slots,
        )
        return map_in_batches(
            search_batch, lambda indices: (self.features[indices],), images, batch_size, "Decoding"
        )


def _assign_rows(target: Hypotheses, rows: np.ndarray, source: Hypotheses) -> None:
    for target_leaf, source_leaf in zip(target, source, strict=True):
        target_leaf[rows] = source_leaf


@functools.partial(jit_by_precision, static_argnums=(2, 3, 4))
def _search_batch(
    decoder: Decoder,
    alphas: Float[Array, " alphas"],
    widths: tuple[int, ...],
    slot_count: int,
    narrow_step_slots: int | None,
    features: Any,
) -> _SearchResult:
    def search_shard(decoder: Decoder, alphas: Array, features: Any) -> _SearchResult:
        space = decoder.build_search_space(features)
        can_prune = decoding.supports_exact_pruning(decoder.rule)
        trellises, is_complete = decoding.explore_stacked_widths(
            **space,
            widths=widths,
            slots=slot_count,
            length_penalties=list(map(decoder.get_length_penalty, alphas)),
            state_penalty=decoder.state_penalty,
            rule=decoder.rule,
            prune=can_prune,
            narrow_slots=narrow_step_slots,
        )
        last_narrow = sum(width <= MAX_NARROW_WIDTH for width in widths) - 1
        narrow_trellis = jax.tree.map(
            lambda leaf: leaf[:, last_narrow, :, : widths[last_narrow]], trellises
        )

        @functools.partial(jax.vmap, out_axes=(2, 1))
        def select_best(alpha: Array) -> tuple[Hypotheses, Array]:
            """Returns each beam's best hypothesis, and whether the narrow beam's is certified."""
            length_penalty = decoder.get_length_penalty(alpha)
            rank_beam = functools.partial(
                decoding.rank, count=1, eos=space["eos"], length_penalty=length_penalty
            )
            best = jax.vmap(rank_beam, in_axes=1, out_axes=1)(trellises)
            narrow_score = best.scores[:, last_narrow, 0]
            beats_dropped = narrow_score > decoding.best_dropped(narrow_trellis, length_penalty)
            return best, best.finished[:, last_narrow, 0] & beats_dropped

        hypotheses, is_certified_by_alpha = select_best(alphas)
        # The bound on dropped hypotheses holds under the same rule as exact pruning.
        is_certified = is_certified_by_alpha.all(axis=1) & can_prune
        return _SearchResult(hypotheses, is_complete.all(axis=1), is_certified)

    return sharding.map_over_shards(search_shard, (decoder, alphas), features)

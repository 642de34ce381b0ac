"""Decodes any number of images, in batches."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from captioner.config.search import SWEPT_OPTIONS
from captioner.data.readers import infer_image_id
from captioner.errors import InputError, format_item_list
from captioner.evaluation.decoder import Decoder, search_batch
from captioner.evaluation.exact_search import certify_hypotheses
from captioner.evaluation.length_growth import ImageIndices, search_until_finished
from captioner.io.console import log_info, track_progress
from captioner.metrics import Corpus
from captioner.metrics.scorer import Scorer
from captioner.metrics.tokenizer import tokenize
from captioner.models.interface import CaptionModel, LazyFeatures
from captioner.runtime import sharding
from decoding import Hypotheses, minimum_bayes_risk
from decoding.exact import INITIAL_WIDTH
from decoding.types import DEFAULT_LAYOUT

PEAK_MEMORY_FACTOR = 3
"""A search's peak memory, as an approximate multiple of the state that it keeps between steps."""
MIN_ROWS_FOR_PARALLEL_BATCHES = 64
"""Fewer hypotheses than this stay in one batch, since each batch reads all the weights."""
CPU_BATCH_ROWS, ACCELERATOR_BATCH_ROWS = 256, 32_768
"""Hypotheses per batch. The accelerator's value assumes, without measurement, that a step is bound
by kernel launches below it."""
MIN_ROWS_FOR_SECOND_STEP = 4096
"""Below this total number of hypotheses, compiling a second step shape costs more than it saves."""


def should_compile_second_step(row_count: int) -> bool:
    """Whether to also compile a smaller decoding step. This assumes, without measurement, that a
    smaller step is no faster on an accelerator."""
    return row_count >= MIN_ROWS_FOR_SECOND_STEP and not sharding.has_accelerator()


def choose_compactions(model: CaptionModel, row_count: int) -> int:
    """Returns how many times a search of `row_count` hypotheses should shrink each batch."""
    return int(model.has_batched_state and should_compile_second_step(row_count))


def choose_batch_size(model: CaptionModel, features: LazyFeatures, width: int) -> int:
    """Returns the images per batch: enough for efficient matmuls, and few enough to fit in memory
    and stop early. It depends on all of `features`, so searches of subsets share one program."""
    image_count = len(features)
    max_rows = ACCELERATOR_BATCH_ROWS if sharding.has_accelerator() else CPU_BATCH_ROWS
    max_size = max(1, max_rows // width)
    if min(max_size, image_count) > 1:
        leaves = jax.tree.leaves(_run_first_step.eval_shape(model, features[:1], width))
        image_bytes = PEAK_MEMORY_FACTOR * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        max_size = max(1, min(max_size, sharding.get_batch_memory_limit() // image_bytes))
    worker_count = (
        sharding.get_worker_count() if image_count * width >= MIN_ROWS_FOR_PARALLEL_BATCHES else 1
    )
    batches_per_worker = math.ceil(image_count / (jax.device_count() * max_size * worker_count))
    return math.ceil(image_count / (worker_count * batches_per_worker))


@functools.partial(jax.jit, static_argnums=2)
def _run_first_step(model: CaptionModel, features: Any, width: int) -> Any:
    """Returns a search's logits and state. Only their shapes are ever computed."""
    space = model.build_search_space(features)
    state = space.get("layout", DEFAULT_LAYOUT).tile(space["state"], width)
    return space["step"](state, jnp.zeros((1, width), jnp.int32), jnp.int32(0))


def map_in_batches(
    function: Callable[..., Any],
    load_batch: Callable[[np.ndarray], tuple],
    image_indices: np.ndarray,
    batch_size: int,
    title: str,
) -> Any:
    """Concatenates `function(*load_batch(indices))` over batches of `image_indices`."""
    worker_count = sharding.get_worker_count()
    batches, example_mask = sharding.make_padded_batches(
        image_indices, batch_size, jax.device_count()
    )

    def run_batch(indices: np.ndarray) -> Any:
        result = function(*sharding.shard_batch(load_batch, indices))
        return jax.block_until_ready(result) if worker_count > 1 else result

    with ThreadPoolExecutor(worker_count) as pool:
        # A single worker only dispatches its batches, so the progress bar must wait for each.
        completed = map(jax.block_until_ready, pool.map(run_batch, batches))
        results = list(track_progress(completed, title, "batch", total=len(batches)))
    return jax.tree.map(
        lambda *leaves: np.stack(leaves)[example_mask], *sharding.gather_to_host(results)
    )


def predict(
    decoder: Decoder,
    features: LazyFeatures,
    width: int,
    alphas: Sequence[float],
    count: int = 1,
    batch_size: int | None = None,
    corpus: Corpus | None = None,
) -> list[Hypotheses]:
    """Returns the first `count` hypotheses per image as NumPy arrays, for each alpha.

    They may be longer than the model's `max_length`: see `search_until_finished`. `corpus`
    identifies the images to a `--utility` that needs them; its references are never read.
    """
    if decoder.options.strategy.startswith("mbr") and decoder.cider is None:
        corpus = corpus or Corpus(range(len(features)), [])
        results = _run_mbr_on_host(decoder, features, width, alphas, corpus)
        return jax.tree.map(lambda field: np.asarray(field[:, :count]), results)
    run_search = functools.partial(_search_in_batches, width, alphas, count, batch_size)
    return search_until_finished(decoder, features, run_search)


def _search_in_batches(
    width: int,
    alphas: Sequence[float],
    count: int,
    batch_size: int | None,
    decoder: Decoder,
    features: LazyFeatures,
    image_indices: ImageIndices,
) -> list[Hypotheses]:
    options = decoder.options
    is_exact = options.strategy == "exact"
    width = min(INITIAL_WIDTH, decoder.budget) if is_exact else width
    max_width = max(width, options.mbr_samples) if options.strategy.startswith("mbr") else width
    results = map_in_batches(
        functools.partial(
            search_batch(decoder.model.precision),
            decoder,
            alphas=np.array(alphas, np.float32),
            width=width,
            count=count,
            compactions=choose_compactions(decoder.model, len(features) * max_width),
        ),
        lambda rows: (features[rows], image_indices[rows]),
        np.arange(len(features)),
        batch_size or choose_batch_size(decoder.model, features, max_width),
        f"Decoding ({options.strategy})",
    )
    if not is_exact or decoder.budget <= width:
        return results
    return [
        certify_hypotheses(decoder, features, hypotheses, alpha)
        for hypotheses, alpha in zip(results, alphas, strict=True)
    ]


def _run_mbr_on_host(
    decoder: Decoder, features: LazyFeatures, width: int, alphas: Sequence[float], corpus: Corpus
) -> list[Hypotheses]:
    """Minimum Bayes risk decoding with any metric. Each sample is a single pseudo-reference."""
    options = decoder.options

    def decode_all(hypotheses: Hypotheses) -> list[list[str]]:
        return [list(map(decoder.model.tokenizer.decode, x)) for x in hypotheses.tokens.tolist()]

    sampler = decoder.with_options(strategy="sample", seed=options.seed + 1)
    (samples,) = predict(sampler, features, options.mbr_samples, [0], options.mbr_samples)
    pseudo_references = decode_all(samples)
    # The metric sees one corpus entry for each distinct (image, pseudo-reference) pair.
    entries = sorted(
        {
            (image, text)
            for image, texts in enumerate(pseudo_references)
            for text in filter(tokenize, texts)
        }
    )
    pseudo_reference_corpus = Corpus(
        [corpus.ids[image] for image, _ in entries],
        [[text] for _, text in entries],
        corpus.paths and [corpus.paths[image] for image, _ in entries],
    )
    scorer = Scorer(pseudo_reference_corpus, [options.utility], options.plugin_settings)

    def rerank_candidates(candidates: Hypotheses) -> Hypotheses:
        captions = decode_all(candidates)
        queries = [
            (entry_index, caption)
            for entry_index, (image, _) in enumerate(entries)
            for caption in sorted(set(captions[image]))
        ]
        scores = scorer.score_sentences(*zip(*queries, strict=True))[0]
        score_by_pair = {
            (*entries[entry_index], caption): score
            for (entry_index, caption), score in zip(queries, scores, strict=True)
        }
        utilities = [
            [
                [score_by_pair.get((image, text, caption), 0) for text in pseudo_references[image]]
                for caption in image_captions
            ]
            for image, image_captions in enumerate(captions)
        ]
        utility = jax.tree_util.Partial(_get_precomputed_utilities, np.array(utilities))
        return minimum_bayes_risk(candidates, samples, utility)

    generator = decoder.with_options(
        strategy="beam" if options.strategy == "mbr_beam" else "sample"
    )
    return list(map(rerank_candidates, predict(generator, features, width, alphas, width)))


def _get_precomputed_utilities(utilities: np.ndarray, *_: Hypotheses) -> np.ndarray:
    return utilities


def merge_search_options(
    best: Mapping[str, Any], overrides: Mapping[str, Any], count: int
) -> dict[str, Any]:
    """Returns `overrides` on top of the width and alpha in a workdir's `best`. Those two were
    selected together, for beam search, so they apply only if that search will run."""
    keeps_search = overrides.keys().isdisjoint(["beam_size", "strategy"])
    if keeps_search and 1 <= count <= best.get("beam_size", 0):
        return {name: best[name] for name in SWEPT_OPTIONS} | dict(overrides)
    return dict(overrides)


def search_images(
    decoder: Decoder, paths: Sequence[Path], beam_size: int, alpha: float, count: int
) -> Hypotheses:
    """Returns up to `count` hypotheses per image file: best first, or samples in drawn order."""
    decoder.with_options(beam_size=beam_size, alpha=alpha).options.check([beam_size])
    max_count = 1 if decoder.options.strategy == "exact" else beam_size
    if not 1 <= count <= max_count:
        raise InputError(f"--count must be from 1 to {max_count} for this search, not {count}.")
    corpus = Corpus(list(map(infer_image_id, paths)), [], paths)
    return predict(decoder, decoder.load_features(paths), beam_size, [alpha], count, corpus=corpus)[
        0
    ]


def caption(
    decoder: Decoder,
    images: Sequence[str | Path],
    beam_size: int = 5,
    alpha: float = 0.7,
    count: int = 1,
) -> list[list[str]]:
    """Returns the texts of `search_images`, and reports truncated captions on stderr."""
    if not (paths := list(map(Path, images))):
        return []
    hypotheses = search_images(decoder, paths, beam_size, alpha, count)
    is_truncated = ~hypotheses.finished & (hypotheses.lengths > 0)
    if is_truncated.any():
        truncated_paths = [paths[index] for index in np.flatnonzero(is_truncated.any(axis=-1))]
        log_info(
            f"Captions truncated at max_length={hypotheses.tokens.shape[-1]} tokens, before EOS: "
            f"{is_truncated.sum():,}.{format_item_list(truncated_paths, 10)}"
        )
    return decoder.decode_texts(hypotheses)

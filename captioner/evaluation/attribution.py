"""Error analysis: attributes each poor caption to the search or to the model.

The beam's output is compared with the references and with exact search's caption, under the score
that the search maximizes.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import decoding
from captioner.config.search import DEFAULT_OPTIONS, Options, Sweep
from captioner.data.dataset import Split
from captioner.errors import InputError
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.error_rows import (
    EXACT_SLOT,
    OUTPUT_SLOT,
    REFERENCE_SLOT,
    ErrorAttribution,
    build_error_rows,
    build_exact_columns,
    get_unreachable_reason,
)
from captioner.evaluation.evaluated_models import (
    ModelsByName,
    acquire_results_directory,
    exclude_training_images,
    get_model_columns,
)
from captioner.evaluation.length_fit import fit_max_length
from captioner.evaluation.predict import choose_batch_size, map_in_batches, predict
from captioner.evaluation.verdicts import summarize_verdicts
from captioner.io.console import log_info
from captioner.io.files import write_csv, write_json
from captioner.metrics import Corpus
from captioner.metrics.scorer import Scorer
from captioner.models.interface import CaptionModel
from captioner.runtime import sharding
from captioner.runtime.compiler import jit_by_precision
from captioner.storage.cells import Row
from decoding.types import gather_beams

FORMAT_VERSION = 1


class ErrorAnalysis(NamedTuple):
    """The analysis of one checkpoint at one beam width."""

    beam_size: int
    rows: list[Row]
    attribution: ErrorAttribution


def run_error_analysis(
    models: ModelsByName,
    split: Split,
    grid: Sweep,
    output_directory: Path | None = None,
    options: Options = DEFAULT_OPTIONS,
    worse_than: str = "human",
) -> list[Row]:
    """Writes `errors.csv` and `summary.json`, and returns a summary for each checkpoint and width.

    `grid` has exactly one alpha.
    """
    if not re.fullmatch(r"human|inf|\d+\.?\d*", worse_than):
        raise InputError(f"--worse_than must be human, a CIDEr or inf, not {worse_than!r}.")
    if options.strategy != "beam":
        raise InputError(
            f"Error analysis judges a beam search, but --strategy is {options.strategy!r}."
        )
    options.check(grid.beam_sizes, grid.exact)
    decoders = [Decoder.of(*members, options=options) for members in models.values()]
    (alpha,) = grid.alphas
    held_out_split = exclude_training_images(models, split, grid.split)
    settings = {"split": grid.split, "beam_size": grid.beam_sizes, "alpha": alpha}
    settings |= {"worse_than": worse_than, "exact": grid.exact}

    outputs = ["errors.csv", "summary.json"]
    with acquire_results_directory(
        output_directory, outputs, models, split, settings, options
    ) as directory:
        all_rows, summaries = [], []
        for name, decoder in zip(models, decoders, strict=True):
            for beam_size, rows, _ in iterate_error_analyses(
                decoder, held_out_split, grid, worse_than
            ):
                row_labels = get_model_columns(name, models[name]) | {
                    "beam_size": beam_size,
                    "alpha": alpha,
                }
                all_rows += [row_labels | row for row in rows]
                summaries.append(row_labels | summarize_verdicts(rows))
                if truncated_count := sum(not row["finished"] for row in rows):
                    log_info(
                        f"{truncated_count:,} of {len(rows):,} outputs of {name} at width "
                        f"{beam_size} reached the length limit before EOS."
                    )
        if sharding.is_primary_host():
            write_csv(directory / "errors.csv", all_rows)
            content = {"format_version": FORMAT_VERSION, "summaries": summaries}
            write_json(directory / "summary.json", content)
    log_info(f"Wrote {directory / 'errors.csv'} and {directory / 'summary.json'}.")
    return summaries


def iterate_error_analyses(
    decoder: Decoder,
    split: Split,
    grid: Sweep,
    worse_than: str = "human",
    *,
    image_indices: Sequence[int] | None = None,
    keep_trellis: bool = False,
) -> Iterator[ErrorAnalysis]:
    """Yields the analysis at each of the grid's widths. They share one exact search.

    `image_indices` limits it to those images. CIDEr's document frequencies still come from all of
    `split`, so an image's score and verdict do not depend on the other images analyzed.
    """
    (alpha,) = grid.alphas
    scorer = Scorer(Corpus(split.ids, split.references), ["cider"])
    if worse_than == "human":
        thresholds = scorer.compute_human_cider()
    else:
        thresholds = np.full(len(split.ids), float(worse_than))
    subset = list(range(len(split.ids)) if image_indices is None else image_indices)
    split, thresholds = split.select_images(subset), thresholds[subset]

    def compute_ciders(captions: Sequence[str]) -> np.ndarray:
        corpus_captions = np.full(len(scorer.corpus.ids), "", object)
        corpus_captions[subset] = captions
        return scorer(corpus_captions.tolist()).per_image["cider"][subset]

    features = decoder.load_features(split.paths)
    decoder = fit_max_length(decoder, features, grid.beam_sizes, alpha, split.references)
    exact = None
    if grid.exact:
        (exact,) = predict(decoder.with_options(strategy="exact"), features, 1, [alpha])
    model = decoder.model
    reference_counts = np.array(list(map(len, split.references)))
    buckets = _bucket_by_reference_count(reference_counts)

    def load_batch(slot_count: int, indices: np.ndarray) -> tuple:
        references = [split.references[index] for index in indices]
        tokens, lengths = _encode_references(model, references, slot_count)
        if exact is not None:
            tokens[:, EXACT_SLOT] = exact.tokens[indices, 0]
            lengths[:, EXACT_SLOT] = exact.lengths[indices, 0]
        return features[indices], tokens, lengths

    def attribute_batch(width: int, *batch: Any) -> ErrorAttribution:
        attribution = attribute_errors(model.precision)(decoder, *batch, alpha=alpha, width=width)
        return attribution if keep_trellis else attribution._replace(trellis=None)

    image_order = np.concatenate(buckets).argsort()
    for width in sorted(set(grid.beam_sizes)):
        bucket_attributions = []
        for indices in buckets:
            slot_count = REFERENCE_SLOT + int(reference_counts[indices].max())
            batch_size = min(
                len(indices), choose_batch_size(model, features, max(width, slot_count))
            )
            compute = functools.partial(attribute_batch, width)
            load = functools.partial(load_batch, slot_count)
            title = f"Error analysis at width {width}"
            bucket_attributions.append(map_in_batches(compute, load, indices, batch_size, title))
        attribution = jax.tree.map(
            lambda *leaves: np.concatenate(leaves)[image_order], *bucket_attributions
        )
        rows = build_error_rows(model, split, compute_ciders, attribution, thresholds)
        if exact is not None:
            certified = exact.certified[:, 0]
            exact_columns = build_exact_columns(model, compute_ciders, attribution, certified)
            rows = [row | columns for row, columns in zip(rows, exact_columns, strict=True)]
        yield ErrorAnalysis(width, rows, attribution)


def _bucket_by_reference_count(reference_counts: np.ndarray) -> list[np.ndarray]:
    """Returns image indices, grouped by powers of 8 so that one image's hundreds of references do
    not pad every batch."""
    bucket_ids = np.ceil(np.log2(np.maximum(reference_counts, 8)) / 3)
    return [np.flatnonzero(bucket_ids == bucket_id) for bucket_id in np.unique(bucket_ids)]


def _encode_references(
    model: CaptionModel, references: Sequence[Sequence[str]], slot_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns tokens and lengths, from `REFERENCE_SLOT` on. An unreachable one has length 0."""
    lengths = np.zeros((len(references), slot_count), np.int32)
    tokens = np.full((*lengths.shape, model.max_length), model.tokenizer.eos, np.int32)
    for image_index, image_references in enumerate(references):
        for slot, reference in enumerate(image_references, REFERENCE_SLOT):
            token_ids = model.tokenizer.encode(reference)
            if not get_unreachable_reason(model, token_ids):
                tokens[image_index, slot, : len(token_ids)] = token_ids
                lengths[image_index, slot] = len(token_ids)
    return tokens, lengths


@functools.partial(jit_by_precision, static_argnames="width")
def attribute_errors(
    decoder: Decoder, features: Any, tokens: Array, lengths: Array, alpha: Array, *, width: int
) -> ErrorAttribution:
    """Runs a beam search on a batch, and compares its output with the captions in `tokens`."""
    attribute_shard = functools.partial(_attribute_shard, width)
    return sharding.map_over_shards(attribute_shard, (decoder, alpha), features, tokens, lengths)


def _attribute_shard(
    width: int, decoder: Decoder, alpha: Array, features: Any, tokens: Array, lengths: Array
) -> ErrorAttribution:
    space, length_penalty = decoder.build_search_space(features), decoder.get_length_penalty(alpha)
    search_arguments: dict[str, Any] = {**space, "state_penalty": decoder.state_penalty}
    # Without length penalties the search never stops early, so a missing prefix was pruned.
    trellis = decoding.explore(**search_arguments, width=width, rule=decoder.rule)
    output = decoding.rank(trellis, count=1, eos=space["eos"], length_penalty=length_penalty)
    # The output is rescored with the other captions, so that all have the same rounding error.
    captions, token_log_probs = decoding.rescore(
        **search_arguments,
        tokens=tokens.at[:, OUTPUT_SLOT].set(output.tokens[:, 0]),
        lengths=lengths.at[:, OUTPUT_SLOT].set(output.lengths[:, 0]),
        length_penalty=length_penalty,
    )
    references = jax.tree.map(lambda leaf: leaf[:, REFERENCE_SLOT:], captions)
    verdicts, reference_indices = decoding.attribute(captions, references)
    exact_caption = jax.tree.map(lambda leaf: leaf[:, EXACT_SLOT, None], captions)
    exact_verdicts, _ = decoding.attribute(captions, exact_caption)

    slots = jnp.arange(REFERENCE_SLOT + 1)
    slots += reference_indices[:, None] * (slots == REFERENCE_SLOT)
    captions, token_log_probs = jax.tree.map(
        lambda leaf: gather_beams(leaf, slots), (captions, token_log_probs)
    )
    return ErrorAttribution(
        captions=captions,
        token_log_probs=token_log_probs,
        pruned_at=decoding.fell_off(trellis, captions),
        verdicts=verdicts,
        reference_indices=reference_indices,
        is_search_error=jnp.equal(exact_verdicts, decoding.Verdict.SEARCH.value),
        trellis=trellis,
    )

"""Converts the arrays of an error analysis into the rows of `errors.csv`."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

import decoding
from captioner.data.dataset import Split
from captioner.metrics.tokenizer import detokenize, tokenize
from captioner.models.interface import CaptionModel
from captioner.storage.cells import Row

OUTPUT_SLOT, EXACT_SLOT, REFERENCE_SLOT = 0, 1, 2
"""Indices into an image's rescored captions."""
EQUALS_REFERENCE = "equals a reference"
CiderFunction = Callable[[Sequence[str]], np.ndarray]
"""Maps one caption for each analyzed image to its CIDEr."""


class ErrorAttribution(NamedTuple):
    captions: decoding.Hypotheses
    """The beam's output, exact search's caption, and the reference that decides the verdict."""
    token_log_probs: Float[Array, "batch 3 length"]
    pruned_at: Int[Array, "batch 3"]
    """The step, from 1, at which the beam pruned each caption, or 0 if it never did."""
    verdicts: Int[Array, " batch"]
    reference_indices: Int[Array, " batch"]
    """The index of the deciding reference among the image's references."""
    is_search_error: Bool[Array, " batch"]
    """Whether exact search found a caption that outscores the output."""
    trellis: decoding.Trellis | None
    """The search that generated the output."""


def get_unreachable_reason(model: CaptionModel, token_ids: Sequence[int]) -> str:
    """Returns why the model cannot generate `token_ids`, or an empty string if it can."""
    if not set(model.tokenizer.barred).isdisjoint(token_ids):
        return "unknown word"
    return "too long" if len(token_ids) > model.max_length else ""


def build_error_rows(
    model: CaptionModel,
    split: Split,
    compute_ciders: CiderFunction,
    attribution: ErrorAttribution,
    thresholds: np.ndarray,
) -> list[Row]:
    """Returns a row for each image. An output whose CIDEr reaches its threshold is correct."""
    outputs, ciders = _decode_and_score(
        model, compute_ciders, attribution.captions.tokens[:, OUTPUT_SLOT]
    )
    rows = []
    for index, references in enumerate(split.references):
        verdict, reason = decoding.Verdict(attribution.verdicts[index]).name.lower(), ""
        if verdict == "correct":
            reason = EQUALS_REFERENCE
        elif ciders[index] >= thresholds[index]:
            verdict, reason = "correct", "good enough"
        elif verdict == "unreachable":
            reason = _explain_unreachable(model, references)
        output_score, output_log_probs = _get_scores(attribution, index, OUTPUT_SLOT)
        reference_score, reference_log_probs = _get_scores(attribution, index, REFERENCE_SLOT)
        pruned_at = int(attribution.pruned_at[index, REFERENCE_SLOT])
        rows.append(
            {
                "image": split.ids[index],
                "output": outputs[index],
                "output_score": output_score,
                "reference": detokenize(tokenize(references[attribution.reference_indices[index]])),
                "reference_score": reference_score,
                "verdict": verdict,
                "reason": reason,
                "cider": float(ciders[index]),
                "cider_bar": float(thresholds[index]),
                "fell_off_at": pruned_at if pruned_at and reference_score is not None else None,
                "output_log_probs": output_log_probs,
                "reference_log_probs": reference_log_probs,
                "finished": bool(attribution.captions.finished[index, OUTPUT_SLOT]),
            }
        )
    return rows


def build_exact_columns(
    model: CaptionModel,
    compute_ciders: CiderFunction,
    attribution: ErrorAttribution,
    certified: Array,
) -> list[Row]:
    """Returns each image's exact-search columns, which repeat an output that was not beaten."""
    image_indices = np.arange(len(certified))
    slots = np.where(attribution.is_search_error, EXACT_SLOT, OUTPUT_SLOT)
    tokens = attribution.captions.tokens[image_indices, slots]
    captions, ciders = _decode_and_score(model, compute_ciders, tokens)
    columns = {
        "search_error": attribution.is_search_error.tolist(),
        "certified": certified.tolist(),
        "exact": captions,
        "exact_score": attribution.captions.scores[image_indices, slots].tolist(),
        "exact_cider": ciders.tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _explain_unreachable(model: CaptionModel, references: Sequence[str]) -> str:
    reasons = {
        get_unreachable_reason(model, model.tokenizer.encode(reference)) or "barred by a constraint"
        for reference in references
    }
    return " and ".join(sorted(reasons))


def _get_scores(
    attribution: ErrorAttribution, index: int, slot: int
) -> tuple[float | None, str | None]:
    """Returns a caption's score and token log-probabilities (as JSON), or None if unreachable."""
    score = float(attribution.captions.scores[index, slot])
    if score == -np.inf:
        return None, None
    length = attribution.captions.lengths[index, slot]
    log_probs = attribution.token_log_probs[index, slot, :length].tolist()
    return score, json.dumps([round(log_prob, 3) for log_prob in log_probs])


def _decode_and_score(
    model: CaptionModel, compute_ciders: CiderFunction, tokens: Array
) -> tuple[list[str], np.ndarray]:
    captions = list(map(model.tokenizer.decode, tokens.tolist()))
    return captions, compute_ciders(captions)

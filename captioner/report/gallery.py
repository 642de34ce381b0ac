"""Example images with their captions, verdicts and beam trees. It needs a run's workdir.

Each stage gets the error analysis of `captioner eval errors` at its selected search. A card's
verdict, its tree and its caption at that width all come from that one search.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from captioner import runtime
from captioner.config import Sweep
from captioner.data.dataset import Split
from captioner.errors import InputError
from captioner.evaluation.attribution import ErrorAnalysis, iterate_error_analyses
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.error_rows import EQUALS_REFERENCE, OUTPUT_SLOT
from captioner.models.interface import Tokenizer
from captioner.report import cells, gallery_inputs
from captioner.report.groups import ResultSelector, SeedGroup, deduplicate
from captioner.report.recommendation import select_searches
from captioner.report.summary import format_search
from captioner.report.table import Table
from captioner.report.tree import TreeNode, build_beam_tree
from captioner.storage.cells import Row

CARD_COUNT = 48
MAX_PRETRAINED_IMAGE_COUNT = 200
"""Analyzing every image would take a pretrained model several times as long as its sweep."""


class VerdictLabel(NamedTuple):
    title: str
    definition: str


VERDICT_LABELS = {
    "equal": VerdictLabel("equals a reference", "The caption is one of the references."),
    "threshold": VerdictLabel(
        "reaches the CIDEr threshold",
        "Its CIDEr is at least the mean CIDEr of each reference against the others. CIDEr measures "
        "n-gram overlap, so the caption can still misdescribe the image.",
    ),
    "search": VerdictLabel(
        "search error",
        "It is below the threshold, and the model scores a reference higher, or it is unfinished.",
    ),
    "model": VerdictLabel(
        "model error", "It is below the threshold, and the model scores no reference higher."
    ),
    "unreachable": VerdictLabel(
        "unreachable", "It is below the threshold, and the model cannot generate any reference."
    ),
}


class CaptionLine(NamedTuple):
    caption: str
    cider: float
    widths: list[str]
    is_analyzed: bool
    """Whether this is the caption of the verdict and the tree."""


class StageCard(NamedTuple):
    title: str
    search: str
    alpha: float
    verdict: str
    explanation: str
    captions: list[CaptionLine]
    tree: list[TreeNode]


class Card(NamedTuple):
    image_id: Any
    thumbnail: bytes
    references: Sequence[str]
    stages: list[StageCard]


class Gallery(NamedTuple):
    cards: list[Card]
    totals: Table
    verdict_labels: Mapping[str, VerdictLabel] = VERDICT_LABELS


def build_gallery(group: SeedGroup, code: Sequence[str] = ()) -> Gallery:
    """Returns the gallery of the group's first run, at the searches selected for the group."""
    if jax.process_count() > 1:  # the other hosts have exited, and decoding would wait for them
        raise InputError("It needs a single host: run `captioner eval report` on this workdir.")
    runtime.configure_jax()
    selectors, seed, run = select_searches(group), group.split_by_seed()[0], group.runs[0]
    checkpoints = {
        stage: gallery_inputs.load_swept_checkpoint(run, stage, code) for stage in selectors
    }
    first_checkpoint = next(iter(checkpoints.values()))
    split = gallery_inputs.load_swept_split(run, first_checkpoint)
    sample = list(range(group.image_count))
    if first_checkpoint.config.model.is_pretrained:
        sample = _space_evenly(sample, MAX_PRETRAINED_IMAGE_COUNT)

    analyses, tokenizers, analysis_cache = {}, {}, {}
    for stage, selector in selectors.items():
        decoder = Decoder.of(checkpoints[stage])
        # A stage that never improved has its parent's weights.
        cache_key = run.stages[stage].key.weights, selector.beam_size, selector.alpha
        if cache_key not in analysis_cache:
            grid = Sweep(beam_sizes=(int(selector.beam_size),), alphas=(selector.alpha,))
            analysis_cache[cache_key] = next(
                iterate_error_analyses(
                    decoder, split, grid, image_indices=sample, keep_trellis=True
                )
            )
        analyses[stage], tokenizers[stage] = analysis_cache[cache_key], decoder.model.tokenizer

    categories = [list(map(_categorize_verdict, analysis.rows)) for analysis in analyses.values()]
    row_indices = {sample[index]: index for index in select_card_indices(categories, CARD_COUNT)}
    stage_cards = [
        _build_stage_cards(seed, selector, analyses[stage], tokenizers[stage], split, row_indices)
        for stage, selector in selectors.items()
    ]
    has_pixels = first_checkpoint.config.data.encoder != "precomputed"
    cards = [
        Card(
            split.ids[index],
            gallery_inputs.encode_thumbnail(split.paths[index]) if has_pixels else b"",
            split.references[index],
            stages,
        )
        for index, *stages in zip(row_indices, *stage_cards, strict=True)
    ]
    return Gallery(cards, _build_totals_table(group, selectors, analyses))


def select_card_indices(categories: Sequence[Sequence[Hashable]], count: int) -> list[int]:
    """Returns image indices, taken round-robin from each category of each stage, rarest first.

    >>> select_card_indices([["model"] * 97 + ["search"] + ["threshold"] * 2], 5)
    [97, 98, 0, 99, 24]
    """
    indices_by_category = defaultdict(list)
    for stage_index, stage_categories in enumerate(categories):
        for image_index, category in enumerate(stage_categories):
            indices_by_category[stage_index, category].append(image_index)
    rarest_first = sorted(indices_by_category.values(), key=len)
    samples = [_space_evenly(indices, count) for indices in rarest_first]
    interleaved = itertools.chain(*itertools.zip_longest(*samples))
    return deduplicate(index for index in interleaved if index is not None)[:count]


def _space_evenly(indices: Sequence[int], max_count: int) -> list[int]:
    positions = np.linspace(0, len(indices) - 1, min(max_count, len(indices))).astype(int)
    return [indices[position] for position in positions]


def _build_stage_cards(
    seed: SeedGroup,
    selector: ResultSelector,
    analysis: ErrorAnalysis,
    tokenizer: Tokenizer,
    split: Split,
    row_indices: Mapping[int, int],
) -> list[StageCard]:
    """`row_indices` maps the index in `split` of each card's image to its row of `analysis`."""
    results = {
        width: seed.get_results(selector._replace(beam_size=width))[0] for width in seed.widths
    }
    entries = {width: gallery_inputs.read_captions(result) for width, result in results.items()}
    attribution = analysis.attribution
    cards = []
    for image_index, index in row_indices.items():
        row = analysis.rows[index]
        scored_captions = {
            width: (entries[width][image_index]["caption"], result.per_image["cider"][image_index])
            for width, result in results.items()
        }
        # The sweep used other batch shapes, and rounding can then change a close decision.
        scored_captions[selector.beam_size] = row["output"], row["cider"]
        output_length = attribution.captions.lengths[index, OUTPUT_SLOT]
        tree = build_beam_tree(
            jax.tree.map(lambda leaf, index=index: leaf[index], attribution.trellis),
            tokenizer,
            attribution.captions.tokens[index, OUTPUT_SLOT, :output_length].tolist(),
            split.references[image_index][attribution.reference_indices[index]],
        )
        card = StageCard(
            title=seed.format_stage_title(selector.stage),
            search=format_search(selector),
            alpha=selector.alpha,
            verdict=_categorize_verdict(row)[0],
            explanation=_explain_verdict(row),
            captions=_merge_captions(scored_captions, row["output"]),
            tree=tree,
        )
        cards.append(card)
    return cards


def _merge_captions(
    scored_captions: Mapping[float, tuple[str, float]], analyzed_caption: str
) -> list[CaptionLine]:
    """Returns each distinct caption, with the widths that generated it."""
    lines: dict[str, CaptionLine] = {}
    for width, (caption, cider) in scored_captions.items():
        new_line = CaptionLine(caption, float(cider), [], caption == analyzed_caption)
        lines.setdefault(caption, new_line).widths.append(cells.format_beam_width(width))
    return list(lines.values())


def _categorize_verdict(row: Row) -> tuple[str, str]:
    """Returns a key of `VERDICT_LABELS`, and the reason if the references are unreachable."""
    if row["verdict"] == "correct":
        return "equal" if row["reason"] == EQUALS_REFERENCE else "threshold", ""
    return row["verdict"], row["reason"]


def _explain_verdict(row: Row) -> str:
    verdict, unreachable_reason = _categorize_verdict(row)
    if verdict == "equal":
        return ""
    threshold = "undefined for a single reference"
    if math.isfinite(row["cider_bar"]):
        threshold = f"{row['cider_bar']:.0f}"
    sentences = [f"CIDEr {row['cider']:.0f}; the threshold is {threshold}."]
    if verdict in ("search", "model"):
        sentences.append(f"The model scores “{row['reference']}” {row['reference_score']:.1f}.")
        if row["output_score"] is not None:
            sentences.append(f"It scores its output {row['output_score']:.1f}.")
    if unreachable_reason:
        sentences.append(f"References: {unreachable_reason}.")
    if not row["finished"]:
        sentences.append("The output reached the length limit.")
    return " ".join(sentences)


def _build_totals_table(
    group: SeedGroup, selectors: Mapping[str, ResultSelector], analyses: Mapping[str, ErrorAnalysis]
) -> Table:
    seed = group.split_by_seed()[0]
    subject = group.label
    if len(group.runs) > 1:
        subject += f", seed {group.runs[0].settings['seed']}"
    searches = "; ".join(
        f"{seed.format_stage_title(stage)} at {format_search(selector)}"
        for stage, selector in selectors.items()
    )
    analyzed_count = len(analyses[group.stages[0]].rows)
    scope = (
        "all" if analyzed_count == group.image_count else f"{analyzed_count} evenly spaced of the"
    )
    caption = (
        f"Verdicts on {scope} {group.image_count:,} {group.split} images of {subject}: {searches}."
    )
    table = Table("verdicts", caption)
    table.add_stall_notes(seed)
    counts = {
        seed.format_stage_title(stage): Counter(map(_categorize_verdict, analysis.rows))
        for stage, analysis in analyses.items()
    }
    categories = set(itertools.chain(*counts.values()))
    for verdict, label in VERDICT_LABELS.items():
        for reason in sorted(reason for name, reason in categories if name == verdict) or [""]:
            row = {"Verdict": f"{label.title}: {reason}" if reason else label.title}
            table.rows.append(
                row | {title: counter[verdict, reason] for title, counter in counts.items()}
            )
    return table

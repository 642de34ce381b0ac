"""Eight hypotheses about beam search, each stated as quantities that it predicts are positive."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from captioner.report.estimates import BootstrapSamples, Estimate
from captioner.report.groups import ResultSelector, SeedGroup, SeedGroups, deduplicate
from captioner.report.table import Table
from captioner.study.experiments import ALPHA, REQUIRED_STAGES, STRATEGIES

Quantity = Callable[[SeedGroup], BootstrapSamples]


class Claim(NamedTuple):
    text: str
    quantities: dict[str, Quantity]
    stage: str = "xe"
    """The claim is untested if this stage never improved on its initial weights."""


def decide_verdict(estimates: list[Estimate]) -> str:
    if any(max(estimate.high, *estimate.seeds) < 0 for estimate in estimates):
        return "contradicted"
    if all(min(estimate.low, *estimate.seeds) > 0 for estimate in estimates):
        return "supported"
    return "undecided"


def _get_score(
    group: SeedGroup, column: str, stage: str, width: int, alpha: float = ALPHA
) -> BootstrapSamples:
    return group.get_bootstrap_samples(column, ResultSelector(stage, width, alpha))


def _make_width_difference(
    column: str, stage: str, width: int, baseline_width: int, alpha: float = ALPHA
) -> Quantity:
    """Returns the quantity: `column` at `width` minus `column` at `baseline_width`."""
    return lambda group: group.compute_width_gain(
        ResultSelector(stage, baseline_width, alpha), width, column
    )


def _make_strategy_difference(column: str, strategy: str, baseline_strategy: str) -> Quantity:
    """Returns the quantity: `column` of `strategy` minus that of `baseline_strategy`, for the
    first seed's XE stage."""

    def compute_difference(group: SeedGroup) -> BootstrapSamples:
        first_seed = group.split_by_seed()[0]
        score = first_seed.get_bootstrap_samples(column, STRATEGIES[strategy].make_selector("xe"))
        return score - first_seed.get_bootstrap_samples(
            column, STRATEGIES[baseline_strategy].make_selector("xe")
        )

    return compute_difference


def _compute_excess_cider_drop(group: SeedGroup) -> BootstrapSamples:
    return _make_width_difference("cider", "xe", 5, 20, alpha=0)(group) - 2


def _compute_excess_length_recovery(group: SeedGroup) -> BootstrapSamples:
    greedy_length = _get_score(group, "length", "xe", 1, alpha=0)
    unnormalized_length = _get_score(group, "length", "xe", 20, alpha=0)
    midpoint = (greedy_length + unnormalized_length) / 2
    return _get_score(group, "length", "xe", 20) - midpoint


def _compute_novelty_drop(group: SeedGroup) -> BootstrapSamples:
    return 100 * _make_width_difference("novel", "xe", 1, 50)(group)


def _compute_margin_over_best_xe(group: SeedGroup) -> BootstrapSamples:
    """XE's width and alpha are selected on the scored split, which can only favour XE."""
    xe_selectors = [selector for selector in group.grid if selector.stage == "xe"]
    best_xe = max(
        xe_selectors, key=lambda selector: group.compute_seed_mean("cider", selector) or 0
    )
    return _get_score(group, "cider", "scst", 3) - group.get_bootstrap_samples("cider", best_xe)


def _compare_repetition_effects(group: SeedGroup) -> BootstrapSamples:
    """Returns the objective's absolute effect on repetition minus the width's, in percent."""
    stage_effect = _get_score(group, "repeats", "scst", 5) - _get_score(group, "repeats", "xe", 5)
    width_effects = [
        _make_width_difference("repeats", stage, 50, 1)(group) for stage in REQUIRED_STAGES
    ]
    return 100 * (abs(stage_effect) - np.abs(width_effects).max(axis=0))


_FIXED_CLAIMS = {
    "H1": Claim(
        "Under XE, quality peaks at a small width, and falls by 2 or more from 5 to 20",
        {
            "XE, alpha 0: CIDEr, width 5 − width 1": _make_width_difference("cider", "xe", 5, 1, 0),
            "XE, alpha 0: CIDEr, width 5 − width 20, minus 2": _compute_excess_cider_drop,
        },
    ),
    "H2": Claim(
        "Log-probability rises with width while CIDEr falls",
        {
            "XE, alpha 0: log p, width 50 − width 5": _make_width_difference(
                "log_prob", "xe", 50, 5, alpha=0
            ),
            "XE, alpha 0: CIDEr, width 5 − width 50": _make_width_difference(
                "cider", "xe", 5, 50, alpha=0
            ),
        },
    ),
    "H3": Claim(
        "Beams shorten captions, and GNMT's alpha of 0.7 corrects it",
        {
            "XE, alpha 0: length, width 1 − width 20": _make_width_difference(
                "length", "xe", 1, 20, alpha=0
            ),
            "XE, width 20: length recovered by alpha 0.7, minus half of the loss": (
                _compute_excess_length_recovery
            ),
        },
    ),
    "H4": Claim(
        "Wide beams give more generic captions",
        {"XE: % novel, width 1 − width 50": _compute_novelty_drop},
    ),
    "H6": Claim(
        "SCST with a small beam outperforms XE with any beam",
        {"CIDEr, SCST at width 3 − XE at its best search": _compute_margin_over_best_xe},
        stage="scst",
    ),
    "H7": Claim(
        "Repeated words come from the objective, not the width",
        {"% repeating: effect of the stage − effect of width 1 to 50": _compare_repetition_effects},
        stage="scst",
    ),
    "H8": Claim(
        "Sampling is diverse but less accurate, and diverse beam search lies between",
        {
            "XE: distinct bigrams, samples − diverse beams": _make_strategy_difference(
                "distinct2", "sample", "diverse"
            ),
            "XE: distinct bigrams, diverse beams − beams": _make_strategy_difference(
                "distinct2", "diverse", "beam"
            ),
            "XE: mean CIDEr, diverse beams − samples": _make_strategy_difference(
                "mean_cider", "diverse", "sample"
            ),
            "XE: mean CIDEr, beams − diverse beams": _make_strategy_difference(
                "mean_cider", "beam", "diverse"
            ),
        },
    ),
}


def _make_stage_claims(stage: str) -> dict[str, Claim]:
    title = stage.upper()
    stage_gain = _make_width_difference("cider", stage, 5, 1)
    xe_gain = _make_width_difference("cider", "xe", 5, 1)
    beam_helps = {f"{title}: CIDEr, width 5 − width 1": stage_gain}
    return {
        f"H5, {title}": Claim(
            "Larger beams help only after this training",
            beam_helps | {"1 − XE's gain": lambda group: 1 - xe_gain(group)},
            stage,
        ),
        f"H5b, {title}": Claim(
            "Larger beams help more after this training than after XE",
            beam_helps
            | {f"{title}'s gain − XE's gain": lambda group: stage_gain(group) - xe_gain(group)},
            stage,
        ),
    }


def collect_claims(groups: SeedGroups) -> dict[str, Claim]:
    """Returns the claims in order, with H5 and H5b for each stage other than XE."""
    claims = dict(_FIXED_CLAIMS)
    for stage in deduplicate(stage for group in groups for stage in group.stages if stage != "xe"):
        claims |= _make_stage_claims(stage)
    return {name: claims[name] for name in sorted(claims, key=lambda name: name.partition(",")[0])}


def make_claim_tables(groups: SeedGroups) -> list[Table]:
    """Returns the table of verdicts, and the table of the quantities that decide them."""
    has_several_seeds = any(len(group.runs) > 1 for group in groups)
    seed_condition = " and every seed agrees" if has_several_seeds else ""
    caption = (
        "Each claim predicts that some quantities are positive. It is supported if every 95% "
        f"interval is above zero{seed_condition}, contradicted if any interval is below "
        f"zero{seed_condition}, and otherwise undecided."
    )
    verdicts, evidence = Table("claims", caption), Table("evidence", "The claims' quantities.")
    claims = collect_claims(groups)
    verdicts.rows = [{"Claim": f"{name}: {claim.text}"} for name, claim in claims.items()]
    for group in groups:
        for verdict_row, (name, claim) in zip(verdicts.rows, claims.items(), strict=True):
            estimates = []
            for title, compute_quantity in claim.quantities.items():
                with evidence.add_row(group) as row:
                    estimates.append(Estimate.from_samples(compute_quantity(group)))
                    row |= {"Claim": name, "Quantity": title, "Estimate": estimates[-1]}
            if len(estimates) < len(claim.quantities):
                verdict_row[group.label] = "not run"
            elif group.is_stalled(claim.stage):
                verdict_row[group.label] = "untested†"
            else:
                verdict_row[group.label] = decide_verdict(estimates)
    verdicts.notes = evidence.notes
    return [verdicts, evidence]

"""The definitions of the terms that a report uses."""

from captioner.config.stages import OBJECTIVES
from captioner.report.groups import SeedGroups

_DEFINITIONS = {
    "Stage": "One phase of training. Its checkpoint has the best validation score of that phase.",
    "Validation, test": "Two held-out splits. The validation split (val) selects checkpoints and "
    "searches, so that test scores are unbiased.",
    "Width": "The number of hypotheses that beam search keeps. Width 1 is greedy search; exact "
    "search finds the caption with the highest score under the model.",
    "Alpha, α": "The exponent of the length penalty. At 0 the search favors short captions.",
    "CIDEr, BLEU, ROUGE-L, METEOR": "Overlap with the reference captions, multiplied by 100. "
    "Higher is better, and CIDEr can exceed 100. Other scores have ↑ if higher is better, and ↓ if "
    "lower is.",
    "±, (low to high)": "A 95% confidence interval over images. It excludes the variance between "
    "training runs.",
    "Paired": "A difference computed image by image, whose interval is much narrower than that of "
    "either score. It is significant if its interval excludes 0 and it does not round to 0.",
}
_SEEDS_DEFINITION = (
    "Runs that differ only in their random seed are averaged; sd is their standard deviation."
)


def build_glossary(groups: SeedGroups) -> dict[str, str]:
    """Returns the definitions by term, starting with the stages of `groups`."""
    glossary: dict[str, str] = {}
    for group in groups:
        for stage in group.stages:
            objective = group.runs[0].settings[f"{stage}.objective"]
            docstring = OBJECTIVES[objective].__doc__ if objective in OBJECTIVES else None
            glossary.setdefault(stage.upper(), docstring or f"A stage with objective {objective}.")
    glossary |= _DEFINITIONS
    if any(len(group.runs) > 1 for group in groups):
        glossary["Seeds, sd"] = _SEEDS_DEFINITION
    return glossary

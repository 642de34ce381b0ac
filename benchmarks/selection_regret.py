"""Measures the CIDEr that each rule for selecting a width and an alpha loses, on stored results.

    python -m benchmarks.selection_regret results/study

For every checkpoint, it draws small validation sets from the stored per-image scores and applies
each rule. Regret is the test CIDEr of the best candidate search minus that of the selected one.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from captioner.evaluation.selection import measure_distance_from_default, select_candidate_index
from captioner.metrics import bootstrap
from captioner.report.groups import group_runs_by_settings
from captioner.storage.runs import find_runs

IMAGE_COUNTS = (10, 30, 100, 1000)
TRIAL_COUNT = 200
RULES = ("Highest score", "Default", "Significance test")


def load_checkpoints(directory: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each checkpoint's model name, `[searches, images]` validation CIDEr and `[searches]`
    test CIDEr. The default search is first."""
    for group in group_runs_by_settings(find_runs(directory)):
        for seed in group.split_by_seed():
            if not seed.validation:
                continue
            for stage in seed.stages:
                selectors = sorted(
                    (selector for selector in seed.validation.grid if selector.stage == stage),
                    key=lambda s: measure_distance_from_default(s.beam_size, s.alpha),
                )
                validation = [
                    seed.validation.get_results(s)[0].per_image["cider"] for s in selectors
                ]
                test = [seed.compute_seed_mean("cider", selector) for selector in selectors]
                yield group.model, np.array(validation), np.array(test)


def measure_regret(validation: np.ndarray, test: np.ndarray, image_count: int) -> np.ndarray:
    """Returns `[trials, rules]` regrets, on validation sets drawn without replacement."""
    generator = np.random.default_rng(0)
    counts = np.concatenate(
        [np.ones((1, image_count)), *bootstrap.get_resample_counts(image_count)]
    )
    weights = counts.T / image_count
    regrets = []
    for _ in range(TRIAL_COUNT):
        indices = generator.choice(validation.shape[1], image_count, replace=False)
        samples = validation[:, indices] @ weights
        selected = [
            samples[:, 0].argmax(),
            0,
            select_candidate_index(samples, image_count, "cider"),
        ]
        regrets.append(test.max() - test[selected])
    return np.array(regrets)


def main(directory: Path) -> None:
    regrets = defaultdict(list)
    for model, validation, test in load_checkpoints(directory):
        family = "SmolVLM" if model == "pretrained" else "From scratch"
        for image_count in IMAGE_COUNTS:
            if image_count <= validation.shape[1]:
                regrets[family, image_count].append(measure_regret(validation, test, image_count))
    print(f"| Models | Checkpoints | Validation images | {' | '.join(RULES)} |")
    print("|---" + "|--:" * (2 + len(RULES)) + "|")
    for (family, image_count), checkpoint_regrets in sorted(regrets.items()):
        means = " | ".join(f"{mean:.2f}" for mean in np.mean(checkpoint_regrets, axis=(0, 1)))
        print(f"| {family} | {len(checkpoint_regrets)} | {image_count:,} | {means} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

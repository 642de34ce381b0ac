"""Fake workdirs without weights, whose synthetic scores have known effects."""

import csv
import itertools
import math
import zlib

import numpy as np

from captioner.config import Config
from captioner.io.files import write_csv, write_json
from captioner.report import sections
from captioner.report.groups import group_runs_by_settings
from captioner.settings import flatten, override
from captioner.storage import cells
from captioner.storage.manifest import FORMAT_VERSION, MANIFEST_FILE_NAME
from captioner.storage.runs import find_runs

WIDTHS, ALPHAS, IMAGE_COUNT = (1, 2, 3, 5, 10, 20, 50), (0.0, 0.7), 120
STAGES = ("xe", "scst")


def get_no_effect(stage, width, alpha):
    return {}


def write_fake_run(
    directory, effect=get_no_effect, val=None, stages=STAGES, edit="", changes=(), **options
):
    """Writes a workdir, and returns each stage's name and weights digest.

    `effect(stage, width, alpha)` returns the mean of each per-image column on the test split, and
    `val` does on validation. An `edit` changes the weights but no setting. `options` go to the
    final sweep. A stage whose best step is 0 has the previous stage's weights.
    """
    objectives = {f"{stage}.objective": "mine.py:loss" for stage in stages if stage not in STAGES}
    settings = flatten(override(Config(), objectives)) | dict(changes)
    settings |= {f"the {split} split's digest": split for split in ("val", "test")}
    write_record(directory, settings, sources={"data.annotations": "toy.json"})
    weights = []
    for stage in stages:
        identity = f"{stage}{settings['seed']}{edit}{sorted(dict(changes))}"
        digest = f"{zlib.crc32(identity.encode()):08x}"
        is_stalled = weights and options.get("steps", {}).get(stage) == 0
        weights.append((stage, weights[-1][1] if is_stalled else digest))
    write_fake_sweep(directory / "sweep", weights, effect, **options)
    if val:
        write_fake_sweep(directory / "validation", weights, val, split="val", widths=WIDTHS[:5])
    return weights


def write_fake_sweep(
    directory,
    weights,
    effect=get_no_effect,
    *,
    split="test",
    widths=WIDTHS,
    alphas=ALPHAS,
    **options,
):
    """Writes a sweep. Images vary far more than any effect, so only a paired test detects one."""
    steps, split_digest = options.pop("steps", {}), options.pop("digest", split)
    references, identity = options.pop("references", split), options.pop("identity", "1")
    settings = {"split": split, "the split's digest": split_digest, **options}
    settings["the weights' digests"] = [digest.split("+") for _, digest in weights]
    write_record(directory, settings)
    rows = []
    for (stage, digest), width, alpha in itertools.product(weights, widths, alphas):
        means = {"cider": 100, "length": 9, "log_prob": -7} | effect(stage, width, alpha)
        per_image = {}
        for column, mean in means.items():
            image_noise = _draw_noise(references, column)
            search_noise = _draw_noise(digest, width, alpha, column, sorted(options))
            scale = {"cider": 100, "length": 9}.get(column, 1)
            per_image[column] = (mean + (0.2 * image_noise + 0.01 * search_noise) * scale).tolist()
        corpus = {column: float(np.mean(values)) for column, values in per_image.items()}
        corpus |= {"seconds": 1.0, "images": IMAGE_COUNT, "signature": f"tok:x|df:{references}"}
        metric = {"identity": identity, "statistics": ["slips"], "columns": ["slips"]}
        metrics = {"slips": metric | {"lower_is_better": True}} if "slips" in means else {}
        cell_name = f"cells/{len(rows)}"
        cell = cells.SweepCell(corpus, per_image | {"image_id": list(range(IMAGE_COUNT))}, metrics)
        content = {"format_version": 1, **cell._asdict()}
        write_json(directory / cell_name / cells.SCORES_FILENAME, content, None)
        row = {"checkpoint": stage, "stage": stage, "step": steps.get(digest, steps.get(stage, 10))}
        row |= {"split": split, "strategy": "exact" if width == math.inf else "beam"}
        rows.append(row | {"beam_size": width, "alpha": alpha} | corpus | {"cell": cell_name})
    write_csv(directory / "sweep.csv", rows)


def write_record(directory, settings, sources=()):
    content = {"format_version": FORMAT_VERSION, "settings": settings}
    write_json(directory / MANIFEST_FILE_NAME, content | {"sources": dict(sources)})


def load_groups(directory):
    return group_runs_by_settings(find_runs(directory))


def build_tables(directory, report_module=sections):
    """Returns the non-empty tables of the report on `directory`, by name."""
    report = report_module.build_run_report(load_groups(directory))
    return {
        table.name: table for section in report.sections for table in section.tables if table.rows
    }


def get_summary_text(directory):
    paragraphs = sections.build_run_report(load_groups(directory)).summary
    return " ".join(f"{lead} {text} {command}" for text, command, lead in paragraphs)


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def _draw_noise(*key):
    """Returns standard normal noise with a mean of exactly 0, seeded by `key`."""
    noise = np.random.default_rng(zlib.crc32(repr(key).encode())).normal(size=IMAGE_COUNT)
    return noise - noise.mean()

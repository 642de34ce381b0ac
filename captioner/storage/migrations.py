"""Migrations of stored formats. Every manifest and checkpoint record passes through this module.

Feature caches, result cells and `summary.json` have only gained keys, so they need no migration.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from captioner.config import PRETRAINED, Config, Data, plugins
from captioner.data.dataset import Split, open_dataset
from captioner.errors import InputError
from captioner.io.files import read_json
from captioner.metrics.tokenizer import tokenize
from captioner.settings import flatten, override

if TYPE_CHECKING:  # imports JAX, which is slow
    from captioner.encoders.cache import FeatureCache

Record = dict[str, Any]

_RULES_VERSION = "data.rules_version"
_LEGACY_PRETRAINED_SETTINGS: Record = {
    "model.preprocessing": "bicubic",
    "model.verbatim_captions": False,
}
"""How pretrained models behaved before these settings existed."""
_LEGACY_STAGE_SETTINGS = {
    "cider_weight": ("base_reward", "cider"),
    "standardise": ("loss_type", "reinforce"),
}
"""For a stage that has the first setting: a newer setting, and its value before it existed."""
_V2_DEFAULT_BUDGET = 4096
_WEIGHT_DIGESTS = "the weights' digests"


def migrate_checkpoint_record(record: Record) -> Record:
    """Returns a checkpoint's record in the current format."""
    if record["format_version"] < 2:
        record = _migrate_v1_checkpoint(record)
    if record["format_version"] < 4:
        record = record | {"config": _migrate_budget(record["config"])}
    return record | {"config": _backfill_settings(record["config"])}


def migrate_manifest(manifest: Record) -> Record:
    """Returns a directory's manifest in the current format."""
    if manifest["format_version"] < 2:
        manifest = _migrate_v1_manifest(manifest)
    if manifest["format_version"] < 3:
        manifest = manifest | {"settings": _migrate_budget(manifest["settings"])}
        if "sweeps" in manifest:
            sweeps = manifest["sweeps"]
            manifest["sweeps"] = {name: _migrate_budget(sweeps[name]) for name in sweeps}
    if "data.encoder" in manifest["settings"]:  # a training run, not a sweep or a report
        settings = _backfill_stage_settings(_backfill_settings(manifest["settings"]))
        manifest = manifest | {"settings": settings}
    return manifest


def restore_legacy_settings(config: Config, stored_settings: Mapping[str, Any]) -> Config:
    """Returns `config` with a stored run's values for the defaults that changed after it began."""
    names = [_RULES_VERSION]
    if config.model.is_pretrained:
        legacy_items = _LEGACY_PRETRAINED_SETTINGS.items()
        names += [name for name, value in legacy_items if stored_settings.get(name) == value]
    settings, defaults = flatten(config), flatten(Config())
    unset_names = [name for name in names if settings[name] == defaults[name]]
    return override(config, {n: stored_settings[n] for n in unset_names if n in stored_settings})


def _backfill_settings(settings: Record) -> Record:
    """Adds the settings that are newer than a run, where their defaults would change the run."""
    legacy_settings = {_RULES_VERSION: 2 if settings.get("copies share a split", True) else 1}
    if settings.get("model.kind") == PRETRAINED:
        legacy_settings |= _LEGACY_PRETRAINED_SETTINGS
    return settings | {n: value for n, value in legacy_settings.items() if n not in settings}


def _backfill_stage_settings(settings: Record) -> Record:
    backfilled = dict(settings)
    for name in settings:
        stage, _, field = name.partition(".")
        if field in _LEGACY_STAGE_SETTINGS:
            new_field, legacy_value = _LEGACY_STAGE_SETTINGS[field]
            backfilled.setdefault(f"{stage}.{new_field}", legacy_value)
    return backfilled


def _migrate_budget(settings: Record) -> Record:
    """Replaces the former default budget with 0, which now selects the model's default."""
    names = ("budget", "validation.budget")
    return settings | {name: 0 for name in names if settings.get(name) == _V2_DEFAULT_BUDGET}


def _migrate_v1_checkpoint(record: Record) -> Record:
    """Version 1 selected by CIDEr, stored no training history, and used the tokenizer `ptb-1`.

    The checkpoint keeps that tokenizer only if `ptb-2` would split a word of its vocabulary.
    """
    needs_v1_tokenizer = any(tokenize(f"{word} a") != [word, "a"] for word in record["words"][2:])
    return record | {
        "config": _migrate_v1_settings(record["config"]),
        "score": record["cider"],
        "mean_length": None,
        "code": "",
        "tokenizer": "ptb-1" if needs_v1_tokenizer else "ptb-2",
    }


def _migrate_v1_manifest(manifest: Record) -> Record:
    """Version 1 did not record which command wrote the directory, so its settings identify it."""
    settings = manifest["settings"]
    if "xe.epochs" in settings:
        if "sweeps" in manifest:
            manifest = _migrate_v1_published_run(manifest)
        return manifest | {"makes": "metrics.jsonl", "settings": _migrate_v1_settings(settings)}
    outputs = {"worse_than": "errors.csv", "beam_sizes": "sweep.csv", "report": "index.html"}
    return manifest | {"makes": next((outputs[name] for name in outputs if name in settings), None)}


def _migrate_v1_settings(settings: Record) -> Record:
    """Version 1 had two fixed stages, and drew splits without grouping duplicates."""
    added_settings = {"xe.start_from": "", "scst.start_from": "xe" if settings["xe.epochs"] else ""}
    for name in ("xe", "scst"):
        added_settings |= {f"{name}.objective": name, f"{name}.select_by": "cider"}
    return settings | added_settings | {_RULES_VERSION: 1}


def _migrate_v1_published_run(manifest: Record) -> Record:
    """Version 1 published no training curves, best stage or metric descriptions.

    Its error analysis used the weights and the split of the final sweep.
    """
    split = manifest["sweeps"]["sweep"]["split"]
    return manifest | {
        "metrics": {name: {} for name in manifest["sweeps"]},
        "errors": [{"split": split} | summary for summary in manifest["errors"]],
        "curves": [],
        "best": None,
        "study": _infer_v1_study(manifest["settings"], manifest["sweeps"]),
    }


def read_v1_study(directory: Path, settings: Record) -> Record | None:
    """Returns the content of `study.json` for a version 1 workdir, or None if it is no study."""
    sweeps = {}
    for name in ("exact", "along", "longer", "sharpened"):
        path = directory / name / "settings.json"
        if path.exists() and (manifest := read_json(path))["format_version"] == 1:
            sweeps[name] = manifest["settings"]
    return _infer_v1_study(settings, sweeps)


def _infer_v1_study(settings: Record, sweeps: Record) -> Record | None:
    """Version 1 identified a study's controls by their directory names."""
    if settings.get("scst.keep_every") != 1 or "exact" not in sweeps:
        return None
    controls = {
        name: ["+".join(member_digests) for member_digests in sweeps[name][_WEIGHT_DIGESTS]]
        for name in ("along", "longer")
        if name in sweeps
    }
    if "sharpened" in sweeps:
        return controls | {"temperature": sweeps["sharpened"]["temperature"]}
    return controls


def have_comparable_digests(first_version: int, second_version: int) -> bool:
    """Returns whether manifests of these format versions compute split digests in the same way."""
    return (first_version == 1) == (second_version == 1)


def backfill_weights_digests(
    rows: Sequence[Record], weight_digests: Sequence[Sequence[str]]
) -> Sequence[Record]:
    """Adds the column `weights_digest` to result rows that were written without it.

    Every model has the same grid of searches, so the next model starts where the grid repeats.
    """
    if all("weights_digest" in row for row in rows):
        return rows
    grid_points = [(row["beam_size"], float(row["alpha"])) for row in rows]
    model_numbers = itertools.accumulate(point == grid_points[0] for point in grid_points)
    return [
        row | {"weights_digest": "+".join(weight_digests[number - 1])}
        for row, number in zip(rows, model_numbers, strict=True)
    ]


def compute_v1_fingerprint(plugin_name: str) -> str:
    """The plugin fingerprint that releases up to 0.6 stored, which covers only definitions.

    A stored value that equals it is accepted as that of the plugin's current code.
    """
    if not plugins.is_file_plugin(plugin_name):
        return ""
    path, _, attribute = plugin_name.rpartition(":")

    def get_defined_names(statement: ast.stmt) -> set[str]:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return {statement.name}
        nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return {node.id for node in nodes if isinstance(node.ctx, ast.Store)}

    statements = ast.parse(Path(path).read_bytes()).body
    names, selected = {attribute}, []
    while (
        defining := [node for node in statements if get_defined_names(node) & names]
    ) != selected:
        selected = defining
        nodes = (node for statement in selected for node in ast.walk(statement))
        names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    return hashlib.sha256("\n".join(map(ast.unparse, selected)).encode()).hexdigest()[:12]


def compute_v1_split_digest(split: Split) -> str:
    """Version 1 hashed the tokenized captions, not the raw text."""
    captions = [list(filter(None, map(tokenize_v1, texts))) for texts in split.references]
    content = repr((list(split.ids), captions, list(split.keys)))
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def load_v1_training_split(
    data: Data, cache: FeatureCache, words: Sequence[str] = ()
) -> Split | None:
    """Returns the training split of a version 1 checkpoint, or None if `data` cannot be read.

    To verify data that has moved, pass the checkpoint's vocabulary as `words`: the result is None
    unless `data` reproduces it.
    """
    try:
        dataset = open_dataset(dataclasses.replace(data, rules_version=1))
        split = dataset.load(["train"], cache)["train"]
    except InputError:
        return None
    texts = (text for references in split.references for text in references)
    word_counts = Counter(word for text in texts for word in tokenize_v1(text))
    ranked_words = sorted(word_counts, key=lambda word: (-word_counts[word], word))
    return split if ranked_words[: len(words)] == list(words) else None


def tokenize_v1(caption: str) -> list[str]:
    """The tokenizer `ptb-1`. Stored vocabularies depend on it, so it must not change."""
    if not caption.isascii():
        caption = unicodedata.normalize("NFC", caption).translate(_ASCII_PUNCTUATION)
    *chunks, last_chunk = caption.split() or [""]
    # The comma shows the pattern that text follows a chunk, and is then dropped as punctuation.
    chunks = [*(f"{chunk} ," for chunk in chunks), last_chunk]
    return [token for chunk in chunks for token in _tokenize_chunk(chunk)]


@functools.lru_cache(2**16)
def _tokenize_chunk(chunk: str) -> list[str]:
    tokens = map(str.lower, _compile_token_pattern().findall(chunk.replace("&amp;", "&")))
    return [_BRACKETS.get(token, token) for token in tokens if not _PUNCTUATION.fullmatch(token)]


@functools.cache
def _compile_token_pattern() -> re.Pattern:
    marks = "".join(c for c in map(chr, range(0x300, 0x1E00)) if unicodedata.category(c)[0] == "M")
    letter = rf"(?:[^\W_\u3400-\u9fff]|[{marks}])"
    end, part = rf"(?!{letter})", rf"(?:[dlo]'(?={letter}{{2}}))?{letter}+"
    abbreviations = (
        "mr|mrs|ms|dr|prof|jr|sr|st|ste|mt|ft|ave|blvd|rd|co|corp|inc|ltd|bros|dept|univ|etc|vs|sq"
        "|gen|lt|sgt|capt|col|gov|rev|jan|feb|apr|aug|sep|sept|oct|nov|dec"
    )
    rules = rf"""
      can(?=not{end}) | (?:gon|wan)(?=na{end}) | got(?=ta{end}) | [a-z]+(?=\s|$)
    | (?-i:[A-Z]+&[A-Z]+) | [a-z]+(?=n't{end}) | n't{end} | '(?:s|m|d|re|ve|ll|em|n'?|[2-9]0s){end}
    | (?:{abbreviations})\.(?!{letter}{{2}})
    | [a-z](?:\.[a-z])+{end}\.? | [a-z]\.(?=\s+\S)
    | {letter}+\.(?=[,;:]) | [a-z]{letter}*(?:[.!?][a-z]{letter}*)+ | \d+(?:[.,]\d+)+(?:-{letter}+)+
    | [-+]?\d*(?:[.,:]\d+)+ | [-+]\d+ | {part}(?:[-_/]{part})*
    | [@\#][a-z]+ | [!?]+ | \.+ | -+ | [^\s\x00-\x1f\x7f]
    """
    return re.compile(rules, re.VERBOSE | re.IGNORECASE)


_ASCII_PUNCTUATION = str.maketrans("‘’“”–—…", "''\"\"--.", "\u00ad\u200b\ufeff")
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_PUNCTUATION = re.compile(r"""[?!,:;'"`。，、！？：；]|\.+|-+""")

TOKENIZERS: dict[str, Callable[[str], list[str]]] = {"ptb-1": tokenize_v1, "ptb-2": tokenize}
"""The tokenizers that a checkpoint can name."""

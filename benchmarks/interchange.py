"""Passes weights to the peers and compares their captions with captioner's, without JAX."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from benchmarks.workload import Caption
from captioner.models.vocabulary import EOS

Weights = dict[str, np.ndarray]
"""Arrays by the parameter names of captioner's Transformer."""
Hypothesis = tuple[Caption, float]
"""Token ids without EOS, and their log-probability."""


def load_stage(
    directory: Path, stage_name: str
) -> tuple[Weights, Float[np.ndarray, "images regions size"]]:
    """Returns the weights and encoder memory that `trained_run.export_search_inputs` wrote."""
    weights = dict(np.load(directory / f"{stage_name}.npz"))
    return weights, np.load(directory / f"{stage_name}-memory.npy")


def load_policy(directory: Path) -> tuple[Weights, np.ndarray, list[list[Caption]]]:
    """Returns the weights, features and references that `trained_run.export_policy` wrote."""
    weights = dict(np.load(directory / "policy.npz"))
    references = json.loads((directory / "references.json").read_text())
    return weights, np.load(directory / "features.npy"), references


def fuse_projections(weights: Weights, block: str, names: str) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates the space-separated projections `names` of `block` into one kernel and bias.
    The kernel has the peers' layout, `[outputs, inputs]`."""
    kernel = np.concatenate([weights[f"{block}.{name}.kernel"].T for name in names.split()])
    bias = np.concatenate([weights[f"{block}.{name}.bias"] for name in names.split()])
    return np.ascontiguousarray(kernel), bias


def hash_caption(tokens: Sequence[int]) -> int:
    """Returns a checksum of `tokens` that ignores EOS."""
    return zlib.crc32(np.array([token for token in tokens if token != EOS], np.int32).tobytes())


def hash_best_captions(
    hypotheses_by_image: list[list[Hypothesis]], alphas: Sequence[float]
) -> list[list[int]]:
    """Returns, for each alpha, the hash of each image's best caption under GNMT's length rule."""

    def select_best(hypotheses: list[Hypothesis], alpha: float) -> Caption:
        scores = [log_prob / (6 + len(tokens)) ** alpha for tokens, log_prob in hypotheses]
        return hypotheses[scores.index(max(scores))][0]

    return [
        [hash_caption(select_best(hypotheses, alpha)) for hypotheses in hypotheses_by_image]
        for alpha in alphas
    ]

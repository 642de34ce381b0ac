"""Exports a trained run's weights and features as NumPy files that every implementation reads."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

from benchmarks.trials import TrainStepRunner
from benchmarks.workload import STAGES, Workload
from captioner import checkpoints, runtime
from captioner.checkpoints import Checkpoint
from captioner.data.dataset import load_splits
from captioner.errors import InputError
from captioner.models.dropout import NO_DROPOUT
from captioner.models.factory import get_feature_cache
from captioner.training.objective import StageContext


def export_search_inputs(workload: Workload, directory: Path) -> int:
    """Writes validation features, and each stage's weights and encoder memory. Returns the image
    count.

    captioner's Transformer adds an image summary vector to every token, which the peers cannot
    express. Every implementation therefore gets the mean summary over all images.
    """
    stage_checkpoints = {name: _load_checkpoint(workload, name) for name in STAGES}
    features = _make_stage_context(stage_checkpoints["scst"], "val").features[
        : workload.sweep_images
    ]
    np.save(directory / "features.npy", features)
    for stage_name, checkpoint in stage_checkpoints.items():
        network = checkpoint.model.architecture.build_network(checkpoint.weights)
        summaries, memory = network.regions(features, NO_DROPOUT)
        mean_summary = summaries.mean(axis=(0, 1))
        constant_summary = {
            "regions.summary_norm.scale": 0 * mean_summary,
            "regions.summary_norm.bias": mean_summary,
        }
        np.savez(directory / f"{stage_name}.npz", **checkpoint.weights | constant_summary)
        np.save(directory / f"{stage_name}-memory.npy", memory)
    return len(features)


def export_policy(workload: Workload, directory: Path) -> None:
    """Trains the run's XE checkpoint for one SCST epoch. Writes the weights, and the features and
    references of the first `workload.training_images` images."""
    runtime.tune()
    scst_config = _load_checkpoint(workload, "scst").config
    checkpoint = dataclasses.replace(_load_checkpoint(workload, "xe"), config=scst_config)
    context = _make_stage_context(checkpoint, "train")
    runner = TrainStepRunner(context)
    runner.run_steps(runner.steps_per_epoch)
    np.savez(directory / "policy.npz", **jax.device_get(runner.state.params))
    np.save(directory / "features.npy", context.features[: workload.training_images])
    encode, max_length = checkpoint.vocabulary.encode, checkpoint.max_length
    references = [
        [tokens for tokens in map(encode, texts) if len(tokens) <= max_length] or [encode("")]
        for texts in context.split.references[: workload.training_images]
    ]
    (directory / "references.json").write_text(json.dumps(references))


def match_workload_to_run(workload: Workload) -> Workload:
    """Returns `workload` with the run's model shape, for both decoding and training."""
    checkpoint = _load_checkpoint(workload, "xe")
    model, vocab_size = checkpoint.config.model, len(checkpoint.vocabulary)
    return dataclasses.replace(
        workload,
        decoder=model,
        decoder_vocab=vocab_size,
        trainee=model,
        trainee_vocab=vocab_size,
        steps=checkpoint.max_length,
    )


def _load_checkpoint(workload: Workload, stage_name: str) -> Checkpoint:
    checkpoint = checkpoints.load(Path(workload.checkpoint, stage_name))
    model = checkpoint.config.model
    if model.kind != "transformer" or model.encoder_layers:
        raise InputError(
            "The peers require model.kind='transformer' and model.encoder_layers=0, but "
            f"--checkpoint has {model.kind!r} and {model.encoder_layers}."
        )
    return checkpoint


def _make_stage_context(checkpoint: Checkpoint, split_name: str) -> StageContext:
    config, cache = checkpoint.config, get_feature_cache(checkpoint.config)
    split = load_splits(config.data, [split_name], cache)[split_name]
    return StageContext(
        config.stages["scst"], checkpoint.model, split, cache.load_features(split.paths)
    )

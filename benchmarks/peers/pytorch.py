"""captioner's XE and SCST training steps in PyTorch, both eager and under `torch.compile`.

The optimizer is fused AdamW. Label smoothing, clipping and the baseline are captioner's defaults.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import interchange, synthetic
from benchmarks.harness import Trial
from benchmarks.peers.cider import CiderScorer
from benchmarks.peers.pytorch_model import DEFAULT_CONFIG, CaptionTransformer
from benchmarks.workload import (
    CAPTIONS_PER_IMAGE,
    FEATURE_SIZE,
    LEARNING_RATE,
    MAX_LENGTH,
    REGION_COUNT,
    Caption,
    Workload,
)


def make_train_trial(workload: Workload, stage_name: str, precision: str, compiled: bool) -> Trial:
    torch.manual_seed(0)
    model = CaptionTransformer(
        workload.trainee, workload.trainee_vocab, MAX_LENGTH, REGION_COUNT, FEATURE_SIZE
    )
    model.calibrate_sample_lengths()
    features = synthetic.generate_features(workload.training_images)
    references = synthetic.generate_references(workload)
    step = _make_train_step(workload, stage_name, model, features, references, precision, compiled)

    def run_steps() -> float:
        return torch.stack([step() for _ in range(workload.timed_steps)]).mean(dim=0)[-1].item()

    return Trial(run_steps, scale=1 / workload.timed_steps)


def make_trained_scst_trial(
    workload: Workload, directory: Path, precision: str, compiled: bool
) -> Trial:
    """Times one epoch of the images in `directory`. Features are standardized beforehand."""
    weights, features, references = interchange.load_policy(directory)
    model = CaptionTransformer(
        workload.trainee, workload.trainee_vocab, workload.steps, *features.shape[1:]
    )
    model.load_captioner_weights(weights)
    features = ((features - weights["regions.mean"]) / weights["regions.deviation"]).astype("f2")
    step_count = len(features) // workload.batch
    step = _make_train_step(workload, "scst", model, features, references, precision, compiled)
    return Trial(lambda: torch.stack([step() for _ in range(step_count)]).mean(dim=0).tolist())


def _make_train_step(
    workload: Workload,
    stage_name: str,
    model: CaptionTransformer,
    host_features: np.ndarray,
    references: list[list[Caption]],
    precision: str,
    compiled: bool,
) -> Callable[[], Tensor]:
    """Returns a function that trains on the next batch and returns its metrics. bfloat16 uses
    autocast, with float32 parameters."""
    stage, device = getattr(DEFAULT_CONFIG, stage_name), workload.device
    is_xe = stage_name == "xe"
    features = torch.from_numpy(host_features).to(device)
    model.to(device).train(is_xe)
    if compiled:  # every function that is differentiated
        model.compile(dynamic=True)
        model.encode_features = torch.compile(model.encode_features)
        model.compute_cross_entropy = torch.compile(model.compute_cross_entropy, dynamic=True)
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=stage.weight_decay, fused=True
    )
    targets = list(map(torch.from_numpy, synthetic.pad_captions(references))) if is_xe else None
    scorer = None if is_xe else CiderScorer(references)
    image_count = len(features) // workload.batch * workload.batch
    batches = itertools.cycle(torch.arange(image_count).split(workload.batch))

    def compute_xe_loss(memory: list[Tensor], image_indices: Tensor) -> tuple[Tensor, Tensor]:
        tokens, lengths = (array[image_indices].flatten(0, 1).to(device) for array in targets)
        loss = model.compute_token_losses(memory, tokens, lengths, stage.label_smoothing).mean()
        return loss, loss[None]

    def compute_scst_loss(memory: list[Tensor], image_indices: Tensor) -> tuple[Tensor, Tensor]:
        tokens, lengths = model.sample_captions(memory)
        # Otherwise the next pass would reuse autocast's cached weights, which have no gradient.
        torch.clear_autocast_cache()
        samples = [
            row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)
        ]
        samples_by_image = list(itertools.batched(samples, CAPTIONS_PER_IMAGE))
        rewards = torch.tensor(scorer(image_indices.tolist(), samples_by_image), device=device)
        baselines = (rewards.sum(dim=-1, keepdim=True) - rewards) / (CAPTIONS_PER_IMAGE - 1)
        token_advantages = (rewards - baselines).flatten().repeat_interleave(lengths)
        losses = token_advantages * model.compute_token_losses(memory, tokens, lengths)
        metrics = torch.stack([10 * rewards.mean(), lengths.float().mean() - 1])
        return losses.sum() / len(samples), metrics

    compute_loss = compute_xe_loss if is_xe else compute_scst_loss

    def run_train_step() -> Tensor:
        image_indices = next(batches)
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            memory = model.encode_features(features[image_indices.to(device)].float())
            loss, metrics = compute_loss(memory, image_indices)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), stage.clip_norm, foreach=True)
        optimizer.step()
        return metrics.detach()

    return run_train_step

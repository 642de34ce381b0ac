"""The static sequence lengths at which a step may score its candidates.

A compiled step holds one gradient computation for each packed length, and picks the shortest that
fits on the device. Each length saves computation on padding and costs compilation time.
"""

import math
from typing import NamedTuple

import jax

from captioner.runtime import sharding
from captioner.training.objective import StageContext

MIN_BUCKETED_FLOPS = 1e12
"""A stage with fewer FLOPs runs in less time than a second packed length takes to compile."""
LONG_STAGE_STEPS = 400
SORTED_MICROBATCH_SIZE = 8
"""A batch's largest prefix tree is about twice its mean, so a long stage groups images by size."""

# Fractions of the worst-case packed length.
SHORT_STAGE_FRACTIONS = (0.5, 1)
TREE_FRACTIONS = (0.22, 0.3, 0.42, 0.6, 1)
CONCATENATED_FRACTIONS = (0.5, 0.62, 0.78, 1)


class BucketPlan(NamedTuple):
    packed_lengths: tuple[int, ...]
    """Ascending."""
    microbatch_count: int
    groups_by_size: bool = False
    """Whether each microbatch takes images whose trees have similar sizes."""
    rollout_compactions: int = 0
    """How many times the rollout shrinks its batch to drop finished images."""


def plan_buckets(context: StageContext) -> BucketPlan:
    """An accelerator gets one length: its step is bound by kernel launches, not by padding."""
    stage, model, image_count = context.stage, context.model, len(context.split.ids)
    full_length = (stage.samples + bool(stage.xe_weight)) * model.max_length
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(model))
    flops = 6 * parameter_count * full_length * image_count * stage.epochs * stage.updates
    if sharding.has_accelerator() or flops < MIN_BUCKETED_FLOPS:
        return BucketPlan((full_length,), stage.accumulate)

    def scale_length(fractions: tuple[float, ...]) -> tuple[int, ...]:
        return tuple(sorted({math.ceil(fraction * full_length) for fraction in fractions}))

    if stage.epochs * image_count < LONG_STAGE_STEPS * stage.batch_size:
        return BucketPlan(scale_length(SHORT_STAGE_FRACTIONS), stage.accumulate)
    plan = BucketPlan(
        packed_lengths=scale_length(
            TREE_FRACTIONS if model.supports_prefix_trees else CONCATENATED_FRACTIONS
        ),
        microbatch_count=stage.accumulate,
        rollout_compactions=int(model.has_batched_state),
    )
    group_count, remainder = divmod(min(stage.batch_size, image_count), SORTED_MICROBATCH_SIZE)
    if (
        remainder
        or stage.accumulate > 1
        or jax.device_count() > 1
        or not model.supports_prefix_trees
    ):
        return plan
    return plan._replace(microbatch_count=group_count, groups_by_size=True)

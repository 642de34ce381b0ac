"""Bootstrap estimates of scores that are averaged over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from captioner.metrics import bootstrap
from captioner.storage.results import Result, resample_result

BootstrapSamples = np.ndarray
"""A statistic's value, then its value on each bootstrap resample, then its value for each seed.
Statistics on the same images share their resamples, so arithmetic on these arrays is paired."""


class MissingResultError(Exception):
    """A run lacks the requested result, or its per-image statistics."""


class Estimate(NamedTuple):
    """A value with its 95% confidence interval over images."""

    value: float
    low: float
    high: float
    seeds: tuple[float, ...] = ()
    """The value for each seed."""

    @classmethod
    def from_samples(cls, samples: BootstrapSamples) -> "Estimate":
        (value,), resamples, seed_values = np.split(samples, [1, 1 + bootstrap.RESAMPLE_COUNT])
        low, high = bootstrap.compute_percentile_interval(resamples)
        return cls(float(value), low, high, tuple(seed_values.tolist()))


def pool_samples(results: Sequence[Result], column: str) -> BootstrapSamples:
    """Returns the bootstrap samples of the mean score of `results`, which share their images."""
    seed_samples = [resample_result(result, column) for result in results]
    if any(samples is None for samples in seed_samples):
        raise MissingResultError(column)
    stacked = np.array(seed_samples)
    return np.concatenate([stacked.mean(axis=0), stacked[:, 0]])


def drop_seed_values(samples: BootstrapSamples) -> BootstrapSamples:
    """Drops the per-seed values, so that `samples` can be paired with those of other seeds."""
    return samples[: 1 + bootstrap.RESAMPLE_COUNT]

"""Programs that `test_sharding.py` runs in subprocesses, since JAX's device count is fixed at
start-up. Usage: `python -m tests.sharding_workers FUNCTION ARGUMENT...`."""

import dataclasses
import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from captioner.cli.hosts import initialize_distributed
from captioner.runtime import sharding


def train_without_report(*flags):
    from captioner.cli.main import main

    with (
        mock.patch("captioner.cli.train.generate_report"),
        mock.patch("captioner.evaluation.sweep.plot_sweep"),
    ):
        main(["train", *flags])


def inspect_compiled_search():
    """Returns the collectives and the per-device temporary bytes, at two images per device."""
    from captioner.config import Options
    from captioner.evaluation.decoder import Decoder, search_batch
    from tests.tiny import make_random_model

    model, features = make_random_model(layers=1, images=2 * jax.device_count())
    decoder = Decoder(
        model=model, options=Options(), constraint=None, expected_length=0.0, cider=None
    )
    batch = sharding.shard_batch(lambda rows: (features[rows], rows), np.arange(len(features)))
    arguments = sharding.replicate_tree(decoder), *batch, np.ones(1)
    program = search_batch("float32").lower(*arguments, width=20, count=1).compile()
    pattern = "all-gather|all-reduce|all-to-all|collective-permute"
    return re.findall(pattern, program.as_text()), program.memory_analysis().temp_size_in_bytes


def initialize_with_host_specific_features(coordinator, host, checkpoint_path):
    """Returns the feature mean in the initial parameters. Host N's features are 1 + N / 1000."""
    initialize_distributed(SimpleNamespace(coordinator=coordinator, hosts=2, host=int(host)))
    from captioner import checkpoints
    from captioner.training import initialization

    checkpoint = dataclasses.replace(checkpoints.load(checkpoint_path), weights={})
    features = np.full((4, *checkpoint.model.encoder.shape), 1 + int(host) / 1000, np.float16)
    params = sharding.replicate_tree(initialization.initialize_params(checkpoint, features).weights)
    return float(np.asarray(params["regions.mean"]).max())


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function_name](*arguments)))

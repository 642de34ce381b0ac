"""A model and a run that are small enough for tests."""

import json
import operator
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from captioner import checkpoints
from captioner.cli.main import main
from captioner.config import Model, load
from captioner.data.dataset import Split
from captioner.encoders import patches
from captioner.models.architecture import Architecture
from captioner.models.vocabulary import EOS, Vocabulary
from captioner.models.word_model import WordModel
from captioner.settings import override
from captioner.training.objective import StageContext

SEED = np.uint32([0, 0, 1])
TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]

# Each stage takes two epochs of five steps, and saves after steps 4, 5, 8 and 10.
SETTINGS = {
    "precision": "float32",
    "data.encoder": "patches",
    "data.min_word_count": 1,
    "model.layers": 1,
    "model.size": 16,
    "model.heads": 2,
    "model.feed_forward": 32,
    "xe.epochs": 2,
    "xe.batch_size": 11,
    "xe.learning_rate": 0.02,
    "xe.save_every": 4,
    "scst.epochs": 2,
    "scst.batch_size": 11,
    "scst.learning_rate": 0.002,
    "scst.save_every": 4,
    "scst.samples": 2,
    "polish.epochs": 0,
    "sweep.beam_sizes": (1, 3),
    "sweep.alphas": (0.0, 0.7),
}


def make_tiny_config(annotations, changes=()):
    return override(
        load("small"), SETTINGS | {"data.annotations": str(annotations)} | dict(changes)
    )


def make_tiny_flags(annotations):
    settings = SETTINGS | {"data.annotations": annotations}
    return [f"--config.{name}={value}" for name, value in settings.items()]


def make_random_model(vocab=7, max_length=6, layers=2, images=7, kind="transformer", **settings):
    """Returns a model of the words a, b, c... with non-uniform predictions, and features."""
    architecture = Architecture(
        config=Model(kind=kind, layers=layers, size=8, heads=2, feed_forward=16, **settings),
        vocab=vocab,
        max_length=max_length,
        feature_shape=(3, 5),
        precision="float32",
    )
    rng = np.random.default_rng(0)
    features = rng.normal(size=(images, 3, 5)).astype(np.float16)
    weights = architecture.init_params(0, rng.normal(size=(20, 3, 5)))
    if "norm.scale" in weights:
        weights["embedding"] *= 20
        weights["norm.scale"] *= np.resize([1, -1], 8)  # or every token would predict itself
    bias = "bias" if "bias" in weights else "output.bias"
    weights[bias] = weights[bias].at[EOS].set(-1)
    vocabulary = Vocabulary(("<eos>", "<unk>", *"abcdefghij"[: vocab - 2]))
    fields = {"architecture": architecture, "vocabulary": vocabulary, "weights": weights}
    return WordModel(encoder=patches.ENCODER, **fields), features


def make_stage_context(stage, model, features, references):
    split = Split.from_columns(list(range(len(references))), [], references, [])
    return StageContext(stage, model, split, features)


def make_batch(functions, model, params, features, example_mask, seed=SEED):
    """Returns the batch that a training step makes of the first items."""
    load_step = functions.make_loader(model, tuple(seed[:2]))
    inputs = load_step(np.arange(len(example_mask)), np.array(example_mask), seed)
    arguments = model.with_weights(params), features[inputs.images], inputs, seed
    return jax.jit(operator.call)(functions.make_batch, *arguments)


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def get_cli_error(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert exit_info.value.code.startswith("error: ")
    return exit_info.value.code


def read_log_rows(workdir):
    """Returns the log without the throughput, which is not reproducible."""
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [
        {key: value for key, value in row.items() if key != "images_per_second"} for row in rows
    ]


def assert_same_run(workdir, other_workdir):
    for last in ("xe/10", "scst/10"):
        assert (
            checkpoints.load(workdir / last).digest == checkpoints.load(other_workdir / last).digest
        )
    assert read_log_rows(workdir) == read_log_rows(other_workdir)

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from captioner import config as configs
from captioner.checkpoints import Checkpoint
from captioner.evaluation.decoder import Decoder, search_batch
from captioner.models.vocabulary import Vocabulary
from captioner.settings import override
from captioner.training.optimizer import make_optimizer
from captioner.training.reward import make_device_reward
from captioner.training.rollouts import generate_rollout
from captioner.training.stage_graph import load_objective
from tests.tiny import SEED, make_stage_context

PATHS = sorted((Path(__file__).parents[1] / "configs").glob("*.py"))
REFERENCES = [["a b c", "a b"], ["c d"]]


def make_random_checkpoint(config):
    start = Checkpoint(
        config=config, vocabulary=Vocabulary.from_captions(["abc"], 1), max_length=4, weights={}
    )
    features = np.float16(
        np.random.default_rng(0).normal(size=(2, *start.model.architecture.feature_shape))
    )
    # Smaller parameters, so that samples differ and SCST's gradient is not zero.
    weights = {name: x / 4 for name, x in start.model.architecture.init_params(0, features).items()}
    return dataclasses.replace(start, weights=weights), features


def compile_update(start, features, name):
    """Returns a jitted function for the norm of a stage's first update, and its arguments."""
    stage, model = start.config.stages[name], start.model
    functions = load_objective(stage)(make_stage_context(stage, model, features, REFERENCES))
    transform = make_optimizer(dataclasses.replace(stage, epochs=1), 100)
    inputs = functions.make_loader(model, (0, 0))(np.arange(2), np.ones(2, bool), SEED)

    def compute_update_norm(model, make_batch, features, inputs):
        params, batch = model.weights, make_batch(model, features, inputs, SEED)
        gradients, _ = functions.compute_gradients(model, params, batch, jax.random.key(0), 10)
        return optax.tree.norm(transform.update(gradients, transform.init(params), params)[0])

    return jax.jit(compute_update_norm), (
        model,
        functions.make_batch,
        features[inputs.images],
        inputs,
    )


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_each_config_loads_by_name_and_by_path(path):
    assert configs.load(path.stem) == configs.load(str(path))
    configs.validate_config(override(configs.load(path.stem), {"data.annotations": "some.json"}))


@pytest.mark.slow
@pytest.mark.parametrize("name", [path.stem for path in PATHS if path.stem.startswith("coco")])
def test_each_coco_config_builds_and_updates_its_params(name):
    config = configs.load(name)
    # Depth only repeats a layer, and takes minutes to compile.
    shallow = {"model.size": 16, "model.feed_forward": 16, "data.regions": 4}
    shallow |= {"model.layers": 1, "model.encoder_layers": min(1, config.model.encoder_layers)}
    start, features = make_random_checkpoint(override(config, shallow))
    step, arguments = compile_update(start, features, "xe")
    assert 0 < step(*arguments) < np.inf
    stage = start.config.scst  # which tests/training compiles, with each baseline and on beams
    reward = make_device_reward(make_stage_context(stage, start.model, features, REFERENCES))
    rollout = jax.eval_shape(
        functools.partial(generate_rollout, stage),
        start.model,
        reward,
        features,
        np.arange(2),
        SEED,
    )
    assert rollout.rewards.shape == (2, stage.samples + stage.needs_greedy)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["m2", "show_attend_tell_hard"])  # which subclass the others
def test_steps_and_search_lower_for_gpu_and_tpu_without_host_callbacks(kind):
    changes = {"model.kind": kind, "model.layers": 1, "precision": "bfloat16"}
    changes |= {"polish.epochs": int(kind == "m2")}
    start, features = make_random_checkpoint(override(configs.load("demo"), changes))
    traces = [
        step.trace(*arguments)
        for step, arguments in (
            compile_update(start, features, name) for name in start.config.enabled_stages
        )
    ]
    traces.append(
        search_batch("bfloat16").trace(
            Decoder.of(start), features, np.arange(2), np.float32([0.7]), width=3, count=1
        )
    )
    for platform in ("cuda", "tpu"):
        for trace in traces:
            text = trace.lower(lowering_platforms=(platform,)).as_text()
            assert "bf16" in text
            assert "callback" not in text

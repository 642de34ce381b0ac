"""Objectives on generated captions: their gradients on small models, and training with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import decoding
from captioner import checkpoints
from captioner.config import MinimumRisk, Ranking, SelfCritical
from captioner.training.run import train
from captioner.training.stage_graph import load_objective
from tests import bigram
from tests.tiny import (
    make_batch,
    make_random_model,
    make_stage_context,
    make_tiny_config,
    read_log_rows,
)

pytestmark = pytest.mark.slow
REFERENCES = [["a b"], ["b"]]


@pytest.fixture(scope="module")
def policy():
    return make_random_model(vocab=4, max_length=3, images=2, kind=bigram.KIND)


def add_to_bias(model, offsets):
    return model.weights | {"bias": model.weights["bias"] + np.float32(offsets)}


def run_step(policy, stage, params=None):
    """Returns a step's batch, gradients and metrics. The second image is padding."""
    model, features = policy
    functions = load_objective(stage)(make_stage_context(stage, model, features, REFERENCES))
    params = params or model.weights
    batch = make_batch(functions, model, params, features, [True, False])
    return batch, *jax.jit(functions.compute_gradients)(model, params, batch, None, 0)


def test_minimum_risk_over_every_caption_has_the_gradient_of_the_expected_reward():
    # Unlike the bigram model, a Transformer scores the candidates as a prefix tree.
    model, features = make_random_model(vocab=4, max_length=3, layers=1, images=2)
    params = model.weights | {"bias": model.weights["bias"].at[1].set(-30)}  # never <unk>
    batch, gradients, _ = run_step((model, features), MinimumRisk(samples=15), params)
    hypotheses = batch.rollout.hypotheses
    assert np.exp(hypotheses.log_probs[0]).sum() == pytest.approx(1, abs=1e-4)

    def compute_risk(params):
        space = model.with_weights(params).build_search_space(features)
        scored, _ = decoding.rescore(**space, tokens=hypotheses.tokens, lengths=hypotheses.lengths)
        return -jnp.exp(scored.log_probs[0]) @ batch.rollout.rewards[0]

    expected = ravel_pytree(jax.jit(jax.grad(compute_risk))(params))[0]
    assert np.linalg.norm(expected) > 0.1
    np.testing.assert_allclose(ravel_pytree(gradients)[0], expected, atol=1e-4)


def test_offline_rollouts_use_the_initial_policy_for_probability_ratios(policy):
    model, stage = policy[0], SelfCritical(fresh=False, clip=1e-6)
    initial_loss = run_step(policy, stage)[2]["loss"]
    updated_loss = run_step(policy, stage, add_to_bias(model, [1, 0, 0, 0]))[2]["loss"]
    assert updated_loss > initial_loss + 0.01  # at a ratio of 1 they would be equal


def test_offline_rollouts_do_not_depend_on_the_current_params(policy):
    model, features = policy
    updated_params = add_to_bias(model, [5, 0, -5, 5])

    def get_tokens(params, fresh):
        stage = Ranking(samples=3, candidates="diverse", fresh=fresh)
        functions = load_objective(stage)(make_stage_context(stage, model, features, REFERENCES))
        return make_batch(functions, model, params, features, [True, True]).tokens

    initial_tokens = get_tokens(model.weights, fresh=True)
    np.testing.assert_array_equal(get_tokens(updated_params, fresh=False), initial_tokens)
    assert (get_tokens(updated_params, fresh=True) != initial_tokens).any()


def test_first_clipped_update_has_the_reinforce_gradient(policy):
    expected, actual = (
        ravel_pytree(run_step(policy, SelfCritical(updates=count))[1])[0] for count in (1, 2)
    )
    assert np.linalg.norm(expected) > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_grpo_step_adds_its_kl_term_once(policy):
    stage = SelfCritical(baseline="mean", standardise=True, kl_weight=0.5)
    metrics = run_step(policy, stage, add_to_bias(policy[0], [0.5, 0, -1, 1]))[2]
    # At a ratio of 1 the surrogate is the mean advantage, which is 0.
    assert metrics["kl"] > 0.01
    assert metrics["loss"] == pytest.approx(0.5 * float(metrics["kl"]), abs=1e-5)


def test_entropy_kl_and_xe_terms_match_the_token_distributions(policy):
    model, features = policy
    params = add_to_bias(model, [0.5, 0, -1, 1])
    stage = SelfCritical(samples=3, entropy_weight=0.3, kl_weight=0.5, xe_weight=0.7)
    batch, _, metrics = run_step(policy, stage, params)

    @jax.jit
    def compute_logits(params, inputs):
        network = model.architecture.build_network(params)
        return network(network.encode(features[:1]), inputs[None], np.arange(3)[None])[0][0]

    def get_distributions(params, caption):
        logits = compute_logits(params, np.array([0, *caption, 0][:3]))
        return special.softmax(np.asarray(logits)[: len(caption)], -1)

    hypotheses = batch.rollout.hypotheses
    pairs = zip(hypotheses.tokens[0], hypotheses.lengths[0], strict=True)
    captions = [tokens[:length].tolist() for tokens, length in pairs]
    current = np.concatenate([get_distributions(params, caption) for caption in captions])
    initial = np.concatenate([get_distributions(model.weights, caption) for caption in captions])
    entropy = stats.entropy(current, axis=-1).mean()
    kl = stats.entropy(current, initial, axis=-1).mean()
    xe = -np.log(get_distributions(params, [2, 3, 0])[range(3), [2, 3, 0]]).mean()
    actual = [float(metrics[name]) for name in ("entropy", "kl", "xe")]
    assert actual == pytest.approx([entropy, kl, xe], rel=1e-3)

    rewards = np.asarray(batch.rollout.rewards[0])
    reinforce_loss = -np.mean(1.5 * (rewards - rewards.mean()) * hypotheses.log_probs[0])
    expected_loss = float(reinforce_loss) - 0.3 * entropy + 0.5 * kl + 0.7 * xe
    assert metrics["loss"] == pytest.approx(expected_loss, rel=1e-3)


def test_polish_mrt_and_dpo_each_reduce_their_loss_in_a_run(trained_stage, scenes, tmp_path):
    changes = {"model.size": 32, "xe.epochs": 0, "scst.epochs": 0, "sweep.split": "val"}
    changes |= {"sweep.beam_sizes": (3,), "sweep.alphas": (0.7,)}
    for name in ("polish", "mrt", "dpo"):  # `polish` is the last stage of the default recipe
        settings = {"epochs": 3, "batch_size": 16, "samples": 4, "select_beam_size": 3}
        settings["learning_rate"] = 0.003
        changes |= {f"{name}.{field}": value for field, value in settings.items()}
    changes["mrt.fresh"] = False  # on fixed candidates, its loss is comparable between epochs
    sweep_rows = train(make_tiny_config(scenes, changes), tmp_path, init_from=trained_stage)

    curves = {}
    for sweep_row in sweep_rows:
        name = sweep_row["stage"]
        assert checkpoints.load(tmp_path / name).score == pytest.approx(sweep_row["cider"])
        curves[name] = [
            row for row in read_log_rows(tmp_path) if row["stage"] == name and "loss" in row
        ]
        assert curves[name][-1]["loss"] < curves[name][0]["loss"], name
    assert curves["polish"][-1]["ordered"] > curves["polish"][0]["ordered"]

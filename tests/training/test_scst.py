"""Rewards, and SCST's gradient estimate."""

import itertools
import operator
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from scipy import stats

import decoding
from captioner import checkpoints
from captioner.config import SelfCritical
from captioner.metrics import Corpus
from captioner.metrics.scorer import Scorer
from captioner.models.interface import Reading
from captioner.models.packing import pack_captions
from captioner.models.vocabulary import EOS, UNK, Vocabulary
from captioner.training.candidate_step import Batch
from captioner.training.objectives import scst
from captioner.training.reward import make_device_reward, make_host_reward
from captioner.training.rollouts import generate_rollout
from captioner.training.run import train
from tests import bigram
from tests.tiny import make_random_model, make_stage_context, make_tiny_config, read_log_rows

REFERENCES = [["a b", "b"], ["c"]]


def compute_rewards(vocabulary, references, sequences, images, **settings):
    """Returns the total reward of one token sequence for each of `images`."""
    lengths, images = np.array([[len(sequence)] for sequence in sequences]), np.array(images)
    padded = [[*sequence, *[EOS] * (lengths.max() - len(sequence))] for sequence in sequences]
    tokens = np.array(padded)[:, None]
    hypotheses = decoding.Hypotheses(tokens, lengths, None, None, lengths > 0, None, None)
    model = types.SimpleNamespace(tokenizer=vocabulary)
    context = make_stage_context(SelfCritical(**settings), model, None, references)
    rewards = jax.jit(operator.call)(make_device_reward(context), images, hypotheses)
    if score_on_host := make_host_reward(context):
        rewards += score_on_host(images, tokens)
    return rewards[:, 0]


def build_vocabulary(references):
    return Vocabulary.from_captions(map(str.split, itertools.chain(*references)), 1)


def test_eos_penalizes_fragments_in_the_reward_but_not_in_reported_scores():
    fragment, other = "a boy on a beach with a", "two cats under one blanket"
    endings = [f"{fragment} {noun}" for noun in ("kite", "ball", "dog")]
    references = [[*endings, "a boy on a beach"], [other]]
    vocabulary, captions = build_vocabulary(references), [fragment, f"{fragment} kite"]
    arguments = vocabulary, references, list(map(vocabulary.encode, captions)), [0, 0]
    np.testing.assert_allclose(compute_rewards(*arguments), [7.5425, 7.6360], atol=1e-4)
    without_eos = compute_rewards(*arguments, reward_eos=False)
    np.testing.assert_allclose(without_eos, [8.6284, 8.3196], atol=1e-4)
    scorer = Scorer(Corpus([0, 1], references))
    scores = [scorer([caption, other]).per_image["cider"][0] for caption in captions]
    np.testing.assert_allclose(scores, [862.84, 831.96], atol=0.01)


@pytest.mark.slow
def test_mixed_reward_sums_cider_smoothed_bleu_a_metric_and_a_plugin(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "def score(caption, references): return len(caption) + 10 * len(references)"
    )
    references = [["a b c d e", "a b x x x x x x x"], ["z"]]
    vocabulary = build_vocabulary(references)
    arguments = (vocabulary, references, [vocabulary.encode("a b c x")], [0])
    settings = {"cider_weight": 0.5, "bleu_weight": 2.0, "reward_weights": (1.0, 3.0)}
    settings["reward"] = f"{tmp_path}/plugin.py:score, rouge_l"
    # Of its n-grams, 4 of 4, 2 of 3, 1 of 2 and 0 of 1 match; the closest reference has 5 words.
    bleu = np.exp(1 - 5 / 4) * (4 / 4 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    rouge = 2.44 * 3 / 4 * 3 / 5 / (3 / 5 + 1.44 * 3 / 4)
    cider = compute_rewards(*arguments, reward_eos=False)
    expected = 0.5 * cider + 2 * bleu + len("a b c x") + 20 + 3 * rouge
    actual = compute_rewards(*arguments, reward_eos=False, **settings)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_rouge_reward_prefers_most_of_a_long_reference_to_a_full_length_mismatch():
    words = [f"word{index}" for index in range(105)]
    references = [[" ".join(words)], ["other"]]
    captions = [" ".join(words[:84]), " ".join(words[:10] + ["other"] * 95)]
    vocabulary = build_vocabulary(references)
    arguments = vocabulary, references, list(map(vocabulary.encode, captions)), [0, 0]
    assert np.argmax(compute_rewards(*arguments, base_reward="cider")) == 1
    expected = [10 * Rouge().calc_score([caption], references[0]) for caption in captions]
    np.testing.assert_allclose(compute_rewards(*arguments, base_reward="rouge_l"), expected, 1e-5)
    assert expected[0] > 8 > 1 > expected[1]


def test_reward_equals_pycocoevalcap_cider_with_rare_words_unmatched():
    rng = np.random.default_rng(0)

    def generate_sentence():
        return " ".join(rng.choice(list("abcdefg"), rng.integers(1, 9)))

    references = [[generate_sentence() for _ in range(rng.integers(1, 8))] for _ in range(20)]
    vocabulary = Vocabulary(("<eos>", "<unk>", *"abcde"))
    sequences = [vocabulary.encode(f"{texts[0][:5]} {generate_sentence()}") for texts in references]
    captions = [" ".join(vocabulary.words[token] for token in sequence) for sequence in sequences]
    _, expected = Cider().compute_score(
        {image: [f"{text} <eos>" for text in texts] for image, texts in enumerate(references)},
        {image: [caption] for image, caption in enumerate(captions)},
    )
    actual = compute_rewards(vocabulary, references, sequences, range(20))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_eos_has_a_gradient_and_padding_has_none():
    packed = pack_captions(np.array([[[2, EOS, EOS]]]), np.array([[2]]), 3, EOS)

    def compute_loss(logits):
        return -Reading(packed=packed, width=1, logits=logits, attention=None).log_probs.sum()

    gradient = jax.jit(jax.grad(compute_loss))(jnp.zeros((1, 3, 4)))
    assert gradient[0, 1, EOS] == pytest.approx(-0.75)
    assert not gradient[0, 2].any()


@pytest.fixture(scope="module")
def policy():
    return make_random_model(vocab=4, max_length=3, images=1, kind=bigram.KIND)


def compile_step(stage, model, features, references=REFERENCES):
    """Returns a function from a step number to its gradients and metrics. The batch's second image
    is padding, and must contribute nothing."""
    features, images = features.repeat(2, 0), np.arange(2)
    context = make_stage_context(stage, model, features, references)
    reward, functions = jax.device_put(make_device_reward(context)), scst.objective(context)

    def run_step(step):
        rollout = generate_rollout(stage, model, reward, features, images, jnp.uint32([0, 0, step]))
        tokens = rollout.hypotheses.tokens[:, : stage.samples]
        lengths = rollout.hypotheses.lengths[:, : stage.samples]
        batch = Batch(features, images, images == 0, rollout, tokens, lengths)
        return functions.compute_gradients(model, model.weights, batch, None, 0)

    return jax.jit(run_step)


@pytest.mark.slow
def test_gradient_estimate_averages_to_the_exact_gradient():
    """Enumerates every caption of up to three of the tokens EOS, UNK, a and b."""
    model, features = make_random_model(vocab=4, max_length=3, layers=1, images=1)
    triples = itertools.product(range(4), repeat=3)
    sequences = sorted({row[: row.index(EOS) + 1] if EOS in row else row for row in triples})
    rewards = compute_rewards(model.tokenizer, REFERENCES, sequences, [0] * len(sequences))
    targets = np.array([[*sequence, EOS, EOS][:3] for sequence in sequences])
    token_mask = np.arange(3) < np.array([[len(sequence)] for sequence in sequences])

    def compute_expected_reward(params):
        network = model.architecture.build_network(params)
        inputs = np.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=EOS)
        memory = network.encode(features.repeat(len(sequences), 0))
        logits, _ = network(memory, inputs, np.arange(3)[None])
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
        return jnp.exp(log_probs.sum(axis=1, where=token_mask)) @ rewards

    expected = -ravel_pytree(jax.jit(jax.grad(compute_expected_reward))(model.weights))[0]
    run_step = compile_step(SelfCritical(samples=4), model, features)
    estimates = jax.lax.map(lambda step: ravel_pytree(run_step(step)[0])[0], np.arange(4000))
    estimates = np.asarray(estimates)
    standard_error = np.linalg.norm(estimates.std(axis=0)) / len(estimates) ** 0.5
    error = np.linalg.norm(estimates.mean(axis=0) - expected)
    assert error < 3 * standard_error < 0.2 * np.linalg.norm(expected)


@pytest.mark.slow
def test_greedy_baseline_is_the_test_time_caption_for_any_seed(policy):
    model, features = policy
    greedy = decoding.greedy(**model.build_search_space(features), constraint=decoding.ban([UNK]))
    tokens = greedy.tokens[0, 0, : greedy.lengths[0, 0]].tolist()
    references = [[model.tokenizer.decode(tokens), "b a"], ["c"]]
    run_step = compile_step(SelfCritical(samples=4, baseline="greedy"), model, features, references)
    first, second = run_step(0)[1], run_step(1)[1]
    assert first["log_prob"] != second["log_prob"]
    expected = 100 * compute_rewards(model.tokenizer, references, [tokens], [0]).item()
    assert expected > 0
    np.testing.assert_allclose([first["baseline"], second["baseline"]], expected, rtol=1e-5)


@pytest.mark.slow
def test_metrics_describe_the_beam_candidates(policy):
    model, features = policy
    stage = SelfCritical(samples=4, candidates="beams", baseline="mean")
    metrics = jax.device_get(compile_step(stage, model, features)(0)[1])

    space = model.build_search_space(features)
    beams = decoding.beam_search(**space, constraint=decoding.ban([UNK]), width=4)
    tokens, lengths = beams.tokens[0].tolist(), beams.lengths[0]
    captions = [model.tokenizer.decode(row).split() for row in tokens]
    network = model.architecture.build_network(model.weights)
    inputs = np.pad(beams.tokens[0, :, :-1], ((0, 0), (1, 0)), constant_values=EOS)
    logits, _ = network(network.encode(features.repeat(4, 0)), inputs, np.arange(3)[None])
    entropies = stats.entropy(jax.nn.softmax(logits), axis=-1)[np.arange(3) < lengths[:, None]]
    sequences = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    reward = compute_rewards(model.tokenizer, REFERENCES, sequences, [0] * 4).mean().item()
    assert metrics["reward"] == pytest.approx(100 * reward, rel=1e-4)
    assert metrics["baseline"] == pytest.approx(metrics["reward"], rel=1e-4)
    assert metrics["entropy"] == pytest.approx(entropies.mean(), rel=1e-4)
    assert metrics["length"] == np.mean([len(words) for words in captions])
    assert metrics["dangling"] == np.mean([words[-1:] == ["a"] for words in captions])


SCST_ONLY = {"model.size": 32, "xe.epochs": 0, "scst.samples": 5, "scst.batch_size": 4}
SCST_ONLY |= {"scst.save_every": 999}


def test_scst_raises_its_reward(trained_stage, scenes, tmp_path, no_sweep):
    train(
        make_tiny_config(scenes, SCST_ONLY | {"scst.epochs": 8}), tmp_path, init_from=trained_stage
    )
    rewards = [
        row["reward"] for row in read_log_rows(tmp_path) if "reward" in row and row["step"] % 25
    ]
    assert min(rewards[-2:]) > 1.2 * rewards[0]


def test_step_0_remains_the_best_checkpoint_if_the_policy_collapses(
    trained_stage, scenes, tmp_path, capsys, no_sweep
):
    config = make_tiny_config(scenes, SCST_ONLY | {"scst.learning_rate": 1000.0})
    train(config, tmp_path, init_from=trained_stage)
    assert checkpoints.load(tmp_path / "scst").digest == checkpoints.load(trained_stage).digest
    assert "never beat its starting weights" in capsys.readouterr().err

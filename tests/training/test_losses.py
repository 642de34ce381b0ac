"""Each objective's loss against its formula in plain Python, and GRPO against TRL."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from captioner.config import MinimumRisk, Preference, Ranking, SelfCritical
from captioner.models.interface import Reading
from captioner.models.packing import pack_captions
from captioner.training.candidates import Candidates
from captioner.training.objectives import dpo, mrt, rank, scst

WIDTH, LENGTH = 5, 3
GRPO = SelfCritical(baseline="mean", standardise=True, updates=2, kl_weight=0.02)


class Candidate(NamedTuple):
    tokens: tuple
    reward: float
    log_probs: np.ndarray
    start_log_probs: np.ndarray
    rollout_log_probs: np.ndarray


def generate_case(seed):
    """Returns one image's candidates as arrays and as a list. They include duplicates, tied
    rewards and empty slots."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, LENGTH + 1, WIDTH).clip([1] + [0] * (WIDTH - 1))
    tokens = rng.integers(1, 3, (WIDTH, LENGTH)) * (np.arange(LENGTH) < lengths[:, None] - 1)
    captions = [tuple(row[:length]) for row, length in zip(tokens.tolist(), lengths, strict=True)]
    reward_by_caption = {caption: float(rng.integers(4)) for caption in captions}
    logits, candidates = rng.normal(size=(3, WIDTH * LENGTH, 3)), []
    for caption, end in zip(captions, lengths.cumsum(), strict=True):
        positions = np.arange(end - len(caption), end)
        log_probs = special.log_softmax(logits, -1)[:, positions, list(caption)]
        candidates.append(Candidate(caption, reward_by_caption[caption], *log_probs))
    rewards = np.array([[candidate.reward for candidate in candidates]])
    return (tokens[None], lengths[None], rewards, logits[:, None]), candidates


def compile_loss(module, stage):
    """`logits` stacks those of the policy, the initial policy and the rollout policy."""

    def compute_loss(tokens, lengths, rewards, logits):
        packed = pack_captions(tokens, lengths, logits.shape[2], 0)
        policy, start_policy, rollout_policy = (
            Reading(packed=packed, width=lengths.shape[1], logits=values, attention=0)
            for values in logits
        )
        candidates = Candidates(
            tokens=tokens,
            lengths=lengths,
            rewards=rewards,
            greedy_rewards=None,
            reading=policy,
            starting=start_policy,
            proposal_log_probs=rollout_policy.token_log_probs,
        )
        return jax.tree.leaves(module.objective.loss(candidates, stage))[0][0]

    return jax.jit(compute_loss)


def list_distinct(candidates):
    first_by_tokens = {candidate.tokens: candidate for candidate in reversed(candidates)}
    return [candidate for tokens, candidate in first_by_tokens.items() if tokens]


def list_ordered_pairs(candidates):
    pairs = itertools.permutations(list_distinct(candidates), 2)
    return [(better, worse) for better, worse in pairs if better.reward > worse.reward]


def average_or_zero(values):
    return sum(values) / max(len(values), 1)


def compute_logistic(candidates):
    def get_score(candidate):
        return candidate.log_probs.sum() / ((5 + len(candidate.tokens)) / 6) ** 0.7

    losses = [
        (better.reward - worse.reward)
        * math.log1p(math.exp(-2 * (get_score(better) - get_score(worse))))
        for better, worse in list_ordered_pairs(candidates)
    ]
    return average_or_zero(losses)


def compute_hinge(candidates):
    distinct = list_distinct(candidates)

    def get_rank(candidate):
        return sum(other.reward > candidate.reward for other in distinct)

    loss = 0
    for better, worse in list_ordered_pairs(candidates):
        rank_gap = get_rank(worse) - get_rank(better)
        score_gap = better.log_probs.mean() - worse.log_probs.mean()
        loss += max(0, 0.1 * rank_gap - score_gap) / (len(distinct) - rank_gap)
    return loss


def compute_risk(candidates):
    distinct = list_distinct(candidates)
    weights = [math.exp(candidate.log_probs.sum()) ** 0.5 for candidate in distinct]
    return -np.average([candidate.reward for candidate in distinct], weights=weights)


def compute_dpo(candidates):
    def get_log_ratio(candidate):
        return candidate.log_probs.sum() - candidate.start_log_probs.sum()

    max_reward = max(candidate.reward for candidate in list_distinct(candidates))
    margins = [
        0.2 * (get_log_ratio(better) - get_log_ratio(worse))
        for better, worse in list_ordered_pairs(candidates)
        if better.reward == max_reward
    ]
    return average_or_zero([-math.log(special.expit(margin)) for margin in margins])


def list_surrogates(candidate, advantage):
    ratios = np.exp(candidate.log_probs - candidate.rollout_log_probs)
    return [min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage) for ratio in ratios]


def compute_clipped_reinforce(candidates):
    rewards = np.array([candidate.reward for candidate in candidates])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return -np.mean(list(map(sum, map(list_surrogates, candidates, advantages))))


def compute_grpo(candidates):
    """Equations 3 and 4 of Shao et al. (2024)."""
    rewards = np.array([candidate.reward for candidate in candidates])
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    caption_means = []
    for candidate, advantage in zip(candidates, advantages, strict=True):
        ratios = np.exp(candidate.start_log_probs - candidate.log_probs)
        kl_estimates = ratios - np.log(ratios) - 1
        token_values = np.array(list_surrogates(candidate, advantage)) - 0.02 * kl_estimates
        caption_means.append(average_or_zero(token_values))
    return -np.mean(caption_means)


LOSSES = {
    compute_logistic: compile_loss(rank, Ranking()),
    compute_hinge: compile_loss(
        rank, Ranking(form="hinge", length_rule="power", alpha=1.0, margin=0.1)
    ),
    compute_risk: compile_loss(mrt, MinimumRisk(sharpness=0.5)),
    compute_dpo: compile_loss(dpo, Preference(beta=0.2)),
    compute_clipped_reinforce: compile_loss(
        scst, SelfCritical(baseline="mean", standardise=True, updates=2, loss_type="reinforce")
    ),
    compute_grpo: compile_loss(scst, GRPO),
}


@pytest.mark.parametrize("formula", LOSSES, ids=lambda formula: formula.__name__)
@given(seed=st.integers(0, 10**6))
def test_loss_equals_its_formula(formula, seed):
    arrays, candidates = generate_case(seed)
    assert LOSSES[formula](*arrays) == pytest.approx(formula(candidates), rel=1e-4, abs=1e-5)


def test_hinge_loss_without_ties_equals_the_brio_loss():
    (tokens, _, _, logits), _ = generate_case(0)
    tokens, lengths = np.arange(WIDTH * LENGTH).reshape(tokens.shape), np.ones((1, WIDTH), int)
    tokens[..., 0], rewards = 1, -np.arange(WIDTH)[None] * 1.0
    scores = special.log_softmax(logits[0, 0, :WIDTH], -1)[:, 1]
    expected = sum(
        np.maximum(0, scores[gap:] - scores[:-gap] + 0.1 * gap).mean() for gap in range(1, WIDTH)
    )
    actual = LOSSES[compute_hinge](tokens, lengths, rewards, logits)
    assert actual == pytest.approx(expected, rel=1e-4)


def test_grpo_loss_and_gradient_equal_trl():
    """The expected values come from `GRPOTrainer._compute_loss` of TRL 1.21.1, in float64, with
    `loss_type="grpo"`, `beta=0.02`, `epsilon=0.2` and `use_bias_correction_kl=False`."""
    lengths, rewards = np.array([[4, 1, 3]]), np.array([[1.2, 0.1, 0.5]])
    policy = [0.5, 0.2, 0.7, 0.4, 0.3, 0.6, 0.1, 0.8]
    start_policy = [0.2, 0.4, 0.7, 0.1, 0.6, 0.3, 0.3, 0.5]
    rollout_policy = [0.3, 0.3, 0.65, 0.4, 0.5, 0.4, 0.11, 0.8]

    def compute_loss(log_probs):
        logits = jnp.stack([log_probs, jnp.log1p(-jnp.exp(log_probs))], axis=-1)
        return LOSSES[compute_grpo](np.zeros((1, 3, 4), int), lengths, rewards, logits[:, None])

    log_probs = np.log([policy, start_policy, rollout_policy])
    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(log_probs)
    assert loss == pytest.approx(-0.0398422, abs=1e-6)
    expected = [
        0.001,
        -0.0615243,
        -0.0966932,
        -0.0885365,
        -0.0066667,
        0.03104,
        0.0136942,
        0.0207859,
    ]
    np.testing.assert_allclose(gradients[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [("greedy", [-1.5, -0.5, 0.5]), ("leave_one_out", [-1.5, 0, 1.5]), ("mean", [-1, 0, 1])],
)
def test_baselines_give_known_advantages(baseline, expected):
    rewards = np.array([[1.0, 2, 3]])
    advantages = rewards - scst.compute_baselines(rewards, baseline, np.array([[2.5]]))
    assert advantages.tolist() == [expected]
